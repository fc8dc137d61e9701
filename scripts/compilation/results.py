"""The table that the compile check prints. It imports only the standard library."""

from collections.abc import Mapping

from scripts.common.tables import print_row

FIGURES = "Kernels", "Overlapped", "Device GB", "Host GB", "Temporary MB", "Of the KV", "Seconds"
HEADINGS = "Case", "Program", *FIGURES, "Result"


def print_result(case: str, program: str, figures: Mapping[str, object], result: str) -> None:
    print_row(case, program, *(figures.get(heading, "") for heading in FIGURES), result)
