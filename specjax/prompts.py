"""Puts requests into rows of the state, and runs their prompts in chunks."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.decoder import Decoder
from specjax.kv import paged
from specjax.models.transformer import unembed
from specjax.rounds import commit, observe
from specjax.sampling import RowSampling, Sampling, for_rows
from specjax.state import Info, Params, Span, State, no_drafts, read_tokens


def empty_state(decoder: Decoder, params: Params, capacity: paged.Capacity) -> State:
    zeros = jnp.zeros(capacity.batch, jnp.int32)
    return State(
        tokens=jnp.zeros((capacity.batch, capacity.context), jnp.int32),
        lengths=zeros,
        prompt_lengths=zeros,
        limits=zeros,
        cached=zeros,
        sampling=for_rows(Sampling(), capacity.batch),
        table=jnp.zeros((capacity.batch, capacity.table_width), jnp.int32),
        kv=paged.allocate(params.target, capacity),
        drafter=None if decoder.drafter is None else decoder.drafter.init(params, capacity),
    )


def admit(
    state: State,
    rows: Int[Array, " rows"],
    tokens: Int[Array, "rows context"],
    lengths: Int[Array, " rows"],
    limits: Int[Array, " rows"],
    sampling: RowSampling,
    table: Int[Array, "rows table_width"],
) -> State:
    """Replaces some rows' requests. `table` must cover `limits` tokens. An empty prompt idles a row."""
    return replace(
        state,
        tokens=state.tokens.at[rows].set(tokens),
        lengths=state.lengths.at[rows].set(lengths),
        prompt_lengths=state.prompt_lengths.at[rows].set(lengths),
        limits=state.limits.at[rows].set(limits),
        cached=state.cached.at[rows].set(0),
        sampling=jax.tree.map(lambda old, new: old.at[rows].set(new), state.sampling, sampling),
        table=state.table.at[rows].set(table),
    )


def prefill_chunk(
    decoder: Decoder, params: Params, state: State, rows: Int[Array, " rows"], width: int
) -> tuple[State, Info]:
    """Runs up to `width` more prompt tokens of some rows. A row whose prompt ends gets its first token."""
    starts = state.cached[rows]
    remaining = state.prompt_lengths[rows] - starts
    counts = remaining.clip(0, width)
    span = Span(rows, read_tokens(state.tokens[rows], starts, width), starts, counts, is_prompt=True)
    kv, hidden = paged.extend(params.target, state.kv, state.table[rows], span.tokens, starts, counts)
    state = replace(state, kv=kv, cached=state.cached.at[rows].add(counts))

    batch = len(state.tokens)
    ended = jnp.zeros(batch, jnp.bool_).at[rows].set((counts > 0) & (counts == remaining))
    ended &= state.lengths < state.limits
    last = hidden[jnp.arange(len(rows)), (counts - 1).clip(0)]
    last = jnp.zeros((batch, 1, hidden.shape[-1]), hidden.dtype).at[rows, 0].set(last)
    state, info = commit(params, state, unembed(params.target, last, ended[:, None]), no_drafts(batch), ended)
    return observe(decoder, params, state, span), info
