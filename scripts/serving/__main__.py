"""Loads and times a real `specjax serve` on SmolLM2-360M, with its defaults. Run it on an idle machine."""

import argparse
import functools
import itertools
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from scripts.common.smollm2 import MEDIUM
from scripts.common.timing import interleave, seconds
from scripts.llama_cpp.figures import Figure, against_best, paired, show
from scripts.llama_cpp.programs import ATTENTION_FLAGS, LlamaCpp
from scripts.serving.load import ask, mixed_load, text_of
from scripts.serving.process import Server, serving
from specjax import Engine, Request, load_tokenizer
from specjax.utils.files import read_text

CLIENTS, PROMPT, OUTPUT = 8, 64, 96


def passages(book: str, length: int) -> Iterator[str]:
    """Yields passages of `length` tokens. They all differ, so none is found in the prefix cache."""
    tokenizer = load_tokenizer(MEDIUM)
    ids = tokenizer.encode(book)[2000:]
    return (tokenizer.decode(ids[start : start + length]) for start in range(0, len(ids) - length, length))


def throughput(server: Server, offline: Engine, llama: LlamaCpp, book: str, pairs: int) -> Iterator[Figure]:
    """Measures output tokens over the wall clock, prefill included. Every client streams."""

    def served(requests: list[Request], speculation: bool = True) -> float:
        def answer(request: Request) -> str:
            return text_of(ask(server, replace(request, speculation=speculation), stream=True))

        with ThreadPoolExecutor(CLIENTS) as pool:
            return seconds(lambda: list(pool.map(answer, requests)))

    def theirs(flags: str, _: list[Request]) -> float:
        prefill, decode = llama.batched(MEDIUM, flags, PROMPT, OUTPUT, CLIENTS)
        return CLIENTS * (PROMPT / prefill + OUTPUT / decode)

    sides: dict[str, Callable[[list[Request]], float]] = {
        "offline": lambda requests: seconds(lambda: offline.generate(requests)),
        "served": served,
        "without": functools.partial(served, speculation=False),
        **{flags: functools.partial(theirs, flags) for flags in ATTENTION_FLAGS},
    }
    requests = (Request(text, raw=True, max_tokens=OUTPUT, ignore_eos=True) for text in passages(book, PROMPT))
    times = interleave(sides, (list(itertools.islice(requests, CLIENTS)) for _ in range(1 + pairs)), warm_up=1)
    speeds = {name: [CLIENTS * OUTPUT / took for took in each] for name, each in times.items()}
    alone, ours, without = map(speeds.pop, ("offline", "served", "without"))
    yield paired("8 clients, over the offline engine", ours, alone, "tok/s")
    yield against_best("8 clients, over llama.cpp's batch", ours, speeds)
    yield against_best("the same with speculation off", without, speeds)


def second_turn(server: Server, book: str, pairs: int) -> Iterator[Figure]:
    def turn(messages: list[dict[str, str]]) -> tuple[float, str]:
        start = time.perf_counter()
        chunks = ask(server, Request(messages=messages, max_tokens=48), stream=True)
        first, waited = next(chunks).choices[0].delta.content, time.perf_counter() - start
        return waited, first + text_of(chunks)

    texts, firsts, follow_ups = passages(book, 4001), [], []
    for _ in range(pairs):
        messages = [{"role": "user", "content": f"{next(texts)}\n\nSummarise the passage above."}]
        waited, answer = turn(messages)
        firsts.append(waited)
        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Who is speaking?"}]
        follow_ups.append(turn(messages)[0])
    yield paired("First token of a 4K chat: its first turn, over its second", firsts, follow_ups, "s")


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
    book, offline = read_text(arguments.book), Engine(MEDIUM, batch_size=CLIENTS, output_cache_tokens=0)
    offline.warm_up()
    with serving("--model", MEDIUM) as server:
        llama = LlamaCpp(arguments.binaries)
        show(itertools.chain(throughput(server, offline, llama, book, 5), second_turn(server, book, 3)))
        print(f"\n{load(server, arguments.spec_bench)}")


if __name__ == "__main__":
    main()
