"""Runs measurements in waves: all of a wave's programs compile side by side, and then each is timed alone.

XLA tunes its matmuls on the card as it compiles, so nothing may compile while a row is timed.
"""

import collections
import contextlib
import gc
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp

from specjax import SpecjaxError

Row: TypeAlias = dict[str, Any]
Measure: TypeAlias = Callable[[], Row]

INTERRUPTED = "the process ended while it measured this row"


class DoesNotFit(Exception):
    """The memory plan has no room for a row."""


@contextlib.contextmanager
def planning() -> Iterator[None]:
    """Turns a memory plan's refusal into `DoesNotFit`, without its remedy. Other refusals stay errors."""
    try:
        yield
    except SpecjaxError as error:
        if "not enough memory" not in str(error):
            raise
        raise DoesNotFit(str(error).partition(";")[0]) from error


class Job(NamedTuple):
    """One row of the report."""

    table: str
    key: Row  # what tells it from the table's other rows
    prepare: Callable[[Executor], Measure]  # It traces, leaves compiling to the executor, and holds no weights.
    seconds: float  # to measure it; this and the next are predictions, for an H100
    compile_seconds: float = 0.0

    @property
    def name(self) -> str:
        return " ".join([self.table, *(f"{key}={value}" for key, value in self.key.items())])


def unprepared(table: str, key: Row, measure: Measure, seconds: float) -> Job:
    return Job(table, key, lambda _: measure, seconds)


def failure(error: Exception) -> Row:
    if isinstance(error, DoesNotFit):
        return {"does_not_fit": str(error)}
    traceback.print_exception(error)
    return {"error": f"{type(error).__name__}: {error}"[:2000]}


def run_wave(jobs: Iterable[Job], record: Callable[[Job, Row], None], deadline: float) -> None:
    """Leaves out the jobs that are predicted to pass the `deadline`, which is by `time.monotonic`."""
    ready, booked = collections.deque[tuple[Job, Measure]](), 0.0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for job in jobs:
            if time.monotonic() + job.compile_seconds + booked + job.seconds > deadline:
                continue
            try:
                ready.append((job, job.prepare(pool)))
                booked += job.seconds
            except Exception as error:
                record(job, failure(error))
    while ready:
        job, measure = ready.popleft()  # A program takes memory on the card until it is dropped.
        if (start := time.monotonic()) + job.seconds > deadline:
            continue
        record(job, {"error": INTERRUPTED})
        try:
            row = measure()
        except Exception as error:
            row = failure(error)
        record(job, row | {"wall_seconds": time.monotonic() - start})
        del measure
        gc.collect()
        # After some faults CUDA refuses all work. That ends the run here, and leaves the other rows untried.
        jnp.ones(2).sum().block_until_ready()
