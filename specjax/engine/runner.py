"""The decoder's state on the device, and the programs that run on it."""

import functools
import hashlib
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from specjax.core.decoder import Decoder
from specjax.core.part_checks import checked_state
from specjax.core.prefill import Admission, admit, empty_state, prefill_chunk
from specjax.core.state import SCOPE_WORDS, Info, Params, State
from specjax.core.step import step
from specjax.engine.core_request import CoreRequest
from specjax.engine.tuners import Tuners
from specjax.kv.capacity import Capacity
from specjax.kv.tables import PageTables
from specjax.models.parallel import REPLICATED
from specjax.sampling.settings import Sampling, for_rows
from specjax.utils.errors import SpecjaxError

# Rounds go to the device in bursts of just over this long, so that calls are few and text still flows.
BURST_SECONDS = 0.1
MAX_BURST = 16  # rounds
LOCKSTEP_BURST = 8  # rounds, across several hosts, whose clocks would disagree
IDLE_SAMPLING = for_rows(Sampling(), 1, np)
PROGRAMS = ("burst", "prefill", "admit", "cached", "remember")  # The largest compiles while others are traced.


def burst(
    decoder: Decoder,
    params: Params,
    state: State,
    rounds: Int[Array, ""],
    page_tables: PageTables,
    plans: Sequence[Any],
) -> tuple[State, Info]:
    """Runs up to `rounds` steps, and stacks their infos. It stops once a row ends or runs out of pages."""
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


def burst_size(rounds: int, seconds: float) -> int:
    """Returns the rounds for the next burst, given those of the last one and their time."""
    return min(int(BURST_SECONDS * rounds / seconds) + 1, MAX_BURST)


def unstacked(stacked: Info) -> list[Info]:
    """Fetches a burst's infos to the host, and returns one for each round that ran."""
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
    """Returns how many committed tokens each row has in the target's pages, and in the drafter's."""
    drafters = state.cached if decoder.drafter is None else decoder.drafter.cached(params, state)
    return jnp.stack([state.cached, drafters], axis=1)


def remember(decoder: Decoder, state: State, row: Int[Array, ""]) -> State:
    assert decoder.drafter is not None
    return checked_state(decoder.drafter.remember, state, decoder.drafter.remember(state, row))


def trace_program(name: str, decoder: Decoder, params: Params, state: State, chunk: int) -> jax.stages.Traced:
    """Traces one of `PROGRAMS`. Those that change the state donate it. The arguments may be only shapes."""
    row, mesh = np.zeros(1, np.int32), params.target.parallel.mesh
    # The state must come back laid out as it went in, and every host must be able to read the infos.
    same, everywhere = None, None
    if mesh is not None:
        same, everywhere = jax.tree.map(lambda leaf: leaf.sharding, state), jax.NamedSharding(mesh, REPLICATED)
    tables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state.page_tables)
    if name == "admit":
        return jax.jit(admit, donate_argnums=0, out_shardings=same).trace(
            state, row, admission(state, None), tables
        )
    if name == "remember":
        program = jax.jit(functools.partial(remember, decoder), donate_argnums=0, out_shardings=same)
        return program.trace(state, row[0])
    if name == "cached":
        return jax.jit(functools.partial(cached, decoder), out_shardings=everywhere).trace(params, state)
    jit = functools.partial(jax.jit, donate_argnums=1, out_shardings=(same, everywhere))
    if name == "prefill":
        return jit(functools.partial(prefill_rows, decoder, width=chunk)).trace(params, state, row, tables)
    return jit(functools.partial(burst, decoder)).trace(
        params, state, np.int32(1), tables, Tuners(decoder, params).plan()
    )


def admission(like: State, request: CoreRequest | None) -> Admission:
    """Builds on the host the arrays that put a request into a row. None leaves the row idle."""
    tokens: Any = np.zeros((1, like.tokens.shape[1]), np.int32)
    counts, sampling = [0, 0, 0, 0], IDLE_SAMPLING
    if request is not None:
        tokens[0, : request.length] = request.tokens
        counts = [request.length, len(request.prompt), request.max_length, request.max_drafts]
        logprobs: Any = np.array([-1 if request.logprobs is None else request.logprobs], np.int32)
        sampling = replace(for_rows(request.sampling, 1, np), logprobs=logprobs)
    lengths, prompt_lengths, limits, draft_limits = np.array(counts, np.int32)[:, None]
    return Admission(tokens, lengths, prompt_lengths, limits, draft_limits, sampling, scope_digest(request))


def scope_digest(request: CoreRequest | None) -> Any:
    """Returns a request's row of `State.scopes`, which is the same on every host."""
    if request is None or not request.share_output:
        return np.zeros((1, SCOPE_WORDS), np.uint32)
    digest = hashlib.sha256(json.dumps(request.cache_scope).encode()).digest()
    return np.frombuffer(digest, np.uint32, SCOPE_WORDS)[None]


class Runner:
    """Holds the state, and compiles every program at construction. Those refuse any other shapes.

    It keeps no page tables: each call takes those of the whole batch.
    """

    def __init__(self, decoder: Decoder, params: Params, capacity: Capacity, chunk: int) -> None:
        self.decoder, self.params, self.capacity, self.chunk = decoder, params, capacity, chunk
        self._burst_rounds = 1
        self._schedule_state: Any = None  # what the schedule had learnt when the runner went to sleep
        keeps_outputs = decoder.needs.output_cache and capacity.output_cache_tokens > 0
        start = time.perf_counter()
        # XLA compiles one program while Python traces the next.
        with ThreadPoolExecutor() as pool:
            compiling = {
                name: pool.submit(trace_program(name, decoder, params, self.state, chunk).lower().compile)
                for name in PROGRAMS
                if name != "remember" or keeps_outputs
            }
        programs = {name: each.result() for name, each in compiling.items()}
        self.burst_program, self.prefill_program = programs["burst"], programs["prefill"]
        self.admit_program, self.cached_program = programs["admit"], programs["cached"]
        self.remember_program = programs.get("remember")
        self.compile_seconds = time.perf_counter() - start

    @functools.cached_property
    def state(self) -> State:
        """The decoder's state. It is made at first use, so old KV is freed before new KV is allocated."""
        state = jax.jit(empty_state)(self.decoder, self.params, self.capacity)
        learnt, self._schedule_state = self._schedule_state, None
        return state if learnt is None else replace(state, schedule=learnt)

    def sleep(self) -> None:
        """Frees the state, but keeps what the schedule has learnt."""
        if "state" in vars(self):
            self._schedule_state = self.state.schedule
        self.reset()

    def reset(self) -> None:
        """Frees the state. This takes one call, so an interrupt cannot leave it half done."""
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

    def prefill(self, row: int, page_tables: PageTables) -> Info:
        """Runs up to `chunk` more of a row's unread tokens."""
        self.state, info = self.prefill_program(self.params, self.state, np.array([row], np.int32), page_tables)
        return jax.device_get(info)

    def decode(self, page_tables: PageTables, plans: Sequence[Any]) -> tuple[list[Info], float]:
        """Runs a burst, and returns its rounds and the seconds that they took."""
        start, most = time.perf_counter(), np.int32(self._burst_rounds)
        self.state, stacked = self.burst_program(self.params, self.state, most, page_tables, plans)
        rounds = unstacked(stacked)
        seconds = time.perf_counter() - start
        self._burst_rounds = burst_size(len(rounds), seconds) if jax.process_count() == 1 else LOCKSTEP_BURST
        return rounds, seconds
