"""The decoder's state on the device, and the programs that run on it."""

import functools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from specjax.core.decoder import Decoder
from specjax.core.prefill import Admission, admit, empty_state, prefill_chunk
from specjax.core.state import MAX_DRAFTS, Info, Params, State
from specjax.core.step import step
from specjax.engine.tuners import Tuners
from specjax.kv.allocator import one_row
from specjax.kv.capacity import Capacity
from specjax.kv.tables import PageTables
from specjax.models.parallel import REPLICATED
from specjax.sampling.settings import RowSampling, Sampling, for_rows

MAX_BURST = 16
PROGRAMS = ("prefill", "burst", "admit", "cached")


def burst(
    decoder: Decoder,
    params: Params,
    state: State,
    rounds: Int[Array, ""],
    page_tables: PageTables,
    plans: Sequence[Any],
) -> tuple[State, Info]:
    """Up to `rounds` steps with their infos stacked. It ends when a row does, so the row can be refilled."""
    state = decoder.tune(replace(state, page_tables=page_tables), plans)
    one_step = jax.jit(step)  # Shares one trace between the shapes and the loop.
    shapes = one_step.eval_shape(decoder, params, state)[1]
    infos = jax.tree.map(lambda info: jnp.zeros((MAX_BURST, *info.shape), info.dtype), shapes)

    def unfinished(carry: tuple[Array, State, Info]) -> Array:
        return (carry[0] < rounds) & (carry[1].active == state.active).all()

    def one_round(carry: tuple[Array, State, Info]) -> tuple[Array, State, Info]:
        index, before, infos = carry
        after, info = one_step(decoder, params, before)
        return index + 1, after, jax.tree.map(lambda all, one: all.at[index].set(one), infos, info)

    return lax.while_loop(unfinished, one_round, (jnp.int32(0), state, infos))[1:]


def unstacked(stacked: Info) -> list[Info]:
    """A burst's rounds, on the host."""
    leaves, structure = jax.tree.flatten(jax.device_get(stacked))
    infos = (jax.tree.unflatten(structure, one) for one in zip(*leaves, strict=True))
    return [info for info in infos if info.emitted.any() or info.failed.any()]


def prefill_rows(
    decoder: Decoder,
    params: Params,
    state: State,
    rows: Int[Array, " rows"],
    page_tables: PageTables,
    width: int,
) -> tuple[State, Info]:
    return prefill_chunk(decoder, params, replace(state, page_tables=page_tables), rows, width)


def cached(decoder: Decoder, params: Params, state: State) -> Int[Array, "batch 2"]:
    """The committed tokens in each row's pages: the target's, and the drafter's."""
    drafters = state.cached if decoder.drafter is None else decoder.drafter.cached(params, state)
    return jnp.stack([state.cached, drafters], axis=1)


def trace_program(name: str, decoder: Decoder, params: Params, state: State, chunk: int) -> jax.stages.Traced:
    """One of `PROGRAMS`, over donated state if it changes any. The arguments may be mere shapes."""
    row, mesh = np.zeros(1, np.int32), params.target.parallel.mesh
    # The state must come back laid out as it went in, and every host must be able to read the infos.
    same, everywhere = None, None
    if mesh is not None:
        same, everywhere = jax.tree.map(lambda leaf: leaf.sharding, state), jax.NamedSharding(mesh, REPLICATED)
    tables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state.page_tables)
    if name == "admit":
        return jax.jit(admit, donate_argnums=0, out_shardings=same).trace(
            state, row, request_arrays(state), tables
        )
    if name == "cached":
        return jax.jit(functools.partial(cached, decoder), out_shardings=everywhere).trace(params, state)
    jit = functools.partial(jax.jit, donate_argnums=1, out_shardings=(same, everywhere))
    if name == "prefill":
        return jit(functools.partial(prefill_rows, decoder, width=chunk)).trace(params, state, row, tables)
    return jit(functools.partial(burst, decoder)).trace(
        params, state, np.int32(1), tables, Tuners(decoder, params).plan()
    )


class RowRequest(NamedTuple):
    """One row's request. The default idles the row."""

    prompt: Sequence[int] = ()
    limit: int = 0
    sampling: RowSampling = for_rows(Sampling(), 1, np)
    page_tables: PageTables | None = None
    draft_limit: int = MAX_DRAFTS


def request_arrays(like: State, request: RowRequest = RowRequest()) -> Admission:
    """What `admit` takes, built on the host."""
    tokens: Any = np.zeros((1, like.tokens.shape[1]), np.int32)
    tokens[0, : len(request.prompt)] = request.prompt
    lengths, limits, drafts = np.array(
        [[len(request.prompt)], [request.limit], [request.draft_limit]], np.int32
    )
    return Admission(tokens, lengths, lengths, limits, drafts, request.sampling)


class Runner:
    """Compiles everything at construction. A compiled program refuses new shapes, so none compiles later."""

    def __init__(self, decoder: Decoder, params: Params, capacity: Capacity, chunk: int) -> None:
        self.decoder, self.params, self.capacity, self.chunk = decoder, params, capacity, chunk
        self._rows = [one_row(decoder.store, capacity)] * capacity.batch
        self.page_tables = PageTables.stacked(self._rows)
        start, self._learnt = time.perf_counter(), None
        self._empty_state = functools.partial(jax.jit(empty_state), decoder, params, capacity)
        # XLA compiles one program while Python traces the next.
        with ThreadPoolExecutor() as pool:
            compiling = [
                pool.submit(trace_program(name, decoder, params, self.state, chunk).lower().compile)
                for name in PROGRAMS
            ]
        programs = (each.result() for each in compiling)
        self.prefill_program, self.burst_program, self.admit_program, self.cached_program = programs
        self.compile_seconds = time.perf_counter() - start

    @functools.cached_property
    def state(self) -> State:
        state, learnt, self._learnt = self._empty_state(), self._learnt, None
        return state if learnt is None else replace(state, schedule=learnt)

    def wait_for_state(self) -> None:
        jax.block_until_ready(self.state)

    def set_aside(self) -> None:
        """Frees the KV of an idle engine, but keeps what its schedule has learnt."""
        if "state" in vars(self):
            self._learnt = self.state.schedule
        self.reset()

    def reset(self) -> None:
        """The next use makes a new state, so two pools never coexist and an interrupt here loses nothing."""
        vars(self).pop("state", None)

    def admit(self, row: int, request: RowRequest) -> None:
        self._rows[row] = request.page_tables or one_row(self.decoder.store, self.capacity)
        self.page_tables = PageTables.stacked(self._rows)
        arrays = request_arrays(self.state, request)
        self.state = self.admit_program(self.state, np.array([row], np.int32), arrays, self.page_tables)

    def cached(self, row: int) -> list[int]:
        return jax.device_get(self.cached_program(self.params, self.state))[row].tolist()

    def prefill(self, row: int) -> Info:
        self.state, info = self.prefill_program(
            self.params, self.state, np.array([row], np.int32), self.page_tables
        )
        return jax.device_get(info)

    def decode(self, rounds: int, plans: Sequence[Any]) -> list[Info]:
        most = np.int32(min(rounds, MAX_BURST))
        self.state, stacked = self.burst_program(self.params, self.state, most, self.page_tables, plans)
        return unstacked(stacked)
