"""Adds up the trials into one row for each cell: a method, on a data set, at a context and a batch size."""

import collections
import dataclasses
import statistics
from collections.abc import Iterable
from typing import Any

from specjax.evaluation.records import OLD_TIMING, VERSION, Record
from specjax.evaluation.sums import Sums


def sums_by_group() -> collections.defaultdict[str, Sums]:
    return collections.defaultdict(Sums)


@dataclasses.dataclass
class Trials:
    whole: Sums = dataclasses.field(default_factory=Sums)
    groups: collections.defaultdict[str, Sums] = dataclasses.field(default_factory=sums_by_group)
    trials: list[Record] = dataclasses.field(default_factory=list)  # without their requests

    def add(self, trial: Record) -> None:
        self.trials.append({key: value for key, value in trial.items() if key != "requests"})
        for request in trial["requests"]:
            for sums in (self.whole, *(self.groups[name] for name in request["groups"])):
                sums.add(request)

    def each(self, key: str) -> list[Any]:
        return [trial[key] for trial in self.trials if key in trial]

    def times(self) -> Record:
        speedups, totals, rounds = self.each("speedup"), self.each("total_speedup"), sum(self.each("rounds"))
        return {
            "speedup": statistics.median(speedups) if speedups else None,
            "speedup_range": [min(speedups), max(speedups)] if speedups else None,
            "total_speedup": statistics.median(totals) if totals else None,
            "total_tokens_per_second": sum(self.each("tokens")) / sum(self.each("seconds")),
            "mean_rows_decoding": sum(self.each("rows_decoded")) / rounds if rounds else None,
            **self.whole.times(),
            "compile_seconds": sum(self.each("compile_seconds")),
        }


@dataclasses.dataclass
class Cell:
    """The results of one method on one data set, context and batch size. Counts and scores are over all trials.

    Times are kept apart by machine and by how they were taken.
    """

    every: Trials = dataclasses.field(default_factory=Trials)
    alike: dict[tuple[str, str], Trials] = dataclasses.field(default_factory=dict)
    errors: list[str] = dataclasses.field(default_factory=list)

    def add(self, trial: Record, machine: str, timing: str) -> None:
        if "error" in trial:
            self.errors.append(trial["error"])
            return
        self.every.add(trial)
        self.alike.setdefault((machine, timing), Trials()).add(trial)

    def figures(self) -> Record:
        every = self.every
        failed = {"failed_heats": len(self.errors), "error": self.errors[0]} if self.errors else {}
        if not self.alike:
            return failed
        setups = sorted(self.alike, key=lambda key: (key[1] == OLD_TIMING, -len(self.alike[key].trials), key))
        main, *others = ({"machine": key[0], "timing": key[1], **self.alike[key].times()} for key in setups)
        timed = self.alike[setups[0]].groups
        return {
            "lossless": all(every.each("lossless")),
            **main,
            **every.whole.counts(),
            "copies": sum(every.each("copies")),
            "kv_bytes_held": max(every.each("kv_bytes_held")),
            "host_bytes_held": max(every.each("host_bytes_held")),
            "groups": {name: sums.counts() | timed[name].times() for name, sums in every.groups.items()},
            "other_timings": others,
            **failed,
        }


def summarize(records: Iterable[Record]) -> list[Record]:
    """Returns a row for each cell, sorted by data set, context and batch size. Methods keep their order."""
    sections: dict[tuple[str, int | None, int], dict[str, Cell]] = collections.defaultdict(dict)
    for record in records:
        cells = sections[record["data"], record["context"], record["batch_size"]]
        for trial in record["trials"]:
            cells.setdefault(trial["method"], Cell()).add(trial, record["machine"], record["timing"])
    summary = []
    for data, asked, batch in sorted(sections, key=lambda key: (key[0], key[1] or 0, key[2])):
        rows = [{"method": name} | cell.figures() for name, cell in sections[data, asked, batch].items()]
        longest = max((row["prompt_tokens_range"][1] for row in rows if "requests" in row), default=asked)
        place = {"data": data, "context": asked and longest, "asked_context": asked, "batch_size": batch}
        summary += [{"version": VERSION} | place | row for row in rows]
    return summary
