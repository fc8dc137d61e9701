"""Decides from measured times how far to draft ahead, after SpecStream (arXiv:2609.33184)."""

from collections.abc import Hashable, Sequence

import numpy as np

from specjax.core.state import Info
from specjax.core.tuner import SAMPLES, Load, RoundTimes, Tuner, size_class

SLOWDOWN = 1.05
DRAFT_MARGIN = 200e-6  # seconds
LONGEST_WAIT = 4096  # bursts


class OverlapGate(Tuner):
    """Limits drafting ahead to the time that the target waits for transfers, and pauses it if rounds slow.

    Args:
        link_speed: Bytes a second from the host, over all devices.
    """

    def __init__(self, link_speed: float) -> None:
        self._solo, self._overlapped, self._link_speed = RoundTimes(), RoundTimes(), link_speed
        self._wait, self._penalty = 0, SAMPLES
        self._host_bytes, self._width = 0.0, 0  # of the last burst
        self._size: Hashable = ()
        self._granted = 0

    def plan(self, load: Load) -> np.int32:
        """Returns how many drafts may be made ahead."""
        self._size, self._wait, self._granted = size_class(load, self._host_bytes), max(0, self._wait - 1), 0
        solo = self._solo.get((self._size, self._width))
        if solo is not None and not self._wait:
            slack = self._host_bytes / self._link_speed
            one_pass = max(0.0, solo - slack) / (self._width + 1)
            # The guess at the target's own token takes a pass too.
            self._granted = max(0, min(self._width, int(slack / (one_pass + DRAFT_MARGIN)) - 1))
        return np.int32(self._granted)

    def record(self, rounds: Sequence[Info], seconds: float) -> None:
        self._host_bytes = float(rounds[-1].host_bytes_read.sum())
        self._width = max(int(info.drafted.max()) for info in rounds)
        kind = self._size, self._width
        (self._overlapped if self._granted else self._solo).add(kind, seconds / len(rounds))
        overlapped, solo = self._overlapped.get(kind), self._solo.get(kind)
        if overlapped and solo and overlapped > SLOWDOWN * solo:
            self._overlapped.forget(kind)
            self._wait, self._penalty = self._penalty + 1, min(4 * self._penalty, LONGEST_WAIT)
