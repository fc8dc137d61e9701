"""The decoder's state on the device, and the compiled programs that run on it."""

import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from specjax.core.constrained import Constraints
from specjax.core.decoder import Decoder
from specjax.core.prefill import empty_state
from specjax.core.state import Info, Params, Proposal, State, networks_in
from specjax.engine.constraints import all_allowed
from specjax.engine.core_request import CoreRequest
from specjax.engine.programs import (
    FOR_GRAMMARS,
    MAX_BURST,
    PROGRAMS,
    admission,
    allocate,
    packing,
    state_layout,
    trace_program,
)
from specjax.engine.token_budget import TokenBudget
from specjax.kv.capacity import Capacity
from specjax.kv.tables import PageTables
from specjax.models.checks import check_leaves
from specjax.models.parallel import REPLICATED
from specjax.models.transformer import Model
from specjax.sampling.logprobs import Logprobs
from specjax.utils.errors import SpecjaxError
from specjax.utils.hosts import host_count

# Rounds go to the device in bursts of just over this long, so that calls are few and text still flows.
BURST_SECONDS = 0.1
LOCKSTEP_BURST = 8  # rounds, across several hosts, whose clocks would disagree


def burst_size(rounds: int, seconds: float) -> int:
    """Returns the rounds for the next burst, given those of the last one and their time."""
    return min(int(BURST_SECONDS * rounds / seconds) + 1, MAX_BURST)


def unstacked(stacked: Info) -> list[Info]:
    """Fetches a burst's infos to the host, and returns one for each round that ran."""
    leaves, structure = jax.tree.flatten(jax.device_get(stacked))
    infos = (jax.tree.unflatten(structure, one) for one in zip(*leaves, strict=True))
    return [info for info in infos if info.emitted.any() or info.failed.any()]


class Runner:
    """Holds the state, and compiles the usual programs at construction. Those refuse any other shapes.

    It keeps no page tables: each call takes those of the whole batch.
    """

    def __init__(self, decoder: Decoder, params: Params, capacity: Capacity, chunk: int) -> None:
        self.decoder, self.params, self.capacity, self.chunk = decoder, params, capacity, chunk
        self.burst_rounds = 1  # as many as should take `BURST_SECONDS`
        self._schedule_state: Any = None  # what the schedule had learnt when the runner went to sleep
        self._without_kv: State | None = None  # what `free_kv` has left
        self.budget = TokenBudget.of(params.target.backend, capacity.batch, chunk)
        keeps_outputs = decoder.needs.output_cache and capacity.output_cache_tokens > 0
        wanted = [(name, chunk) for name in PROGRAMS if name != "remember" or keeps_outputs]
        start = time.perf_counter()
        self._empty_program = jax.jit(empty_state).lower(decoder, params, capacity).compile()
        # Any thread can trace from deleted arrays. A `ShapeDtypeStruct` would lose which lie in host memory.
        self._shapes = self._empty_program(decoder, params, capacity)
        jax.tree.map(lambda leaf: leaf.delete(), self._shapes)
        # XLA compiles one program while Python traces the next.
        with ThreadPoolExecutor() as pool:
            compiling = {
                (name, width): pool.submit(
                    trace_program(name, decoder, params, self.state, width).lower().compile
                )
                for name, width in dict.fromkeys([*wanted, ("prefill", self.budget.narrow)])
            }
            layout = state_layout(params, self.state)
            only_kv = jax.jit(
                functools.partial(allocate, decoder, capacity), out_shardings=layout and layout.kv
            )
            self._allocate_program = only_kv.lower(params).compile()
        programs = {key: each.result() for key, each in compiling.items()}
        self.burst_program, self.admit_program = programs["burst", chunk], programs["admit", chunk]
        self.cached_program, self.remember_program = (
            programs["cached", chunk],
            programs.get(("remember", chunk)),
        )
        self.prefill_program = programs["prefill", chunk]
        self._narrow_program = programs["prefill", self.budget.narrow]
        self.compile_seconds = time.perf_counter() - start
        self._later_programs: dict[tuple[str, int], jax.stages.Compiled] = {}
        self._compiling = threading.Lock()
        mesh, everything = (
            params.target.parallel.mesh,
            all_allowed(params.target.config.vocab_size, capacity.batch),
        )
        self._all_allowed = jax.device_put(everything, mesh and jax.NamedSharding(mesh, REPLICATED))

    def compile(self, names: Sequence[str]) -> None:
        """Compiles those of the rarer programs that it lacks. Any thread may call it, while another steps."""
        for name in names:
            for width in {self.chunk, self.budget.narrow} if name == "score" else {self.chunk}:
                self._later_program(name, width)

    def _later_program(self, name: str, width: int) -> jax.stages.Compiled:
        if (name, width) not in self._later_programs:  # A step must not wait for another program.
            with self._compiling:
                if (name, width) not in self._later_programs:
                    traced = trace_program(name, self.decoder, self.params, self._shapes, width)
                    self._later_programs[name, width] = traced.lower().compile()
        return self._later_programs[name, width]

    @functools.cached_property
    def state(self) -> State:
        """The decoder's state. It is made at first use, so old KV is freed before new KV is allocated."""
        kept, self._without_kv = self._without_kv, None
        if kept is not None:
            return replace(kept, kv=self._allocate_program(self.params))
        state = self._empty_program(self.decoder, self.params, self.capacity)
        learnt, self._schedule_state = self._schedule_state, None
        return state if learnt is None else replace(state, schedule=learnt)

    def free_kv(self) -> None:
        """Frees the target's KV, and keeps the rest, such as the output cache. Every row must be idle."""
        if (state := vars(self).pop("state", None)) is not None:
            self._without_kv = replace(state, kv=None)

    def sleep(self) -> None:
        """Frees the state, but keeps what the schedule has learnt."""
        if (state := vars(self).get("state", self._without_kv)) is not None:
            self._schedule_state = state.schedule
        self.reset()

    def reset(self) -> None:
        """Frees the state. It has only one of its two forms, so an interrupt cannot leave this half done."""
        self._without_kv = None
        vars(self).pop("state", None)

    def check_params(self, params: Params) -> None:
        """Refuses weights that the compiled programs could not take in the place of the current ones."""
        structure: Any = jax.tree.structure(params)
        if structure != jax.tree.structure(self.params):
            raise SpecjaxError("new weights must be `Params` for the same models and backend as the old ones")
        for (path, old), new in zip(
            jax.tree.leaves_with_path(self.params), jax.tree.leaves(params), strict=True
        ):
            name, wanted, given = f"params{jax.tree_util.keystr(path)}", jax.typeof(old), jax.typeof(new)
            if (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
                raise SpecjaxError(f"{name} must be {wanted.str_short()}, not {given.str_short()}")
            are_placed = isinstance(old, jax.Array) and isinstance(new, jax.Array)
            if are_placed and not new.sharding.is_equivalent_to(old.sharding, old.ndim):
                raise SpecjaxError(f"{name} must lie on the devices as the old one does")
        for model in networks_in(params):
            if isinstance(model, Model):
                check_leaves(model)

    def admit(self, row: int, request: CoreRequest | None, page_tables: PageTables) -> None:
        """Puts a request into a row, or with None leaves the row idle."""
        arrays = admission(self.state, request)
        self.state = self.admit_program(self.state, np.array([row], np.int32), arrays, page_tables)

    def remember(self, row: int) -> None:
        """Shows the drafter a row whose request has ended, if it keeps outputs."""
        if self.remember_program is not None:
            self.state = self.remember_program(self.state, np.int32(row))

    def cached(self, row: int) -> list[int]:
        """Returns how many of a row's tokens are in the target's pages, and how many in the drafter's."""
        return jax.device_get(self.cached_program(self.params, self.state))[row].tolist()

    def prefill(
        self, counts: Mapping[int, int], decoding: Sequence[int], width: int, tables: PageTables, bitmasks: Any
    ) -> tuple[Info, jax.Array]:
        """Runs so many more of some rows' unread tokens, and a token of each `decoding` row, in one pass.

        With None for `bitmasks`, every token is allowed. The hidden states that it returns are for `score`.
        """
        program = self.prefill_program if width == self.chunk else self._narrow_program
        arrays = packing(
            self.budget.prompts, counts, decoding, self._all_allowed if bitmasks is None else bitmasks
        )
        self.state, (info, hidden) = program(self.params, self.state, arrays, tables)
        return jax.device_get(info), hidden

    def score(self, hidden: jax.Array, labels: np.ndarray, alternatives: int) -> tuple[Logprobs, np.ndarray]:
        program = self._later_program("score", len(labels))
        return jax.device_get(program(self.params.target, hidden, labels, np.int32(alternatives)))

    def decode_constrained(
        self, page_tables: PageTables, plans: Sequence[Any], constrain: Callable[[Proposal], Constraints]
    ) -> tuple[list[Info], float]:
        """Like `decode`, but runs one round, whose drafts the host sees before the target does."""
        draft, verify = (self._later_program(name, self.chunk) for name in FOR_GRAMMARS)
        start = time.perf_counter()
        self.state, proposal = draft(self.params, self.state, page_tables, plans)
        self.state, info = verify(self.params, self.state, proposal, constrain(proposal))
        info = jax.device_get(info)
        return [info] * bool(info.emitted.any() or info.failed.any()), time.perf_counter() - start

    def decode(self, page_tables: PageTables, plans: Sequence[Any], most: int) -> tuple[list[Info], float]:
        """Runs a burst of at `most` so many rounds, and returns them and the seconds that they took."""
        start = time.perf_counter()
        self.state, stacked = self.burst_program(self.params, self.state, np.int32(most), page_tables, plans)
        rounds = unstacked(stacked)
        seconds = time.perf_counter() - start
        self.burst_rounds = burst_size(len(rounds), seconds) if host_count() == 1 else LOCKSTEP_BURST
        return rounds, seconds
