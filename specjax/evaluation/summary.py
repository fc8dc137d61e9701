"""Adds up the heats into one row for each cell: a method, on a data set, at a context and a batch size."""

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Iterable
from typing import Any

from specjax.engine.results import accepted_length
from specjax.evaluation.heats import VERSION, Record

CELL = "data", "context", "batch_size", "method"
COUNTERS = "prompt_tokens", "rounds", "drafted", "accepted", "kv_bytes_read", "host_bytes_read"
CLOCKS = "prefill_seconds", "decode_seconds", "ttft_seconds"


@dataclasses.dataclass
class Sums:
    """Over requests."""

    totals: collections.defaultdict[str, float] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(float)
    )
    histogram: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)

    def add(self, request: Record) -> None:
        decoded = request["rounds"] + request["accepted"]
        amounts = {key: request[key] for key in COUNTERS + CLOCKS} | {"requests": 1, "decoded": decoded}
        if decoded:
            amounts |= {"timed": 1, "tpot": request["decode_seconds"] / decoded}
        if request["score"] is not None:
            amounts |= {"scored": 1, "score": 100 * request["score"]}
        if "agrees" in request:
            amounts |= {"compared": 1, "agreed": request["agrees"]}
        for key, amount in amounts.items():
            self.totals[key] += amount
        self.histogram.update(dict(enumerate(request["acceptance_histogram"])))

    def ratio(self, above: str, below: str) -> float | None:
        return self.totals[above] / self.totals[below] if self.totals[below] else None

    def figures(self) -> Record:
        totals = self.totals
        reaching = itertools.accumulate(
            self.histogram[count] for count in range(len(self.histogram) - 1, 0, -1)
        )
        return {
            "requests": int(totals["requests"]),
            "prefill_tokens_per_second": self.ratio("prompt_tokens", "prefill_seconds"),
            "decode_tokens_per_second": self.ratio("decoded", "decode_seconds"),
            "ttft_seconds": self.ratio("ttft_seconds", "requests"),
            "tpot_seconds": self.ratio("tpot", "timed"),
            "mean_accepted_length": accepted_length(int(totals["accepted"]), int(totals["rounds"])),
            "acceptance_by_position": [rounds / totals["rounds"] for rounds in reaching][::-1],
            "kv_bytes_per_token": self.ratio("kv_bytes_read", "decoded"),
            "host_bytes_per_token": self.ratio("host_bytes_read", "decoded"),
            "score": self.ratio("score", "scored"),
            "agreement": self.ratio("agreed", "compared"),
        }


@dataclasses.dataclass
class Cell:
    whole: Sums = dataclasses.field(default_factory=Sums)
    groups: collections.defaultdict[str, Sums] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(Sums)
    )
    trials: list[Record] = dataclasses.field(default_factory=list)  # without their requests
    errors: list[str] = dataclasses.field(default_factory=list)
    largest_gap: float | None = None

    def add(self, trial: Record) -> None:
        if "error" in trial:
            self.errors.append(trial["error"])
            return
        self.trials.append({key: value for key, value in trial.items() if key != "requests"})
        for request in trial["requests"]:
            for sums in (self.whole, *(self.groups[name] for name in request["groups"])):
                sums.add(request)
            if (gap := request.get("difference", {}).get("logit_gap")) is not None:
                self.largest_gap = max(abs(gap), self.largest_gap or 0.0)

    def figures(self) -> Record:
        failed = {"failed_heats": len(self.errors), "error": self.errors[0]} if self.errors else {}
        if not self.trials:
            return failed

        def each(key: str) -> list[Any]:
            return [trial[key] for trial in self.trials if key in trial]

        tokens, speedups = self.whole.totals["decoded"] + self.whole.totals["requests"], each("speedup")
        return {
            "lossless": all(each("lossless")),
            "speedup": statistics.median(speedups) if speedups else None,
            "speedup_range": [min(speedups), max(speedups)] if speedups else None,
            "total_speedup": statistics.median(each("total_speedup")) if speedups else None,
            "total_tokens_per_second": tokens / sum(each("seconds")),
            **self.whole.figures(),
            "largest_logit_gap": self.largest_gap,
            "kv_bytes_held": max(each("kv_bytes_held")),
            "host_bytes_held": max(each("host_bytes_held")),
            "compile_seconds": sum(each("compile_seconds")),
            "groups": {name: sums.figures() for name, sums in self.groups.items()},
            **failed,
        }


def summarize(records: Iterable[Record]) -> list[Record]:
    """By data set, context and batch size, and then with the methods in their own order."""
    cells: collections.defaultdict[tuple[Any, ...], Cell] = collections.defaultdict(Cell)
    for record in records:
        for trial in record["trials"]:
            cells[tuple((record | trial)[key] for key in CELL)].add(trial)
    keys = sorted(cells, key=lambda key: (key[0], key[1] or 0, key[2]))
    return [{"version": VERSION, **dict(zip(CELL, key, strict=True)), **cells[key].figures()} for key in keys]
