"""Loads and times a real `specjax serve` on SmolLM2-360M, with its defaults. Run it on an idle machine."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from scripts.llama_cpp.measures import ATTENTION_FLAGS, MEDIUM, Figure, against_best, paired
from scripts.llama_cpp.peer import Peer
from scripts.serving.load import ask, mixed_load, text_of
from scripts.serving.process import Server, serving
from specjax import Engine, Request, load_tokenizer
from specjax.utils.files import read_text

CLIENTS, PROMPT, OUTPUT = 8, 64, 96


def passages(book: str, length: int) -> Iterator[str]:
    """Of `length` tokens each. None is used twice, so none is found in the prefix cache."""
    tokenizer = load_tokenizer(MEDIUM)
    ids = tokenizer.encode(book)[2000:]
    return (tokenizer.decode(ids[start : start + length]) for start in range(0, len(ids) - length, length))


def throughput(server: Server, offline: Engine, peer: Peer, book: str, pairs: int) -> Iterator[Figure]:
    """Output tokens over the wall clock, prefill included. Every client streams."""

    def timed(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return CLIENTS * OUTPUT / (time.perf_counter() - start)

    def served(requests: list[Request]) -> float:
        with ThreadPoolExecutor(CLIENTS) as pool:
            return timed(lambda: list(pool.map(lambda each: text_of(ask(server, each, stream=True)), requests)))

    texts, ours, alone, without = passages(book, PROMPT), [], [], []
    theirs: dict[str, list[float]] = {flags: [] for flags in ATTENTION_FLAGS}
    for _ in range(1 + pairs):
        requests = [Request(next(texts), raw=True, max_tokens=OUTPUT, ignore_eos=True) for _ in range(CLIENTS)]
        alone.append(timed(lambda requests=requests: offline.generate(requests)))  # type: ignore[misc]
        ours.append(served(requests))
        without.append(served([replace(each, speculation=False) for each in requests]))
        for flags, speeds in theirs.items():
            speeds.append(CLIENTS * OUTPUT / peer.batched(MEDIUM, flags, PROMPT, OUTPUT, CLIENTS)["t"])
    theirs = {flags: speeds[1:] for flags, speeds in theirs.items()}
    yield paired("8 clients, over the offline engine", ours[1:], alone[1:], "tok/s")
    yield against_best("8 clients, over llama.cpp's batch", ours[1:], theirs)
    yield against_best("the same with speculation off", without[1:], theirs)


def second_turn(server: Server, book: str, pairs: int) -> Iterator[Figure]:
    def turn(messages: list[dict[str, str]]) -> tuple[float, str]:
        start = time.perf_counter()
        chunks = ask(server, Request(messages=messages, max_tokens=48), stream=True)
        first, seconds = next(chunks).choices[0].delta.content, time.perf_counter() - start
        return seconds, first + text_of(chunks)

    texts, firsts, seconds = passages(book, 4001), [], []
    for _ in range(pairs):
        messages = [{"role": "user", "content": f"{next(texts)}\n\nSummarise the passage above."}]
        waited, answer = turn(messages)
        firsts.append(waited)
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Who is speaking?"}]
        seconds.append(turn(messages)[0])
    yield paired("First token of a 4K chat: its first turn, over its second", firsts, seconds, "s")


def load(server: Server, questions: Path) -> str:
    prompts = [json.loads(line)["turns"][0] for line in read_text(questions).splitlines()]
    requests = [
        Request(prompt, raw=at % 3 == 0, max_tokens=4 + 5 * at % 29, speculation=at % 5 > 0)
        for at, prompt in enumerate([each for each in prompts if len(each) < 200][::5][:40])
    ]
    outcomes = mixed_load(server, Engine(MEDIUM, method="plain", prefix_cache=False), requests, 500, 32)
    metrics = server.metrics_when(running=0)
    held, compiled = metrics["vllm:kv_cache_usage_perc"], metrics["specjax:compilations_total"]
    return f"500 requests from 32 clients: {outcomes}; {compiled:.0f} compilations; {held:.0%} of pages held"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.serving", description=__doc__)
    parser.add_argument("binaries", type=Path, help="llama.cpp's build/bin folder")
    parser.add_argument("--book", type=Path, required=True, help="a long text file")
    parser.add_argument("--spec-bench", type=Path, required=True, help="Spec-Bench's question.jsonl")
    arguments = parser.parse_args()
    book, offline = read_text(arguments.book), Engine(MEDIUM, batch_size=CLIENTS)
    offline.warm_up()
    with serving("--model", MEDIUM) as server:
        print(Figure.HEADER)
        for figures in (
            throughput(server, offline, Peer(arguments.binaries), book, 5),
            second_turn(server, book, 3),
        ):
            for figure in figures:
                print(figure, flush=True)
        print(f"\n{load(server, arguments.spec_bench)}")


if __name__ == "__main__":
    main()
