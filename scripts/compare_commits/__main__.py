"""Times this checkout against another, such as a release's, in interleaved pairs. Run it on an idle machine.

For each method, two long-lived processes take turns to answer the same prompts. Then fresh processes take turns
to start with warm caches and reach their first token. Every ratio is over 1 where this checkout is faster.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scripts.common.smollm2 import MEDIUM, SMALL
from scripts.common.tables import print_header, print_row
from scripts.common.timing import Ratio, interleave
from specjax import load_tokenizer
from specjax.utils.files import read_text

THIS_CHECKOUT, WORKER = Path(__file__).resolve().parents[2], Path(__file__).with_name("worker.py")
LONG_PROMPT = 4096  # tokens
PROMPTS = (
    "Write a Python function that checks whether a number is prime, and explain how it works.",
    "Why is the sky blue? Answer in detail.",
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Think step by step.",
    "Write a short story about a lighthouse keeper who finds a map.",
    "List five ways to keep a house cool in summer, with a reason for each.",
)


class Answer(NamedTuple):
    """The accepted length and the time of decoding are the first request's."""

    token_ids: list[list[int]]
    accepted_length: float
    decode_seconds: float  # by the engine's own clock
    seconds: float  # of all the requests, prefill included
    arrivals: list[list[float]]  # when each request's updates came


class Worker:
    """A process that runs an engine on one checkout's code."""

    def __init__(self, checkout: Path, options: Mapping[str, Any]) -> None:
        path = os.pathsep.join(str(checkout / folder) for folder in ("", "pallas_kernels", "train"))
        self._checkout = checkout
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", WORKER, json.dumps(options)],
            env=os.environ | {"PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, prompts: str | Sequence[str], max_tokens: int) -> None:
        texts = [prompts] if isinstance(prompts, str) else prompts
        requests = [{"prompt": each, "max_tokens": max_tokens, "ignore_eos": True} for each in texts]
        print(json.dumps(requests), file=self._process.stdin, flush=True)

    def wait_for_first_token(self) -> None:
        if (package := Path(self._read()["package"])).parents[1] != self._checkout:
            sys.exit(f"the process for {self._checkout} imported {package} instead")

    def receive(self) -> Answer:
        self.wait_for_first_token()
        return Answer(**self._read())

    def generate(self, prompts: str | Sequence[str], max_tokens: int) -> Answer:
        self.send(prompts, max_tokens)
        return self.receive()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _read(self) -> Any:
        if not (line := self._process.stdout.readline()):
            sys.exit(f"the process for {self._checkout} failed")
        return json.loads(line)


def answers(
    checkouts: Sequence[Path], options: Mapping[str, Any], prompts: Iterable[str | Sequence[str]], tokens: int
) -> list[list[Answer]]:
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(contextlib.closing(Worker(each, options))) for each in checkouts]
        for worker in workers:  # They load, compile and warm up at the same time.
            worker.send("Tell me about the sea.", tokens)
        for worker in workers:
            worker.receive()
        sides = {at: functools.partial(each.generate, max_tokens=tokens) for at, each in enumerate(workers)}
        return list(interleave(sides, prompts).values())


def medians(values: Iterator[list[float]]) -> str:
    return " and ".join(f"{statistics.median(each):.2f}" for each in values)


def compare_long_prompts(
    checkouts: Sequence[Path], options: Mapping[str, Any], pairs: int, tokens: int, book: str
) -> None:
    """Three chats decode while a long prompt is read."""
    tokenizer = load_tokenizer(options["model"])
    ids = tokenizer.encode(book)
    passages = (tokenizer.decode(ids[at * LONG_PROMPT :][:LONG_PROMPT]) for at in range(1, pairs + 1))
    options = {**options, "batch_size": 4, "output_cache_tokens": 0}
    ours, theirs = sides = answers(checkouts, options, ([*PROMPTS[:3], each] for each in passages), tokens)

    def longest_pause(answer: Answer) -> float:
        return max(b - a for times in answer.arrivals[:-1] for a, b in itertools.pairwise(times))

    print_row(
        options["method"],
        Ratio.of(*([each.seconds for each in side] for side in (theirs, ours))),
        medians([each.arrivals[-1][0] for each in side] for side in sides),
        medians(list(map(longest_pause, side)) for side in sides),
        f"{sum(a.token_ids == b.token_ids for a, b in zip(ours, theirs, strict=True))} of {pairs}",
    )


def compare_decoding(checkouts: Sequence[Path], options: Mapping[str, Any], pairs: int, tokens: int) -> None:
    ours, theirs = answers(checkouts, options, itertools.islice(itertools.cycle(PROMPTS), pairs), tokens)
    print_row(
        options["method"],
        medians([(tokens - 1) / each.decode_seconds for each in side] for side in (ours, theirs)),
        Ratio.of(*([each.decode_seconds for each in side] for side in (theirs, ours))),
        Ratio.of(*([each.seconds for each in side] for side in (theirs, ours))),
        medians([each.accepted_length for each in side] for side in (ours, theirs)),
        f"{sum(a.token_ids == b.token_ids for a, b in zip(ours, theirs, strict=True))} of {pairs}",
    )


def seconds_to_first_token(checkout: Path, options: Mapping[str, Any], prompt: str) -> float:
    start = time.perf_counter()
    with contextlib.closing(Worker(checkout, options)) as worker:
        worker.send(prompt, max_tokens=1)
        worker.wait_for_first_token()
        return time.perf_counter() - start


def compare_starts(checkouts: Sequence[Path], options: Mapping[str, Any], pairs: int) -> None:
    sides = {at: functools.partial(seconds_to_first_token, each, options) for at, each in enumerate(checkouts)}
    ours, theirs = interleave(sides, PROMPTS[:1] * pairs).values()
    print(
        f"\nA warm start of {options['method']} takes {statistics.median(ours):.1f} s here, and "
        f"{statistics.median(theirs):.1f} s there. The speed ratio is {Ratio.of(theirs, ours)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.compare_commits", description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout's folder")
    parser.add_argument("--methods", nargs="+", default=["plain", "draft", "auto"])
    parser.add_argument("--pairs", type=int, default=9, help="of requests, for each method")
    parser.add_argument("--tokens", type=int, default=48, help="in each answer")
    parser.add_argument("--starts", type=int, default=3, help="pairs of warm starts, with the last method")
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--draft-model", default=SMALL)
    parser.add_argument("--book", type=Path, help="times chats beside a long prompt from this text instead")
    arguments = parser.parse_args()
    if not (arguments.other / "specjax" / "__init__.py").is_file():
        parser.error(f"{arguments.other} is not a checkout of specjax")
    if arguments.pairs < 1 or arguments.tokens < 2:
        parser.error("it needs at least one pair, and two tokens")

    checkouts = THIS_CHECKOUT, arguments.other.resolve()
    options = {"model": arguments.model, "draft_model": arguments.draft_model}
    if arguments.book:
        print_header("Method", "Throughput", "Its first token, s", "A chat's longest pause, s", "Same tokens")
        for method in arguments.methods:
            sizes = arguments.pairs, arguments.tokens
            compare_long_prompts(checkouts, options | {"method": method}, *sizes, read_text(arguments.book))
        return
    print_header(
        "Method", "Tokens/s, here and there", "Decoding", "With prefill", "Accepted length", "Same tokens"
    )
    for method in arguments.methods:
        compare_decoding(checkouts, options | {"method": method}, arguments.pairs, arguments.tokens)
    if arguments.starts > 0:  # Those processes have filled the caches.
        compare_starts(checkouts, options | {"method": arguments.methods[-1]}, arguments.starts)


if __name__ == "__main__":
    main()
