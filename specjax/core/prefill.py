"""Puts requests into rows of the state, and runs their prompts in chunks."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.core.commit import Allowed, commit, observe
from specjax.core.decoder import Decoder
from specjax.core.part_checks import checked_observe, checked_state
from specjax.core.state import SCOPE_WORDS, Info, Params, Proposal, Span, State
from specjax.kv.allocator import one_row
from specjax.kv.capacity import Capacity
from specjax.kv.paged import Outputs, Taps
from specjax.kv.tables import PageTables
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Model, unembed
from specjax.sampling.settings import RowSampling, Sampling, for_rows


class Admission(NamedTuple):
    """The requests that `admit` puts into some rows. A request of length 0 leaves its row idle.

    A request whose length exceeds its prompt's is resumed: prefill also runs its earlier output, and emits
    nothing.
    """

    tokens: Int[Array, "rows context"]
    lengths: Int[Array, " rows"]
    prompt_lengths: Int[Array, " rows"]
    limits: Int[Array, " rows"]
    draft_limits: Int[Array, " rows"]
    sampling: RowSampling
    scopes: UInt32[Array, "rows words"] | int = 0


def empty_state(decoder: Decoder, params: Params, capacity: Capacity) -> State:
    zeros = jnp.zeros(capacity.batch, jnp.int32)
    no_pages = one_row(decoder.store, capacity)
    return State(
        tokens=jnp.zeros((capacity.batch, capacity.context), jnp.int32),
        lengths=zeros,
        prompt_lengths=zeros,
        limits=zeros,
        cached=zeros,
        failed=zeros > 0,
        sampling=for_rows(Sampling(), capacity.batch),
        draft_limits=zeros,
        entropy_limits=jnp.full(capacity.batch, jnp.inf, jnp.float32),
        scopes=jnp.zeros((capacity.batch, SCOPE_WORDS), jnp.uint32),
        page_tables=jax.tree.map(lambda row: jnp.repeat(row, capacity.batch, axis=0), no_pages),
        kv=decoder.store.allocate(params.target, capacity),
        drafter=None if decoder.drafter is None else decoder.drafter.init(params, capacity),
        schedule=decoder.schedule_in_use.init(decoder, params, capacity),
        verifier=decoder.verifier.init(params, capacity),
    )


def admit(state: State, rows: Int[Array, " rows"], requests: Admission, page_tables: PageTables) -> State:
    """Replaces the requests of some rows. The page tables are those of the whole batch."""
    page_tables = jax.tree.map(jnp.asarray, page_tables)
    new = requests._asdict() | {
        "limits": requests.limits.clip(max=state.tokens.shape[1]),
        "cached": page_tables.target.reused[rows],
        "failed": False,
    }
    fields = jax.tree.map(
        lambda old, given: old.at[rows].set(given), {name: getattr(state, name) for name in new}, new
    )
    return replace(state, page_tables=page_tables, **fields)


def prefill_chunk(
    decoder: Decoder,
    params: Params,
    state: State,
    rows: Int[Array, " rows"],
    width: int,
    allowed: Allowed = None,
) -> tuple[State, Info]:
    """Runs up to `width` more of some rows' unread tokens. A new row whose prompt ends gets its first token."""
    starts = state.cached[rows]
    counts = jnp.minimum(state.unread[rows], state.page_tables.room[rows] - starts).clip(0, width)
    inputs, taps = state.inputs(starts, counts, width, rows), decoder.taps(params, with_scores=False)
    state, info, outputs, _ = run_inputs(params, state, rows, inputs, taps, allowed)
    span = Span(
        rows, inputs.unpack(inputs.tokens), starts, counts, True, outputs.hidden_states, outputs.queries
    )
    return observe_prompt(decoder, params, state, span), info


def run_inputs(
    params: Params,
    state: State,
    rows: Int[Array, " rows"],
    inputs: TokenBatch,
    taps: Taps,
    allowed: Allowed = None,
) -> tuple[State, Info, Outputs, Float[Array, "batch 1 vocabulary"]]:
    """Runs and keeps committed tokens. A row gains one more if they include its newest.

    A row may be listed twice, if it has tokens only once. Also returns the logits that gave the new tokens.
    """
    target, table, batch = params.target, state.page_tables.target.at(rows), len(state.tokens)
    kv, outputs = state.kv.extend(target, table, inputs, taps=taps)
    state = replace(state, cached=state.cached.at[rows].add(inputs.counts))

    lengths = state.lengths[rows]
    ends = (inputs.counts > 0) & (inputs.starts + inputs.counts == lengths) & (lengths < state.limits[rows])
    places = jnp.where(ends, rows, batch)
    live = jnp.zeros(batch, jnp.bool_).at[places].set(True, mode="drop")
    last = jnp.zeros((batch, outputs.hidden.shape[-1]), outputs.hidden.dtype)
    logits = logits_if_any(target, last.at[places].set(inputs.last(outputs.hidden), mode="drop"), live)[:, None]
    state, info = commit(params, state, logits, Proposal.empty(batch), live, allowed)
    # The same counts, but known only after the pass: XLA would copy a store that it may write while reading.
    kept = jnp.minimum(inputs.counts, state.lengths[rows] - inputs.starts)
    return replace(state, kv=kv.commit(target, table, inputs.starts, kept)), info, outputs, logits


def logits_if_any(
    model: Model, x: Float[Array, "batch hidden"], live: Bool[Array, " batch"]
) -> Float[Array, "batch vocabulary"]:
    """Leaves the output head unread in a pass that has only the inner chunks of prompts."""
    if model.backend.skips_dead_rows:
        return unembed(model, x, live)
    nothing = jnp.zeros_like(x, shape=(len(x), model.config.vocab_size))
    return lax.cond(live.any(), lambda: unembed(model, x, live), lambda: nothing)


def observe_prompt(decoder: Decoder, params: Params, state: State, span: Span) -> State:
    restart = decoder.schedule_in_use.restart
    state = checked_state(restart, state, restart(decoder, params, state, span.rows))
    return observe(decoder, params, state, span)


def catch_up(
    decoder: Decoder,
    params: Params,
    state: State,
    rows: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    width: int,
) -> State:
    """Takes the place of `prefill_chunk` for tokens whose KV the target already has. Only the drafter runs."""
    assert decoder.drafter is not None
    starts = state.cached[rows]
    inputs = state.inputs(starts, counts, width, rows)
    state = replace(state, cached=state.cached.at[rows].add(counts))
    span = Span(rows, inputs.unpack(inputs.tokens), starts, counts, True)
    return checked_observe(decoder.drafter, params, state, span)
