"""One round of speculative decoding: draft, then verify."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.acceptance import accept, leading_run
from specjax.decoder import Decoder
from specjax.kv import paged
from specjax.models.transformer import Block, unembed
from specjax.sampling import Scores, penalize
from specjax.state import Info, Params, Proposal, Span, State, no_drafts, read_tokens, write_tokens


def step(decoder: Decoder, params: Params, state: State) -> tuple[State, Info]:
    """Adds at least one token to every active row. Donate `state` under `jit`, or its KV is copied."""
    return verify(decoder, params, *draft(decoder, params, state))


def draft(decoder: Decoder, params: Params, state: State) -> tuple[State, Proposal]:
    """Asks the drafter for as many tokens as the schedule wants and each row has room for."""
    if decoder.drafter is None or decoder.max_drafts == 0:
        return state, no_drafts(len(state.tokens))
    wanted = jnp.minimum(decoder.schedule.plan(state), room_for_drafts(state))
    wanted = jnp.minimum(wanted, state.allowance.drafts)
    return decoder.drafter.propose(params, state, wanted, decoder.max_drafts)


def verify(decoder: Decoder, params: Params, state: State, proposal: Proposal) -> tuple[State, Info]:
    """Runs the target once over the drafts, and commits those that it accepts and one token more."""
    target, active, starts = params.target, state.active, state.cached
    proposal = replace(proposal, counts=proposal.counts.clip(0, proposal.tokens.shape[1]))
    proposal = replace(proposal, counts=jnp.minimum(proposal.counts, room_for_drafts(state)))
    tokens = write_tokens(state.tokens, state.lengths, proposal.tokens, proposal.counts)
    block = read_tokens(tokens, starts, proposal.tokens.shape[1] + 1)
    counts = jnp.where(active, proposal.counts + 1, 0)

    store, placement = decoder.store, state.placement
    kv, hidden, from_host = store.extend(
        target, state.kv, placement, Block(block, starts, counts, state.horizons)
    )
    logits = unembed(target, hidden, jnp.arange(block.shape[1])[None] < counts[:, None])
    state, info = commit(params, replace(state, tokens=tokens), logits, proposal, active)
    state = replace(
        state, cached=starts + info.emitted, kv=store.keep(target, kv, placement, starts, info.emitted)
    )

    span = Span(jnp.arange(len(block)), block, starts, info.emitted, is_prompt=False)
    read = paged.bytes_read(target, jnp.where(active, starts + counts, 0)) + proposal.kv_bytes_read
    return observe(decoder, params, state, span), replace(info, kv_bytes_read=read, host_bytes_read=from_host)


def room_for_drafts(state: State) -> Int[Array, " batch"]:
    """A round also emits the target's own token, so drafts never pass a row's limit or its pages."""
    return jnp.where(state.active, state.limits - state.lengths - 1, 0)


def commit(
    params: Params, state: State, logits: Scores, proposal: Proposal, live: Bool[Array, " batch"]
) -> tuple[State, Info]:
    """The one place where tokens are chosen and rows end. `state.tokens` already holds the drafts."""
    offsets = jnp.arange(logits.shape[1])[None]
    logits = penalize(logits, state.sampling, state.tokens, state.lengths[:, None] + offsets)
    kept, following = accept(logits, proposal, state.sampling, state.lengths)
    new = jnp.where(offsets < kept[:, None], jnp.pad(proposal.tokens, ((0, 0), (0, 1))), following[:, None])

    is_eos = jnp.isin(new, jnp.array(params.target.config.eos_ids, jnp.int32))
    before_eos = leading_run(~is_eos | state.sampling.ignore_eos[:, None])
    emitted = jnp.where(live, jnp.minimum(kept, before_eos) + 1, 0)
    lengths = state.lengths + emitted
    state = replace(
        state,
        tokens=write_tokens(state.tokens, state.lengths, new, emitted),
        lengths=lengths,
        limits=jnp.where(before_eos < emitted, lengths, state.limits),
    )
    no_bytes = jnp.zeros(len(new), jnp.float32)
    return state, Info(new, emitted, proposal.counts, no_bytes, no_bytes)


def observe(decoder: Decoder, params: Params, state: State, span: Span) -> State:
    return state if decoder.drafter is None else decoder.drafter.observe(params, state, span)
