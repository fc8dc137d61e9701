"""Adds up requests' counters, times and scores."""

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Mapping, Sequence

from specjax.engine.results import accepted_length
from specjax.evaluation.longbench import EVEN
from specjax.evaluation.records import Record

COUNTERS = "prompt_tokens", "rounds", "drafted", "accepted", "kv_bytes_read", "host_bytes_read"
CLOCKS = "prefill_seconds", "decode_seconds", "ttft_seconds"


@dataclasses.dataclass
class Sums:
    totals: collections.defaultdict[str, float] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(float)
    )
    histogram: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    scores: dict[str, list[float]] = dataclasses.field(default_factory=dict)  # by LongBench's task, or under ""
    prompt_lengths: set[int] = dataclasses.field(default_factory=set)
    gaps: list[float] = dataclasses.field(default_factory=list)

    def add(self, request: Record) -> None:
        decoded = request["rounds"] + request["accepted"]
        amounts = {key: request[key] for key in COUNTERS + CLOCKS} | {"requests": 1, "decoded": decoded}
        amounts |= {"cut": request["finish_reason"] == "length", "own_prompts": "own_prompt" in request}
        amounts["cached_tokens"] = request.get("cached_tokens", 0)  # An older record has none.
        if decoded:
            amounts |= {"timed": 1, "tpot": request["decode_seconds"] / decoded}
        if "agrees" in request:
            amounts |= {"compared": 1, "agreed": request["agrees"]}
        for key, amount in amounts.items():
            self.totals[key] += amount
        self.histogram.update(dict(enumerate(request["acceptance_histogram"])))
        self.prompt_lengths.add(request["prompt_tokens"])
        if request["score"] is not None:
            self.scores.setdefault(request.get("task", ""), []).append(request["score"])
        if (gap := request.get("difference", {}).get("logit_gap")) is not None:
            self.gaps.append(abs(gap))

    def ratio(self, above: str, below: str) -> float | None:
        return self.totals[above] / self.totals[below] if self.totals[below] else None

    def times(self) -> Record:
        return {
            "timed_requests": int(self.totals["requests"]),
            "prefill_tokens_per_second": self.ratio("prompt_tokens", "prefill_seconds"),
            "decode_tokens_per_second": self.ratio("decoded", "decode_seconds"),
            "ttft_seconds": self.ratio("ttft_seconds", "requests"),
            "tpot_seconds": self.ratio("tpot", "timed"),
        }

    def counts(self) -> Record:
        """Returns the figures that do not depend on timing."""
        totals = self.totals
        reaching = itertools.accumulate(
            self.histogram[count] for count in range(len(self.histogram) - 1, 0, -1)
        )
        return {
            "requests": int(totals["requests"]),
            "cut_answers": int(totals["cut"]),
            "mean_prompt_tokens": self.ratio("prompt_tokens", "requests"),
            "cached_tokens": int(totals["cached_tokens"]),
            "prompt_tokens_range": [min(self.prompt_lengths), max(self.prompt_lengths)],
            "mean_accepted_length": accepted_length(int(totals["accepted"]), int(totals["rounds"])),
            "acceptance_by_position": [rounds / totals["rounds"] for rounds in reaching][::-1],
            "kv_bytes_per_token": self.ratio("kv_bytes_read", "decoded"),
            "host_bytes_per_token": self.ratio("host_bytes_read", "decoded"),
            "score": overall_score(self.scores),
            "own_prompts": totals["own_prompts"] > 0,
            "agreement": self.ratio("agreed", "compared"),
            "largest_logit_gap": max(self.gaps, default=None),
        }


def overall_score(scores: Mapping[str, Sequence[float]]) -> float | None:
    """Returns the mean over tasks, each rounded as LongBench does. LongBench-E counts only if it is alone."""
    means = {task: 100 * sum(each) / len(each) for task, each in scores.items()}
    tasks = [task for task in means if not task.endswith(EVEN)] or list(means)
    return statistics.fmean(round(means[task], 2) if task else means[task] for task in tasks) if tasks else None
