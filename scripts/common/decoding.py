"""Decodes a prepared state a few tokens at a time, in the engine's own bursts, and keeps count."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from specjax import Decoder, Info, Params, State
from specjax.core.tuner import Load
from specjax.engine.programs import MAX_BURST, burst
from specjax.engine.results import accepted_length
from specjax.engine.runner import burst_size, unstacked
from specjax.engine.tuners import Tuners

compiled_burst = jax.jit(burst, donate_argnames="state")


@dataclasses.dataclass(frozen=True)
class Rounds:
    """Some rounds of a batch, and the time that they took."""

    infos: tuple[Info, ...] = ()
    seconds: float = 0.0

    @classmethod
    def joined(cls, parts: Iterable["Rounds"]) -> "Rounds":
        whole = list(parts)
        return cls(tuple(info for each in whole for info in each.infos), sum(each.seconds for each in whole))

    def total(self, counter: str) -> float:
        return sum(float(getattr(info, counter).sum()) for info in self.infos)

    @property
    def verifications(self) -> int:
        """The number of rounds, where each row counts by itself."""
        return sum(int(np.count_nonzero(info.emitted)) for info in self.infos)

    @property
    def accepted_length(self) -> float:
        return accepted_length(int(self.total("accepted")), self.verifications)

    @property
    def tokens_per_second(self) -> float:
        return self.total("emitted") / self.seconds

    @property
    def kv_bytes_per_token(self) -> float:
        return self.total("kv_bytes_read") / self.total("emitted")


class Decoding:
    """One method at work on one batch. As in an engine, the clock sizes each burst and informs the tuners."""

    def __init__(
        self, decoder: Decoder, params: Params, state: State, program: Callable[..., Any] | None = None
    ) -> None:
        """`program` is the compiled burst, for a caller that has compiled it ahead of time."""
        self.decoder, self.params, self.state = decoder, params, jax.block_until_ready(state)
        self._program = program or functools.partial(compiled_burst, decoder)
        self._tables = jax.tree.map(np.array, state.page_tables)
        self._tuners, self._burst_size, self._emitted = Tuners(decoder, params), 1, 0

    def compile(self) -> "Decoding":
        """Runs a burst of no rounds, which changes nothing, so that no later burst waits for the compiler."""
        self.run_burst(max_rounds=0)
        return self

    def run_burst(self, max_rounds: int = MAX_BURST) -> Rounds:
        lengths = np.asarray(self.state.lengths)[np.asarray(self.state.active)]
        plans = self._tuners.plan(Load(len(lengths), int(lengths.sum())))
        rounds, start = np.int32(min(self._burst_size, max_rounds)), time.perf_counter()
        self.state, stacked = self._program(self.params, self.state, rounds, self._tables, plans)
        done = Rounds(tuple(unstacked(stacked)), time.perf_counter() - start)
        self._tuners.record(done.infos, done.seconds)
        self._burst_size = burst_size(len(done.infos), done.seconds)
        self._emitted += int(done.total("emitted"))
        return done

    def run_until(self, tokens: int) -> Rounds:
        """Decodes until the rows have emitted so many tokens on average since the start, or have all ended."""
        bursts, batch = [], len(self.state.tokens)
        while self._emitted < tokens * batch and self.state.active.any():
            bursts.append(self.run_burst(tokens - self._emitted // batch))
        return Rounds.joined(bursts)

    def outputs(self) -> list[list[int]]:
        rows = jax.device_get((self.state.tokens, self.state.prompt_lengths, self.state.lengths))
        return [tokens[start:end].tolist() for tokens, start, end in zip(*rows, strict=True)]
