"""The rows of the tables that compare specjax with llama.cpp, or with itself."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from scripts.common.tables import print_header, print_row
from scripts.common.timing import Ratio


class Figure(NamedTuple):
    measure: str
    ours: float
    other: float
    unit: str
    ratio: Ratio
    detail: str = ""


def paired(measure: str, ours: Sequence[float], other: Sequence[float], unit: str, detail: str = "") -> Figure:
    return Figure(
        measure, statistics.median(ours), statistics.median(other), unit, Ratio.of(ours, other), detail
    )


def against_best(measure: str, ours: Sequence[float], theirs: Mapping[str, Sequence[float]]) -> Figure:
    """Compares our speeds with llama.cpp's, under whichever of its flags are the fastest."""
    flags = max(theirs, key=lambda flags: statistics.median(theirs[flags]))
    return paired(measure, ours, theirs[flags], "tok/s", flags)


def show(figures: Iterable[Figure]) -> None:
    print_header("Measure", "specjax", "Compared with", "Ratio", "Detail")
    for measure, ours, other, unit, ratio, detail in figures:
        print_row(measure, f"{ours:.4g} {unit}", f"{other:.4g} {unit}", ratio, detail)
