"""One round of speculative decoding: plan, draft, then verify."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.core.arguments import check_round, checked_mask
from specjax.core.commit import Allowed, commit, observe
from specjax.core.decoder import Decoder
from specjax.core.part_checks import checked_plan, checked_proposal, checked_propose, checked_state
from specjax.core.state import Info, Params, PassPlan, Proposal, Span, State
from specjax.models.transformer import unembed
from specjax.sampling.acceptance import leading_run
from specjax.utils.tokens import read_tokens, write_tokens


def step(decoder: Decoder, params: Params, state: State) -> tuple[State, Info]:
    """Adds a round's tokens to the active rows. Under `jit`, donate `state`, or its KV is copied."""
    check_round(decoder, params, state)
    state, wanted = plan(decoder, params, state)

    def one_round(width: int, state: State) -> tuple[State, Info]:
        return judge(decoder, params, *propose(decoder, params, state, wanted, width))

    *narrower, widest = decoder.compiled_widths(len(wanted), decoder.max_drafts)
    state, info = at_least(wanted.max(), (0, widest) if 0 in narrower else (widest,), one_round, state)
    return state, replace(info, schedule=decoder.schedule_in_use.report(state))


def draft(decoder: Decoder, params: Params, state: State) -> tuple[State, Proposal]:
    """Asks the drafter for as many tokens as the schedule wants and each row has room for."""
    check_round(decoder, params, state)
    state, proposal = propose(decoder, params, *plan(decoder, params, state), decoder.max_drafts)
    if proposal.probs is None:
        return state, proposal
    # A row without drafts may have any probabilities, which must not count for tokens that the caller adds.
    return state, replace(proposal, probs=jnp.where(proposal.counts[:, None, None] > 0, proposal.probs, 0.0))


def verify(
    decoder: Decoder,
    params: Params,
    state: State,
    proposal: Proposal,
    allowed: Bool[Array, "batch drafts+1 vocabulary"] | None = None,
) -> tuple[State, Info]:
    """Runs the target once over the drafts, and commits those that it accepts and one token more.

    The proposal need not be the drafter's own. `allowed` restricts the target to some tokens, in the place of
    each draft and in the place after the last.
    """
    check_round(decoder, params, state)
    proposal = checked_proposal("proposal", proposal, params, len(state.tokens))
    if decoder.drafter is not None:
        own = read_tokens(state.tokens, state.lengths, proposal.tokens.shape[1])
        same = leading_run(proposal.offered & (proposal.tokens == own))
        replaced = jnp.where(same < proposal.counts, state.lengths + same, state.tokens.shape[1])
        state = decoder.drafter.forget(state, replaced)
    state, info = judge(decoder, params, state, proposal, checked_mask(allowed, proposal, params))
    return state, replace(info, schedule=decoder.schedule_in_use.report(state))


def plan(decoder: Decoder, params: Params, state: State) -> tuple[State, Int[Array, " batch"]]:
    state, wanted = checked_plan(decoder, params, state)
    most = jnp.minimum(state.room_for_drafts, state.draft_limits).clip(max=decoder.max_drafts)
    return state, wanted.clip(0, most)


def propose(
    decoder: Decoder, params: Params, state: State, wanted: Int[Array, " batch"], width: int
) -> tuple[State, Proposal]:
    if decoder.drafter is None or width == 0:
        return state, Proposal.empty(len(wanted))
    state, proposal = checked_propose(decoder.drafter, params, state, wanted, width)
    # With a plan, a row may have made its drafts over several rounds, in which more were wanted.
    if proposal.plan:
        return state, proposal
    proposal = replace(proposal, counts=jnp.minimum(proposal.counts, wanted))
    worthwhile = decoder.schedule.trim(decoder, params, state, proposal)
    return state, replace(proposal, counts=jnp.minimum(proposal.counts, worthwhile))


def judge(
    decoder: Decoder, params: Params, state: State, proposal: Proposal, allowed: Allowed = None
) -> tuple[State, Info]:
    """Verifies at the narrowest compiled width that holds the drafts, and tells the schedule the outcome."""
    (batch, drafts), rows = proposal.tokens.shape, proposal.plan or PassPlan.verifying_all(state)
    proposal = replace(proposal, counts=jnp.minimum(proposal.counts.clip(0, drafts), state.room_for_drafts))
    state = replace(state, tokens=write_tokens(state.tokens, state.lengths, proposal.tokens, proposal.counts))

    def within(width: int, state: State) -> tuple[State, Info]:
        mask = None if allowed is None else allowed[:, : width + 1]
        return run_target(decoder, params, state, proposal, width, rows, mask)

    widths = [width for width in decoder.compiled_widths(batch, drafts) if width or not drafts]
    state, info = at_least(jnp.where(rows.verifying, proposal.counts, 0).max(), widths, within, state)
    update = decoder.schedule_in_use.update
    return checked_state(update, state, update(decoder, params, state, proposal, info)), info


def run_target(
    decoder: Decoder,
    params: Params,
    state: State,
    whole: Proposal,
    width: int,
    rows: PassPlan,
    allowed: Allowed,
) -> tuple[State, Info]:
    """Runs the target once and commits the result.

    A verified row runs its newest token and all of its drafts, which are at most `width`.
    """
    target, table, proposal = params.target, state.page_tables.target, whole.first(width)
    starts = state.cached + jnp.where(rows.drafting, proposal.counts, 0)
    counts = jnp.where(rows.verifying, proposal.counts + 1, rows.drafting.astype(jnp.int32))
    inputs = state.inputs(starts, counts, width + 1, max_tokens=rows.max_tokens)
    view, choosing = decoder.verifier.view(params, state, proposal)

    # A pass that is compiled for no drafts should cost no more than plain decoding, so it emits no scores.
    taps = decoder.taps(params, with_scores=width > 0)
    kv, outputs = state.kv.extend(target, table, inputs, rows.view or view, taps)
    logits = inputs.unpack(unembed(target, outputs.hidden, inputs.live))
    # The probabilities stay whole, since a slice is a copy that greedy rows would never read.
    judged = replace(proposal, counts=jnp.where(rows.verifying, proposal.counts, 0), probs=whole.probs)
    state, info = commit(params, state, logits, judged, rows.verifying, allowed)
    state = replace(
        state, cached=state.cached + info.emitted, kv=kv.commit(target, table, starts, info.emitted)
    )

    span = Span(
        rows=jnp.arange(len(starts)),
        tokens=inputs.unpack(inputs.tokens),
        starts=starts,
        counts=info.emitted,
        is_prompt=False,
        hidden_states=outputs.hidden_states,
        queries=outputs.queries,
        scores=outputs.scores,
        logits=logits,
        kv_bytes_read=outputs.bytes_read,
    )
    read = jnp.where(rows.verifying, outputs.bytes_read + choosing + proposal.kv_bytes_read, 0.0)
    info = replace(info, kv_bytes_read=read, host_bytes_read=outputs.host_bytes_read, drafting=rows.drafting)
    return observe(decoder, params, state, span), info


def at_least(
    needed: Int[Array, ""], widths: Sequence[int], run: Callable[[int, State], tuple[State, Info]], state: State
) -> tuple[State, Info]:
    """Calls `run` with the first of `widths` that is at least `needed`.

    Each width is a loop of one iteration or none, because XLA copies the KV for a branch but not for a loop.
    """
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
