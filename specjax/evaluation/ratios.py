"""Compares a method's speed with a baseline's, batch by batch, so that both ran the same requests."""

import collections
import dataclasses
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from specjax.evaluation.columns import Section, section_of
from specjax.evaluation.records import Record

WHOLE = ""  # in a task's place, for all of a data set's requests


class Place(NamedTuple):
    section: Section
    task: str
    method: str


@dataclasses.dataclass(frozen=True)
class Ratios:
    """Medians over the batches that both methods finished."""

    decode: dict[Place, float]
    throughput: dict[Place, float]  # of whole data sets only, since a batch's tasks share its wall clock

    @classmethod
    def over(cls, baseline: str, summary: Sequence[Record], records: Iterable[Record]) -> "Ratios":
        shown = {(section_of(row), row["method"]): (row.get("machine"), row.get("timing")) for row in summary}
        decode, throughput = (collections.defaultdict[Place, list[float]](list) for _ in range(2))
        for record in records:
            section = record["data"], record["context"], record["batch_size"]
            trials = {trial["method"]: trial for trial in record["trials"] if "error" not in trial}
            for method, trial in trials.items() if baseline in trials else ():
                if shown.get((section, method)) != (record["machine"], record["timing"]):
                    continue
                for task, ratio in decode_ratios(trial, trials[baseline]):
                    decode[Place(section, task, method)].append(ratio)
                if is_prefill_alike(trial, trials[baseline]):
                    own, base = (each["tokens"] / each["seconds"] for each in (trial, trials[baseline]))
                    throughput[Place(section, WHOLE, method)] += [own / base] if base else []
        return cls(medians(decode), medians(throughput))


def medians(ratios: dict[Place, list[float]]) -> dict[Place, float]:
    return {place: statistics.median(each) for place, each in ratios.items() if each}


def tasks_of(request: Record) -> Sequence[str]:
    """Returns a request's LongBench task, or else its category, or its difficulty and length."""
    return [request["task"]] if "task" in request else request["groups"]


def decode_rates(trial: Record) -> dict[str, float]:
    """Returns the tokens a second that a request saw, by task."""
    tokens, seconds = (collections.defaultdict[str, float](float) for _ in range(2))
    for request in trial["requests"]:
        for task in {WHOLE, *tasks_of(request)}:
            tokens[task] += request["rounds"] + request["accepted"]
            seconds[task] += request["decode_seconds"]
    return {task: tokens[task] / seconds[task] for task in tokens if tokens[task] and seconds[task]}


def decode_ratios(trial: Record, baseline: Record) -> Iterator[tuple[str, float]]:
    own, base = decode_rates(trial), decode_rates(baseline)
    # A speed-up also counts the copies that filled the batch. There is none where `plain` did not fit.
    if "speedup" in trial and baseline.get("speedup"):
        own[WHOLE], base[WHOLE] = trial["speedup"], baseline["speedup"]
    return ((task, own[task] / base[task]) for task in own if task in base)


def is_prefill_alike(trial: Record, baseline: Record) -> bool:
    """Whether neither method gained from prompts that the other, or `plain`, had put in the prompt cache."""
    pair = trial, baseline
    cached = {sum(request.get("cached_tokens", 0) for request in each["requests"]) for each in pair}
    return len(cached) == 1 or all("total_speedup" in each for each in pair)
