"""Measures the time and memory that reading rows takes, for a file of each kind and one ten times its size."""

import argparse
import itertools
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from scripts.common.tables import print_header, print_row
from specjax.data import Row, open_data
from tests.data.saving import CONTAINERS, save

TURN = 350  # bytes, drawn at random and spelled in hexadecimal, so that no container can store rows only once


def write_rows(folder: Path, container: str, count: int, file: str | None) -> str:
    """Makes up chats, or repeats a file's rows. Each becomes a prompt, which any container can hold."""
    if file is not None:
        records = ({"prompt": json.dumps(record)} for _, record in open_data(file).records())
        return save(folder, container, list(itertools.islice(itertools.cycle(records), count)))
    draw = random.Random(0)
    turns = ([(role, draw.randbytes(TURN).hex()) for role in ("user", "assistant")] for _ in range(count))
    chats = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    return save(folder, container, chats)


def read(name: str, count: int) -> tuple[float, float]:
    """Returns the seconds that reading takes, and the process's peak resident memory in MB."""
    start = time.perf_counter()
    if sum(isinstance(row, Row) for row in open_data(name).rows()) != count:
        raise ValueError(f"{name} did not give its {count} rows")
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Keeps rows out of this process, since its peak memory never falls, and its children inherit it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(container: str, count: int, file: str | None) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        name = in_a_new_process(write_rows, Path(folder), container, count, file)
        return in_a_new_process(read, name, count)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.reading_cost", description=__doc__)
    parser.add_argument("file", nargs="?", help="rows to repeat, in place of random chats of 1.5 kB")
    parser.add_argument("--containers", nargs="+", choices=CONTAINERS, default=list(CONTAINERS))
    parser.add_argument("--rows", type=int, default=10_000, help="in the smaller file")
    arguments = parser.parse_args()
    counts = arguments.rows, 10 * arguments.rows
    print_header("Container", *(f"{count:,} rows" for count in counts), "Ratio", "Peak memory, MB")
    for container in arguments.containers:
        (short, low), (long, high) = (measure(container, count, arguments.file) for count in counts)
        times = f"{short:.2f} s", f"{long:.2f} s", f"{long / short:.1f}"
        print_row(f"`{container}`", *times, f"{low:.0f} and {high:.0f}")


if __name__ == "__main__":
    main()
