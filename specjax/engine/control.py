"""Decides from measured times how much to draft, after SpecStream (arXiv:2609.33184).

Clocks stay on the host: what reaches the compiled step is an `DraftLimits`.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.auto.tuner import PriceFilter
from specjax.core.schedule import MAX_DRAFTS, WIDTHS
from specjax.core.state import DraftLimits, Info
from specjax.engine.request_state import RequestState

STEADY_WIDTH = 3  # where clocks may not decide
SAMPLES = 3  # before a time is trusted
SWITCH_GAIN = 1.08
PROBE_EVERY = 32  # bursts
SLOWDOWN = 1.05
DRAFT_MARGIN = 200e-6  # seconds


class Times:
    """The median of the last few round times under each key."""

    def __init__(self) -> None:
        self._samples: defaultdict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=2 * SAMPLES - 1))

    def add(self, key: Hashable, seconds: float) -> None:
        self._samples[key].append(seconds)

    def forget(self, key: Hashable) -> None:
        self._samples.pop(key, None)

    def get(self, key: Hashable) -> float | None:
        samples = self._samples.get(key, ())
        return statistics.median(samples) if len(samples) >= SAMPLES else None


class Workload(NamedTuple):
    """Rounds of one workload cost about the same. Each field counts half-octaves."""

    rows: int
    tokens: int
    host_bytes: int

    @classmethod
    def of(cls, rows: int, tokens: int, host_bytes: float) -> "Workload":
        return cls(*(int(2 * math.log2(1 + each)) for each in (rows, tokens, host_bytes)))


class WidthChooser:
    """Climbs towards the width with the least time for each token that it is expected to commit."""

    def __init__(self, times: Times) -> None:
        self.width, self._times, self._bursts = STEADY_WIDTH, times, 0
        self._accepted, self._tried = 3.5, 5.0  # A weak prior.

    def observe(self, drafted: int, accepted: int) -> None:
        """Drafts after the first rejected one were never tried."""
        if drafted:
            self._accepted = 0.98 * self._accepted + accepted
            self._tried = 0.98 * self._tried + min(accepted + 1, drafted)

    def choose(self, workload: Workload) -> int:
        self._bursts += 1
        at = WIDTHS.index(self.width)
        neighbours = [WIDTHS[other] for other in (at + 1, at - 1) if 0 <= other < len(WIDTHS)]
        rate, speeds = self._accepted / self._tried, {}
        for width in (self.width, *neighbours):
            if (seconds := self._times.get((workload, width))) is None:
                return width
            speeds[width] = sum(rate**drafts for drafts in range(width + 1)) / seconds
        best = max(neighbours, key=speeds.__getitem__)
        if speeds[best] > SWITCH_GAIN * speeds[self.width]:
            self.width = best
        probes, waited = divmod(self._bursts, PROBE_EVERY)  # Or one unlucky time would stand for ever.
        return self.width if waited else neighbours[probes % len(neighbours)]


class OverlapGate:
    """Target priority: drafting ahead gets only the time of the transfers, and stops if rounds slow down."""

    def __init__(self, times: Times, link_speed: float) -> None:
        self._solo, self._overlapped, self._link_speed = times, Times(), link_speed
        self._wait, self._penalty = 0, SAMPLES

    def grant(self, workload: Workload, width: int, host_bytes: float) -> int:
        """How many drafts may be made ahead."""
        solo = self._solo.get((workload, width))
        self._wait = max(0, self._wait - 1)
        if solo is None or self._wait:
            return 0
        slack = host_bytes / self._link_speed
        one_pass = max(0.0, solo - slack) / (width + 1)
        return max(0, min(width, int(slack / (one_pass + DRAFT_MARGIN)) - 1))  # The guess takes a pass too.

    def record(self, workload: Workload, width: int, seconds: float) -> None:
        key = workload, width
        self._overlapped.add(key, seconds)
        overlapped, solo = self._overlapped.get(key), self._solo.get(key)
        if overlapped and solo and overlapped > SLOWDOWN * solo:
            self._overlapped.forget(key)
            self._wait, self._penalty = self._penalty + 1, min(4 * self._penalty, 4096)


class Tuner:
    """Plans each burst of rounds, and learns from it.

    Args:
        batch: The number of rows.
        width: The drafts a round, or None to choose among `WIDTHS`.
        link_speed: Bytes a second from the host, to gate drafting ahead; or None to leave that ungated.
    """

    def __init__(self, batch: int, width: int | None, link_speed: float | None) -> None:
        self._batch, self._fixed_width, self._times = batch, width, Times()
        self.chooses_lengths, self._chooser = width is None, WidthChooser(self._times)
        self._gate = None if link_speed is None else OverlapGate(self._times, link_speed)
        self._prices = PriceFilter()
        self._host_bytes = 0.0  # in the last round
        self._planned = Workload(0, 0, 0), 0, 0

    def plan(self, jobs: Mapping[int, RequestState]) -> DraftLimits:
        tokens = sum(len(job.prompt) + len(job.output) for job in jobs.values())
        workload = Workload.of(len(jobs), tokens, self._host_bytes)
        width = self._chooser.choose(workload) if self._fixed_width is None else self._fixed_width
        ahead = self._gate.grant(workload, width, self._host_bytes) if self._gate else MAX_DRAFTS
        self._planned = workload, width, ahead
        caps: Any = [np.full(self._batch, each, np.int32) for each in (width, ahead)]
        caps[0][[row for row, job in jobs.items() if not job.request.speculation]] = 0
        return DraftLimits(caps[0], caps[1], self._prices.corrections())

    def record(self, rounds: Sequence[Info], seconds: float) -> None:
        if not rounds:
            return
        if jax.process_count() == 1:  # Hosts' clocks would disagree.
            self._prices.record([info.decision for info in rounds if info.decision], seconds)
        workload, width, ahead = self._planned
        if self._gate and ahead:
            self._gate.record(workload, width, seconds / len(rounds))
        else:
            self._times.add((workload, width), seconds / len(rounds))
        for info in rounds:
            for drafted, emitted in zip(info.drafted.tolist(), info.emitted.tolist(), strict=True):
                self._chooser.observe(drafted, emitted - 1)
        self._host_bytes = float(rounds[-1].host_bytes_read.sum())
