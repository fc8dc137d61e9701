"""One round of speculative decoding: draft, then verify."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.attention.packing import Packing
from specjax.core.arguments import check_round
from specjax.core.decoder import Decoder
from specjax.core.drafter_checks import checked_observe, checked_proposal, checked_propose
from specjax.core.state import Info, Params, Proposal, Span, State, no_drafts, read_tokens, write_tokens
from specjax.models.transformer import TokenBatch, unembed
from specjax.sampling.acceptance import accept, leading_run
from specjax.sampling.logprobs import score
from specjax.sampling.penalties import penalize
from specjax.sampling.settings import Scores


def step(decoder: Decoder, params: Params, state: State) -> tuple[State, Info]:
    """Adds tokens to every active row, or in a mix to some. Donate `state` under `jit`, or its KV is copied."""
    check_round(decoder, params, state)
    state, wanted = plan(decoder, params, state)

    def one_round(width: int, state: State) -> tuple[State, Info]:
        return verify(decoder, params, *propose(decoder, params, state, wanted, width))

    *narrower, widest = decoder.compiled_widths(len(wanted), decoder.max_drafts)
    state, info = at_least(wanted.max(), (0, widest) if 0 in narrower else (widest,), one_round, state)
    return state, replace(info, decision=decoder.controller.decision(state) if decoder.controller else None)


def draft(decoder: Decoder, params: Params, state: State) -> tuple[State, Proposal]:
    """Asks the drafter for as many tokens as the schedule wants and each row has room for."""
    check_round(decoder, params, state)
    return propose(decoder, params, *plan(decoder, params, state), decoder.max_drafts)


def plan(decoder: Decoder, params: Params, state: State) -> tuple[State, Int[Array, " batch"]]:
    if decoder.max_drafts == 0:
        return state, jnp.zeros_like(state.lengths)
    if decoder.controller:
        state = decoder.controller.prepare(decoder, params, state)
    return state, jnp.minimum(decoder.schedule.plan(state), state.room_for_drafts).clip(
        max=state.draft_limits.drafts
    )


def propose(
    decoder: Decoder, params: Params, state: State, wanted: Int[Array, " batch"], width: int
) -> tuple[State, Proposal]:
    if decoder.drafter is None or width == 0:
        return state, no_drafts(len(wanted))
    return checked_propose(decoder.drafter, params, state, wanted, width)


def verify(decoder: Decoder, params: Params, state: State, proposal: Proposal) -> tuple[State, Info]:
    """Runs the target once over the drafts, and commits those that it accepts and one token more."""
    check_round(decoder, params, state)
    proposal = checked_proposal("proposal", proposal, params, len(state.tokens))
    (batch, drafts), mix = proposal.tokens.shape, proposal.mix
    due = state.active if mix is None else mix.verifying
    proposal = replace(proposal, counts=jnp.minimum(proposal.counts.clip(0, drafts), state.room_for_drafts))
    state = replace(state, tokens=write_tokens(state.tokens, state.lengths, proposal.tokens, proposal.counts))

    def within(width: int, state: State) -> tuple[State, Info]:
        return run_target(decoder, params, state, proposal.first(width), due)

    widths = [width for width in decoder.compiled_widths(batch, drafts) if width or not drafts]
    state, info = at_least(jnp.where(due, proposal.counts, 0).max(), widths, within, state)
    if decoder.controller:
        state = decoder.controller.observe(decoder, params, state, proposal, info)
    return state, info


def at_least(
    needed: Int[Array, ""], widths: Sequence[int], run: Callable[[int, State], tuple[State, Info]], state: State
) -> tuple[State, Info]:
    """Runs at the first width that is enough. Loops of one turn or none, unlike branches, never copy the KV."""
    if len(widths) == 1:
        return run(widths[0], state)
    idle = Info.idle(len(state.tokens), widths[-1] + 1)

    def padded(width: int, state: State) -> tuple[State, Info]:
        state, info = run(width, state)
        return state, jax.tree.map(lambda own, wide: wide.at[tuple(map(slice, own.shape))].set(own), info, idle)

    result = state, idle
    for too_few, width in itertools.pairwise([-1, *widths]):
        turns = ((needed > too_few) & (needed <= width)).astype(jnp.int32)
        result = lax.fori_loop(0, turns, lambda _, carry, width=width: padded(width, carry[0]), result)
    return result


def run_target(
    decoder: Decoder, params: Params, state: State, proposal: Proposal, due: Bool[Array, " batch"]
) -> tuple[State, Info]:
    """One pass, which verifies the rows that are `due`. In a mix, others run their newest draft."""
    target, store, page_tables, mix = params.target, decoder.store, state.page_tables, proposal.mix
    drafting = jnp.zeros_like(due) if mix is None else mix.drafting
    starts = state.cached + jnp.where(drafting, proposal.counts, 0)
    tokens = read_tokens(state.tokens, starts, proposal.tokens.shape[1] + 1)
    block = TokenBatch(
        tokens, starts, jnp.where(due, proposal.counts + 1, drafting.astype(jnp.int32)), state.prompt_lengths
    )
    view, scoring = decoder.verifier.view(params, state, proposal)
    reading = decoder.reading(params)._replace(view=view)
    if mix is not None:
        reading = reading._replace(view=mix.view, room=mix.room)

    (kv, hidden, queries, features), from_host = store.extend(target, state.kv, page_tables, block, reading)
    packing, read = Packing(block, reading.room), reading.bytes(target, block)
    logits = packing.unpack(unembed(target, packing.pack(hidden), packing.block.live))
    state, info = commit(
        params, state, logits, replace(proposal, counts=jnp.where(due, proposal.counts, 0)), due
    )
    state = replace(
        state, cached=state.cached + info.emitted, kv=store.keep(target, kv, page_tables, starts, info.emitted)
    )

    span = Span(
        jnp.arange(len(tokens)),
        tokens,
        starts,
        info.emitted,
        is_prompt=False,
        queries=queries,
        features=features,
    )
    state = observe(decoder, params, state, span)
    if mix is not None and decoder.drafter is not None:
        state = decoder.drafter.resume_drafting(state, drafting, logits[:, :1], queries, read)
    read = jnp.where(due, read + scoring + proposal.kv_bytes_read, 0.0)
    return state, replace(info, kv_bytes_read=read, host_bytes_read=from_host, drafting=drafting)


def commit(
    params: Params, state: State, logits: Scores, proposal: Proposal, live: Bool[Array, " batch"]
) -> tuple[State, Info]:
    """The one place where tokens are chosen and rows end. `state.tokens` already holds the drafts."""
    offsets = jnp.arange(logits.shape[1])[None]
    penalized = functools.partial(penalize, state=state, starts=state.lengths)
    kept, following, failed = accept(logits, proposal, state.sampling, state.lengths, penalized)
    new = jnp.where(offsets < kept[:, None], jnp.pad(proposal.tokens, ((0, 0), (0, 1))), following[:, None])

    is_eos = jnp.isin(new, jnp.array(params.target.config.eos_ids, jnp.int32))
    before_eos = leading_run(~is_eos | state.sampling.ignore_eos[:, None])
    failed &= live & (before_eos >= kept)
    emitted = jnp.where(live, jnp.minimum(kept, before_eos) + (~failed).astype(jnp.int32), 0)
    lengths = state.lengths + emitted
    state = replace(
        state,
        tokens=write_tokens(state.tokens, state.lengths, new, emitted),
        lengths=lengths,
        limits=jnp.where(failed | (before_eos < emitted), lengths, state.limits),
        failed=state.failed | failed,
    )
    logprobs = score(logits, new, jnp.where(live, state.sampling.logprobs, -1).max())
    info = replace(Info.idle(*new.shape), tokens=new, emitted=emitted, drafted=proposal.counts)
    return state, replace(info, logprobs=logprobs, failed=failed)


def observe(decoder: Decoder, params: Params, state: State, span: Span) -> State:
    for observer in decoder.observers:
        state = checked_observe(observer, params, state, span)
    return state
