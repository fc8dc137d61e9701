"""Tells the files that an evaluation wrote from a user's own, which it must never write over."""

import fnmatch
import re
from pathlib import Path

PLOT_MARK = "<!-- specjax eval -->\n"
LATEX_MARK = "% specjax eval"
CSV_HEADINGS = "version", "figure", "data", "context", "batch_size", "task"
OPENING = 1024  # bytes
RESULT = b'{"time": 0, "version": 0, "data":'  # with each number as 0
OPENINGS = {
    "run.json": rb'\{\s*"version": ?\d+,\s*"run": ?\{.*',
    "summary.jsonl": rb'\{"version": \d+, "data": .*',
    "report.html": rb"<!doctype html>.*<title>specjax: .*",
    "*.svg": PLOT_MARK.encode() + b".*",
    "*.tex": LATEX_MARK.encode() + b".*",
    "*.csv": "".join(f'"{each}",' for each in CSV_HEADINGS).encode() + b".*",
}


def is_ours(path: Path) -> bool:
    """Judges a file that is not empty by how it begins."""
    with path.open("rb") as file:
        opening = file.read(OPENING)
    for name, pattern in OPENINGS.items():
        if fnmatch.fnmatch(path.name, name):
            return re.fullmatch(pattern, opening, re.DOTALL) is not None
    # The others hold results, and a kill or a full disk may cut the first of those anywhere.
    first = re.sub(rb"[\d.]+", b"0", opening.partition(b"\n")[0])[: len(RESULT)]
    return bool(first) and RESULT.startswith(first)
