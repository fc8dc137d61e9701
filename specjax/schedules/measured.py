"""SpecStream's length rule (arXiv:2609.33184): one length for the whole batch, chosen by the clock."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.core.decoder import Decoder
from specjax.core.schedule import Schedule
from specjax.core.speed import speeds
from specjax.core.state import Info, Params, State
from specjax.core.tuner import Load, RoundTimes, Tuner, size_class
from specjax.kv.capacity import Capacity
from specjax.utils.structs import part

LENGTHS = (1, 3, 5, 7)
FIRST_LENGTH = 3
SWITCH_GAIN = 1.08
PROBE_EVERY = 32  # bursts
DECAY = 0.98


@part
class MeasuredLength(Schedule):
    """Drafts as many tokens as its tuner says. Outside an engine there is no clock, so it drafts the most."""

    max_drafts: int = max(LENGTHS)

    def init(self, decoder: Decoder, params: Params, capacity: Capacity) -> Int[Array, ""]:
        return jnp.int32(self.max_drafts)

    def plan(self, decoder: Decoder, params: Params, state: State) -> tuple[State, Int[Array, " batch"]]:
        return state, jnp.full_like(state.lengths, state.schedule)

    def tuner(self, decoder: Decoder, params: Params) -> "LengthTuner":
        return LengthTuner()

    def tune(self, state: State, values: Int[Array, ""]) -> State:
        return replace(state, schedule=values)


class LengthTuner(Tuner):
    """Climbs towards the fastest of `LENGTHS`, timing the neighbours of its present choice as it goes."""

    def __init__(self) -> None:
        self.length, self._times, self._bursts = FIRST_LENGTH, RoundTimes(), 0
        self._accepted, self._tried = 3.5, 5.0  # A weak prior.
        self._host_bytes = 0.0  # in the last round
        self._planned: Hashable = ()

    def plan(self, load: Load) -> np.int32:
        size = size_class(load, self._host_bytes)
        self._planned = size, (length := self._choose(size))
        return np.int32(length)

    def record(self, rounds: Sequence[Info], seconds: float) -> None:
        self._times.add(self._planned, seconds / len(rounds))
        self._host_bytes = float(rounds[-1].host_bytes_read.sum())
        for info in rounds:
            for drafted, emitted in zip(info.drafted.tolist(), info.emitted.tolist(), strict=True):
                if drafted and emitted:  # Drafts after the first rejected one were never tried.
                    self._accepted = DECAY * self._accepted + emitted - 1
                    self._tried = DECAY * self._tried + min(emitted, drafted)

    def _choose(self, size: Hashable) -> int:
        self._bursts += 1
        at, times = LENGTHS.index(self.length), np.full(max(LENGTHS), np.inf)
        neighbours = [LENGTHS[other] for other in (at + 1, at - 1) if 0 <= other < len(LENGTHS)]
        for length in (self.length, *neighbours):
            if (seconds := self._times.get((size, length))) is None:
                return length
            times[length - 1] = seconds
        each = speeds(np.full_like(times, self._accepted / self._tried), times)
        if each.max() > SWITCH_GAIN * each[self.length - 1]:
            self.length = 1 + int(each.argmax())
        # Neighbouring lengths are timed again now and then, or one unlucky measurement would stand for ever.
        probes, waited = divmod(self._bursts, PROBE_EVERY)
        return self.length if waited else neighbours[probes % len(neighbours)]
