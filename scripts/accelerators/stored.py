"""The report's JSON file, from which a run resumes."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from scripts.accelerators.jobs import Job, Row
from specjax import SpecjaxError
from specjax.utils.files import write_text

VERSION = 3


@dataclasses.dataclass
class Report:
    device: str  # its kind
    small: bool
    rows: dict[str, Row] = dataclasses.field(default_factory=dict)  # by their jobs' names
    runs: list[Row] = dataclasses.field(default_factory=list)  # how each process was set up, and its seconds
    # A file of version 2, whole. Its rows had other shapes and no script, so none stands for one of `rows`.
    version_2: dict[str, Any] | None = None

    def table(self, name: str) -> list[Row]:
        return [row for row in self.rows.values() if row["table"] == name]

    def untried(self, jobs: Iterable[Job]) -> list[Job]:
        return [job for job in jobs if job.name not in self.rows]

    def failed(self, jobs: Iterable[Job]) -> list[Job]:
        return [job for job in jobs if "error" in self.rows.get(job.name, {})]

    def check_same(self, device: str, small: bool, path: Path) -> None:
        if (self.device, self.small) != (device, small):
            made, now = (
                f"{kind}{' with --small' * flag}" for kind, flag in ((self.device, self.small), (device, small))
            )
            raise SpecjaxError(f"{path} was measured on {made}, and this run is on {now}; give another --out")

    def write(self, path: Path) -> None:
        write_text(path, json.dumps({"version": VERSION, **vars(self)}, indent=1))


def read_report(path: Path) -> Report:
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] == 2:
            return Report(stored["doctor"]["devices"][0], stored["models"][0] != "Qwen3-8B", version_2=stored)
        if (version := stored.pop("version")) != VERSION:
            raise ValueError(f"it has version {version}, and this script reads 2 and {VERSION}")
        report = Report(**stored)
        if not (isinstance(report.runs, list) and all(row["table"] for row in report.rows.values())):
            raise ValueError("its runs or rows are damaged")
        return report
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise SpecjaxError(f"cannot read {path} as a report: {cause}; give another --out") from error
