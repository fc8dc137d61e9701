"""Compares speeds in interleaved pairs. It imports only the standard library.

A machine's speed drifts by more than most of the differences that we look for. So the sides of a comparison
take short turns, each turn gives one ratio, and the figure is the median of those ratios.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

Name = TypeVar("Name")
Turn = TypeVar("Turn")
Result = TypeVar("Result")


def interleave(
    sides: Mapping[Name, Callable[[Turn], Result]], turns: Iterable[Turn], warm_up: int = 0
) -> dict[Name, list[Result]]:
    """Calls every side with one turn before any gets the next, and returns each side's results.

    Every second turn goes in reverse order, so that no side always runs first. The results of the first
    `warm_up` turns are left out.
    """
    results: dict[Name, list[Result]] = {name: [] for name in sides}
    for index, turn in enumerate(turns):
        for name in list(sides)[:: -1 if index % 2 else 1]:
            results[name].append(sides[name](turn))
    return {name: each[warm_up:] for name, each in results.items()}


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class Ratio(NamedTuple):
    """The median and the range of the ratios of paired measurements."""

    median: float
    lowest: float
    highest: float
    pairs: int

    @classmethod
    def of(cls, values: Iterable[float], baselines: Iterable[float]) -> "Ratio":
        ratios = [value / baseline for value, baseline in zip(values, baselines, strict=True)]
        return cls(statistics.median(ratios), min(ratios), max(ratios), len(ratios))

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.lowest:.2f} to {self.highest:.2f}, of {self.pairs})"
