"""Tuners adjust a part from measured times. They run on the host, since compiled code has no clock."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from specjax.core.state import Info

SAMPLES = 3  # before a time is trusted


class Load(NamedTuple):
    """The rows that are about to decode, and the tokens that they hold."""

    rows: int = 0
    tokens: int = 0


class Explainer(Protocol):
    """Follows one request, to tell its user what a part chose and why."""

    def add(self, info: Info, row: int, accepted: int) -> None: ...

    def explain(self) -> str | None: ...


class Tuner:
    """Adjusts a part between bursts, which are the rounds that an engine runs in one call to the device.

    The engine passes `plan`'s arrays to the part's `tune`, runs a burst, and calls `record`. Across several
    hosts `record` is never called, since their clocks would disagree.
    """

    def plan(self, load: Load) -> Any:
        """Returns a pytree of NumPy arrays, which has the same shapes and dtypes each time."""
        raise NotImplementedError

    def record(self, rounds: Sequence[Info], seconds: float) -> None:
        """Records that these rounds, of which there is at least one, took `seconds` in all."""
        raise NotImplementedError

    def explainer(self) -> Explainer | None:
        return None


class RoundTimes:
    """Tracks the median time of the last few rounds of each kind."""

    def __init__(self) -> None:
        self._samples: defaultdict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=2 * SAMPLES - 1))

    def add(self, kind: Hashable, seconds: float) -> None:
        self._samples[kind].append(seconds)

    def forget(self, kind: Hashable) -> None:
        self._samples.pop(kind, None)

    def get(self, kind: Hashable) -> float | None:
        samples = self._samples.get(kind, ())
        return statistics.median(samples) if len(samples) >= SAMPLES else None


def size_class(load: Load, host_bytes: float) -> tuple[int, ...]:
    """Returns a key that is the same for rounds that should take about equally long.

    Rows, tokens and bytes from the host are each put in buckets that grow by a factor of the square root of 2.
    """
    return tuple(int(2 * math.log2(1 + each)) for each in (*load, host_bytes))
