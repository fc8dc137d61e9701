"""Puts requests into rows of the state, and runs their prompts in chunks."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.auto.roofline import CORRECTIONS
from specjax.core.decoder import Decoder
from specjax.core.schedule import MAX_DRAFTS
from specjax.core.state import DraftLimits, Info, Params, Span, State, no_drafts, read_tokens
from specjax.core.step import commit, observe
from specjax.kv.allocator import one_row
from specjax.kv.tables import Capacity, PageTables
from specjax.models.transformer import TokenBatch, unembed
from specjax.sampling.settings import RowSampling, Sampling, for_rows


def empty_state(decoder: Decoder, params: Params, capacity: Capacity) -> State:
    zeros = jnp.zeros(capacity.batch, jnp.int32)
    nowhere = one_row(decoder.store, capacity)
    schedule = decoder.controller and decoder.controller.init(decoder, capacity.batch)
    return State(
        tokens=jnp.zeros((capacity.batch, capacity.context), jnp.int32),
        lengths=zeros,
        prompt_lengths=zeros,
        limits=zeros,
        cached=zeros,
        failed=zeros > 0,
        sampling=for_rows(Sampling(), capacity.batch),
        draft_limits=DraftLimits(zeros + MAX_DRAFTS, zeros + MAX_DRAFTS, jnp.zeros(CORRECTIONS, jnp.float32)),
        page_tables=jax.tree.map(lambda row: jnp.zeros((capacity.batch, *row.shape[1:]), row.dtype), nowhere),
        kv=decoder.store.allocate(params.target, capacity),
        drafter=None if decoder.drafter is None else decoder.drafter.init(params, capacity),
        schedule=schedule,
        verifier=decoder.verifier.init(params, capacity),
    )


def admit(
    state: State,
    rows: Int[Array, " rows"],
    tokens: Int[Array, "rows context"],
    lengths: Int[Array, " rows"],
    limits: Int[Array, " rows"],
    sampling: RowSampling,
    page_tables: PageTables,
) -> State:
    """Replaces some rows' requests. An empty prompt idles a row."""
    return replace(
        state,
        tokens=state.tokens.at[rows].set(tokens),
        lengths=state.lengths.at[rows].set(lengths),
        prompt_lengths=state.prompt_lengths.at[rows].set(lengths),
        limits=state.limits.at[rows].set(limits.clip(max=tokens.shape[1])),
        cached=state.cached.at[rows].set(page_tables.reused),
        failed=state.failed.at[rows].set(False),
        sampling=jax.tree.map(lambda old, new: old.at[rows].set(new), state.sampling, sampling),
        page_tables=jax.tree.map(lambda old, new: old.at[rows].set(new), state.page_tables, page_tables),
    )


def prefill_chunk(
    decoder: Decoder, params: Params, state: State, rows: Int[Array, " rows"], width: int
) -> tuple[State, Info]:
    """Runs up to `width` more prompt tokens of some rows. A row whose prompt ends gets its first token."""
    starts = state.cached[rows]
    remaining = state.prompt_lengths[rows] - starts
    counts = remaining.clip(0, width)
    block = TokenBatch(
        read_tokens(state.tokens[rows], starts, width), starts, counts, state.prompt_lengths[rows]
    )
    page_tables = jax.tree.map(lambda whole: whole[rows], state.page_tables)
    extended, _ = decoder.store.extend(params.target, state.kv, page_tables, block, decoder.reading(params))
    kv, hidden, queries, features = extended
    state = replace(state, cached=state.cached.at[rows].add(counts))

    batch = len(state.tokens)
    ended = jnp.zeros(batch, jnp.bool_).at[rows].set((counts > 0) & (counts == remaining))
    ended &= state.lengths < state.limits
    last = hidden[jnp.arange(len(rows)), (counts - 1).clip(0)]
    last = jnp.zeros((batch, 1, hidden.shape[-1]), hidden.dtype).at[rows, 0].set(last)
    state, info = commit(params, state, unembed(params.target, last, ended[:, None]), no_drafts(batch), ended)
    # Equal to `counts`, but known only after the pass: XLA would copy a store that it may write while reading.
    kept = jnp.minimum(counts, state.lengths[rows] - starts)
    state = replace(state, kv=decoder.store.keep(params.target, kv, page_tables, starts, kept))
    if decoder.controller:
        state = decoder.controller.restart(decoder, params, state, rows)
    span = Span(rows, block.tokens, starts, counts, is_prompt=True, queries=queries, features=features)
    return observe(decoder, params, state, span), info
