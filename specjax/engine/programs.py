"""The programs that an engine compiles, and the arguments that the host makes for them."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.core.constrained import verify_constrained
from specjax.core.decoder import Decoder
from specjax.core.packed import Packing, packed_pass
from specjax.core.part_checks import checked_state
from specjax.core.prefill import Admission, admit, catch_up
from specjax.core.scoring import score_prompt
from specjax.core.state import SCOPE_WORDS, Info, Params, Proposal, State
from specjax.core.step import draft, step
from specjax.engine.constraints import all_allowed, unconstrained
from specjax.engine.core_request import CoreRequest
from specjax.engine.token_budget import TokenBudget
from specjax.engine.tuners import Tuners
from specjax.kv.capacity import Capacity
from specjax.kv.paged import PagedKV
from specjax.kv.tables import PageTables
from specjax.models.parallel import REPLICATED
from specjax.sampling.settings import Sampling, for_rows

MAX_BURST = 16  # rounds
IDLE_SAMPLING = for_rows(Sampling(), 1, np)
PROGRAMS = ("burst", "prefill", "admit", "cached", "remember")  # The largest compiles while others are traced.
# Most engines never need these, so each is compiled for the first request that does.
FOR_GRAMMARS, FOR_PROMPT_LOGPROBS = ("draft", "verify"), ("score",)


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


def draft_round(
    decoder: Decoder, params: Params, state: State, page_tables: PageTables, plans: Sequence[Any]
) -> tuple[State, Proposal]:
    return draft(decoder, params, decoder.tune(replace(state, page_tables=page_tables), plans))


def prefill(
    decoder: Decoder, params: Params, state: State, packing: Packing, page_tables: PageTables, width: int
) -> tuple[State, tuple[Info, Float[Array, "width hidden"]]]:
    state, info, hidden = packed_pass(decoder, params, replace(state, page_tables=page_tables), packing, width)
    return state, (info, hidden)


def admit_rows(
    decoder: Decoder, state: State, rows: Int[Array, " rows"], requests: Admission, page_tables: PageTables
) -> State:
    """The drafter forgets the rows' earlier requests at once, since pages may be shared before any pass."""
    state = admit(state, rows, requests, page_tables)
    kept = jnp.full_like(state.cached, state.tokens.shape[1]).at[rows].set(page_tables.drafter.reused[rows])
    return state if decoder.drafter is None else decoder.drafter.forget(state, kept)


def cached(decoder: Decoder, params: Params, state: State) -> Int[Array, "batch 2"]:
    """Returns how many committed tokens each row has in the target's pages, and in the drafter's."""
    drafters = state.cached if decoder.drafter is None else decoder.drafter.cached(params, state)
    return jnp.stack([state.cached, drafters], axis=1)


def remember(decoder: Decoder, state: State, row: Int[Array, ""]) -> State:
    assert decoder.drafter is not None
    return checked_state(decoder.drafter.remember, state, decoder.drafter.remember(state, row))


def allocate(decoder: Decoder, capacity: Capacity, params: Params) -> PagedKV:
    return decoder.store.allocate(params.target, capacity)


def state_layout(params: Params, state: State) -> State | None:
    """Returns the state's shardings, or None if it lies on one device."""
    return None if params.target.parallel.mesh is None else jax.tree.map(lambda leaf: leaf.sharding, state)


def trace_program(name: str, decoder: Decoder, params: Params, state: State, chunk: int) -> jax.stages.Traced:
    """Traces a program by its name. Those that change the state donate it. The arguments may be only shapes."""
    row, mesh = np.zeros(1, np.int32), params.target.parallel.mesh
    # The state must come back laid out as it went in, and every host must be able to read the infos.
    same, everywhere = (
        state_layout(params, state),
        None if mesh is None else jax.NamedSharding(mesh, REPLICATED),
    )
    tables = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state.page_tables)
    if name == "admit":
        return jax.jit(functools.partial(admit_rows, decoder), donate_argnums=0, out_shardings=same).trace(
            state, row, admission(state, None), tables
        )
    if name == "remember":
        program = jax.jit(functools.partial(remember, decoder), donate_argnums=0, out_shardings=same)
        return program.trace(state, row[0])
    if name == "catch_up":
        program = jax.jit(
            functools.partial(catch_up, decoder, width=chunk), donate_argnums=1, out_shardings=same
        )
        return program.trace(params, state, row, row)
    if name == "cached":
        return jax.jit(functools.partial(cached, decoder), out_shardings=everywhere).trace(params, state)
    if name == "score":
        hidden = jax.ShapeDtypeStruct(
            (chunk, params.target.config.hidden_size), np.float32, sharding=everywhere
        )
        labels = np.zeros(chunk, np.int32)
        return jax.jit(score_prompt, out_shardings=everywhere).trace(params.target, hidden, labels, row[0])
    jit = functools.partial(jax.jit, donate_argnums=1, out_shardings=(same, everywhere))
    batch, vocabulary = len(state.tokens), params.target.config.vocab_size
    if name == "prefill":
        prompts = TokenBudget.of(params.target.backend, batch, chunk).prompts
        nothing = packing(prompts, {}, [], all_allowed(vocabulary, batch))
        return jit(functools.partial(prefill, decoder, width=chunk)).trace(params, state, nothing, tables)
    plans = Tuners(decoder, params).plan()
    if name == "burst":
        return jit(functools.partial(burst, decoder)).trace(params, state, np.int32(1), tables, plans)
    drafting = jit(functools.partial(draft_round, decoder)).trace(params, state, tables, plans)
    if name == "draft":
        return drafting
    proposal = drafting.out_info[1]
    constraints = unconstrained(
        np.zeros(proposal.tokens.shape, np.int32), np.zeros(batch, np.int32), vocabulary
    )
    return jit(functools.partial(verify_constrained, decoder)).trace(params, state, proposal, constraints)


def packing(prompts: int, counts: Mapping[int, int], decoding: Sequence[int], bitmasks: Any) -> Packing:
    """Builds on the host the arrays that say how many of which rows' tokens a pass runs."""
    pairs: Any = np.zeros((2, prompts), np.int32)
    pairs[:, : len(counts)] = list(counts), list(counts.values())
    decodes: Any = np.isin(np.arange(len(bitmasks)), decoding)
    return Packing(pairs[0], pairs[1], decodes, bitmasks)


def admission(like: State, request: CoreRequest | None) -> Admission:
    """Builds on the host the arrays that put a request into a row. None leaves the row idle."""
    tokens: Any = np.zeros((1, like.tokens.shape[1]), np.int32)
    counts, sampling = [0, 0, 0, 0], IDLE_SAMPLING
    if request is not None:
        tokens[0, : request.length] = request.tokens
        counts = [request.length, len(request.prompt), request.limit, request.max_drafts]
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
