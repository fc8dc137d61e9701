"""The table that the compile check prints. It imports only the standard library."""

from collections.abc import Mapping
from typing import NamedTuple

from scripts.common.tables import print_row

SIZES = "Device GB", "Host GB", "Temporary MB", "Reserve MB", "Of the KV"
FIGURES = "Kernels", "Overlapped", *SIZES, "Waits", "Launches", "All kernels", "Seconds"
HEADINGS = "Case", "Program", *FIGURES, "Result"


class Row(NamedTuple):
    label: str
    figures: dict[str, object]
    faults: dict[str, bool]


def print_result(case: str, program: str, figures: Mapping[str, object], result: str) -> None:
    print_row(case, program, *(figures.get(heading, "") for heading in FIGURES), result)
