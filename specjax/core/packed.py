"""One pass for several prompts' next chunks and the decoding rows, under one budget of tokens."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt8

from specjax.core.commit import observe
from specjax.core.constrained import unpacked
from specjax.core.decoder import Decoder
from specjax.core.prefill import observe_prompt, run_inputs
from specjax.core.state import Info, Params, Span, State
from specjax.kv.paged import Outputs
from specjax.models.token_batch import TokenBatch


class Packing(NamedTuple):
    """What a pass runs: the next `counts` tokens of the prompts in `rows`, and a token of each decoding row."""

    rows: Int[Array, " prompts"]
    counts: Int[Array, " prompts"]  # 0 where there is no prompt
    decoding: Bool[Array, " batch"]
    bitmasks: UInt8[Array, "batch bytes"]  # the tokens that each row may gain


def can_decode_in_prefill(decoder: Decoder) -> bool:
    """Whether rows may take a token with no drafts and full attention, between any two rounds."""
    return decoder.lossless and not decoder.needs.mixed_passes


def packed_pass(
    decoder: Decoder, params: Params, state: State, packing: Packing, width: int
) -> tuple[State, Info, Float[Array, "width hidden"]]:
    """Runs at most `width` tokens. A row gains one if it decodes, or if it is new and its prompt ends.

    Also returns the last hidden states, which begin with the prompts', one after another.
    """
    (rows, counts, decoding, bitmasks), batch = packing, len(state.tokens)
    prompts, decodes = len(rows), batch > 1 and can_decode_in_prefill(decoder)
    if decodes:
        decoding &= state.active
        rows = jnp.append(rows, jnp.arange(batch, dtype=jnp.int32))
        counts = jnp.append(counts, decoding.astype(jnp.int32))
        if decoder.drafter is not None:  # It may still hold drafts that the last round rejected.
            state = decoder.drafter.forget(state, jnp.where(decoding, state.cached, state.tokens.shape[1]))
    inputs = state.inputs(state.cached[rows], counts, width, rows, max_tokens=width)
    inputs = replace(inputs, decoding=len(rows) - prompts)
    taps = decoder.taps(params, with_scores=False)._replace(packed=True)
    state, info, outputs, logits = run_inputs(
        params, state, rows, inputs, taps, unpacked(bitmasks, params)[:, None]
    )

    # Parts take a row at a time, in chunks so narrow that a short prompt costs a drafter little padding.
    chunk = min(width, params.target.backend.prefill_chunk)

    def next_chunk(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, seen = carry
        at = (seen < counts[:prompts]).argmax()[None]
        span = span_of(rows, inputs, outputs, at, seen[at], chunk, is_prompt=True)
        state = replace(state, cached=state.cached.at[span.rows].set(span.starts + span.counts))
        return observe_prompt(decoder, params, state, span), seen.at[at].add(span.counts)

    start = state, jnp.zeros(prompts, jnp.int32)
    state, _ = lax.while_loop(lambda carry: (carry[1] < counts[:prompts]).any(), next_chunk, start)
    if decodes:
        at = prompts + jnp.arange(batch)
        read, from_host = outputs.bytes_read[at], outputs.host_bytes_read[at]
        span = span_of(rows, inputs, outputs, at, jnp.zeros(batch, jnp.int32), 1, is_prompt=False)
        # A start of 0 would tell the parts that a row whose prompt they have just seen is new.
        starts, kept = jnp.where(decoding, span.starts, state.cached), span.counts * info.emitted
        span = replace(span, starts=starts, counts=kept, logits=logits, kv_bytes_read=read)
        state = observe(decoder, params, state, span)
        info = replace(info, kv_bytes_read=read, host_bytes_read=from_host)
    return state, replace(info, schedule=decoder.schedule_in_use.report(state)), outputs.hidden


def span_of(
    rows: Int[Array, " rows"],
    inputs: TokenBatch,
    outputs: Outputs,
    at: Int[Array, " some"],
    skipped: Int[Array, " some"],
    width: int,
    is_prompt: bool,
) -> Span:
    """Cuts up to `width` tokens from each of the pass's rows `at`, after their first `skipped`."""
    places = (inputs.firsts[at] + skipped)[:, None] + jnp.arange(width)[None]

    def cut(run: Float[Array, "1 tokens *rest"]) -> Float[Array, "some width *rest"]:
        return jnp.take(run[0], places, axis=0, mode="clip")

    tokens, states, queries = jax.tree.map(cut, (inputs.tokens[None], outputs.hidden_states, outputs.queries))
    starts, counts = inputs.starts[at] + skipped, (inputs.counts[at] - skipped).clip(max=width)
    return Span(rows[at], tokens, starts, counts, is_prompt, states, queries)
