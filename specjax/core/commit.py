"""Chooses and stores tokens after a forward pass of the target, both in prefill and in a round."""

from dataclasses import replace
from typing import TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.core.decoder import Decoder
from specjax.core.part_checks import checked_observe
from specjax.core.state import Info, Params, Proposal, Span, State
from specjax.sampling.acceptance import accept, leading_run
from specjax.sampling.filters import Scores
from specjax.sampling.logprobs import score
from specjax.sampling.penalties import without_early_stops
from specjax.utils.tokens import write_tokens

Allowed: TypeAlias = Bool[Array, "batch width vocabulary"] | None  # None allows every token.


def commit(
    params: Params,
    state: State,
    logits: Scores,
    proposal: Proposal,
    live: Bool[Array, " batch"],
    allowed: Allowed = None,
) -> tuple[State, Info]:
    """Appends the accepted drafts and the target's next token to each live row, and ends finished rows.

    No other function chooses output tokens or ends rows. `state.tokens` already holds the drafts.
    """
    offsets, eos_ids = jnp.arange(logits.shape[1])[None], params.target.config.eos_ids

    def penalized(logits: Scores) -> Scores:
        written = state.lengths - state.prompt_lengths
        return without_early_stops(state.penalized(logits, state.lengths), state.sampling, eos_ids, written)

    masked = logits if allowed is None else jnp.where(allowed, logits, -jnp.inf)
    kept, following, failed = accept(masked, proposal, state.sampling, state.lengths, penalized)
    new = jnp.where(offsets < kept[:, None], jnp.pad(proposal.tokens, ((0, 0), (0, 1))), following[:, None])

    before_stop = leading_run(~stops(params, state, new))
    failed &= live & (before_stop >= kept)
    emitted = jnp.where(live, jnp.minimum(kept, before_stop) + (~failed).astype(jnp.int32), 0)
    lengths = state.lengths + emitted
    state = replace(
        state,
        tokens=write_tokens(state.tokens, state.lengths, new, emitted),
        lengths=lengths,
        limits=jnp.where(failed | (before_stop < emitted), lengths, state.limits),
        failed=state.failed | failed,
    )
    logprobs = score(logits, new, jnp.where(live, state.sampling.logprobs, -1).max())
    info = replace(Info.idle(*new.shape), tokens=new, emitted=emitted, drafted=proposal.counts)
    return state, replace(info, logprobs=logprobs, failed=failed)


def stops(params: Params, state: State, tokens: Int[Array, "batch width"]) -> Bool[Array, "batch width"]:
    """Returns which of these tokens would end their row."""
    is_eos = jnp.isin(tokens, jnp.array(params.target.config.eos_ids, jnp.int32))
    is_stop = (tokens[..., None] == state.sampling.stop_token_ids[:, None]).any(-1)
    return is_stop | (is_eos & ~state.sampling.ignore_eos[:, None])


def observe(decoder: Decoder, params: Params, state: State, span: Span) -> State:
    for observer in decoder.observers:
        state = checked_observe(observer, params, state, span)
    return state
