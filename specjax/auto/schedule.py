"""Gives each row the drafter and the number of drafts, down to none, that make the batch fastest."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.auto.decision import Decision
from specjax.auto.evidence import Evidence
from specjax.auto.one_of import AssigningSchedule, OneOf
from specjax.auto.pricing import CORRECTIONS, SHORT_BACKLOG, RoundCosts
from specjax.auto.tuner import CostTuner
from specjax.core.decoder import Decoder
from specjax.core.speed import chances_kept
from specjax.core.state import MAX_DRAFTS, Info, Params, Proposal, State
from specjax.kv.capacity import Capacity
from specjax.sampling.acceptance import leading_run
from specjax.utils.fields import check_fields, option
from specjax.utils.structs import part

NARROW = 2  # drafts in a batch's narrower verification
# A plan takes every draft whose chance of being kept is over some threshold. These are the ones tried.
THRESHOLDS = (0.0, 0.1, 0.17, 0.24, 0.31, 0.38, 0.45, 0.52, 0.6, 0.68, 0.76, 0.84, 0.92)
LEAST_GAIN = 1.05  # the speed-up that a plan must promise, since the costs are not exact


class AutoState(NamedTuple):
    evidence: Evidence
    corrections: Float[Array, " corrections"]  # from the tuner
    # The remaining fields describe the current round.
    guesses: Int[Array, "batch max_drafts"]  # the drafts that lookup found
    looked_up: Float[Array, "batch max_drafts"]  # their chances, as lookup estimates them
    lengths: Int[Array, " batch"]
    decision: Decision


@part
class AutoLength(AssigningSchedule):
    """Chooses each row's source in a `OneOf`, and its draft length.

    It weighs each request's recent acceptance rates against the round's cost.
    """

    max_drafts: int = option(7, 1, MAX_DRAFTS)

    def __post_init__(self) -> None:
        check_fields(self)

    def tuner(self, decoder: Decoder, params: Params) -> CostTuner:
        return CostTuner([each.description for each in choices(decoder).sources])

    def tune(self, state: State, values: Float[Array, " corrections"]) -> State:
        return replace(state, schedule=state.schedule._replace(corrections=values))

    def init(self, decoder: Decoder, params: Params, capacity: Capacity) -> AutoState:
        batch, sources = capacity.batch, len(choices(decoder).sources)
        zeros, shapes = (
            jnp.zeros(batch, jnp.int32),
            ((batch, sources), (batch, sources), (sources,), (), (CORRECTIONS,)),
        )
        decision = Decision(zeros, *(jnp.zeros(shape, jnp.float32) for shape in shapes))
        guesses, corrections = (
            jnp.zeros((batch, self.max_drafts), jnp.int32),
            jnp.zeros(CORRECTIONS, jnp.float32),
        )
        looked_up = jnp.zeros(guesses.shape, jnp.float32)
        return AutoState(Evidence.none(batch, sources - 1), corrections, guesses, looked_up, zeros, decision)

    def narrower_widths(self, batch: int) -> tuple[int, ...]:
        return (0, NARROW, AutoLength.max_drafts) if batch > 2 else (0, AutoLength.max_drafts)

    def restart(self, decoder: Decoder, params: Params, state: State, rows: Int[Array, " rows"]) -> State:
        return replace(state, schedule=state.schedule._replace(evidence=state.schedule.evidence.forget(rows)))

    def plan(self, decoder: Decoder, params: Params, state: State) -> tuple[State, Int[Array, " batch"]]:
        drafter, own = choices(decoder), state.schedule
        backlogs = drafter.backlogs(params, state)
        costs = RoundCosts.of(decoder, params, state, state.active, backlogs, own.corrections)
        # To its limit, not to the end of its pages: a backlog is repaid over the whole answer.
        room = jnp.where(state.active & (state.draft_limits > 0), state.limits - state.lengths - 1, 0)

        def planned() -> tuple[Array, Array, Array, Decision]:
            guesses, _, looked_up = drafter.look_up(state, self.max_drafts)
            chances = own.evidence.chances(looked_up, [each.usual_acceptance for each in drafter.drafters])
            sources, lengths, speedups = best_plan(costs, chances, room, state.lengths - state.prompt_lengths)
            decision = replace(own.decision, sources=sources, chances=chances[..., 0], speedups=speedups)
            return guesses, looked_up, lengths, decision

        # Where arithmetic bounds the round, even drafts that were free and certain would gain nothing.
        nothing = jax.tree.map(jnp.zeros_like, (own.guesses, own.looked_up, own.lengths, own.decision))
        guesses, looked_up, lengths, decision = lax.cond(
            costs.highest_speedup(room) > LEAST_GAIN, planned, lambda: nothing
        )
        decision = replace(decision, backlogs=backlogs)
        own = own._replace(guesses=guesses, looked_up=looked_up, lengths=lengths, decision=decision)
        return drafter.assign(replace(state, schedule=own), decision.sources, guesses), lengths

    def update(self, decoder: Decoder, params: Params, state: State, proposal: Proposal, info: Info) -> State:
        own, places = state.schedule, jnp.arange(self.max_drafts)[None]
        decision, evidence = own.decision, own.evidence
        chosen = jax.nn.one_hot(decision.sources, len(decision.speedups), dtype=jnp.bool_)
        # Lookup's guesses are scored against the new tokens even if it did not draft, so it needs no trial
        # rounds.
        new = jnp.take(info.tokens, places[0], axis=1, mode="clip")
        known = (places < info.emitted[:, None]) & (own.looked_up > 0)
        right = jnp.repeat(info.accepted[:, None], chosen.shape[1], axis=1)
        right = right.at[:, 0].set(leading_run(known & (new == own.guesses)))[..., None]
        made = (chosen[..., None] & (places < info.drafted[:, None])[:, None]).at[:, 0].set(known)
        evidence = evidence.after(own.looked_up, made & (places[None] < right), made & (places[None] <= right))

        def cost(corrections: Array) -> Array:
            costs = RoundCosts.of(decoder, params, state, info.emitted > 0, decision.backlogs, corrections)
            return costs.round(decision.sources, info.drafted)

        caught_up = (chosen & (own.lengths > 0)[:, None] & (decision.backlogs > SHORT_BACKLOG)).any()
        predicted, gradient = jax.value_and_grad(cost)(own.corrections)
        decision = replace(decision, cost=jnp.where(caught_up, 0.0, predicted), gradient=gradient)
        return replace(state, schedule=own._replace(evidence=evidence, decision=decision))

    def report(self, state: State) -> Decision:
        return state.schedule.decision


def choices(decoder: Decoder) -> OneOf:
    assert isinstance(decoder.drafter, OneOf)
    return decoder.drafter


def best_plan(
    costs: RoundCosts,
    chances: Float[Array, "batch sources width"],
    room: Int[Array, " batch"],
    written: Int[Array, " batch"],
) -> tuple[Int[Array, " batch"], Int[Array, " batch"], Float[Array, " sources"]]:
    """Finds the plan that is expected to give the most tokens per unit of time.

    Returns each row's source, its number of drafts, and the best speed-up that each source could give alone.
    """
    (batch, count, width), nothing = chances.shape, jnp.zeros_like(room)
    places, rows = jnp.arange(width)[None, None], (costs.keys > 0).sum().clip(1).astype(jnp.float32)
    possible = jnp.isfinite(costs.backlogs)
    gains = jnp.where((places < room[:, None, None]) & possible[..., None], chances_kept(chances), 0.0)
    plain = rows / costs.round(nothing, nothing)
    overheads = costs.backlog_costs(room, written) * plain  # in tokens that plain decoding would have made
    dearer = jnp.array([1 + each.tokens for each, _ in costs.works], jnp.float32)[None, :, None]

    def speed(subset: Bool[Array, " sources"], cap: Array, threshold: Array) -> tuple[Array, Array, Array]:
        taken = (gains > threshold * dearer) & (places < cap) & subset[None, :, None]
        counts, expected = taken.sum(-1, dtype=jnp.int32), jnp.where(taken, gains, 0.0).sum(-1)
        expected -= jnp.where(counts > 0, overheads * (1 + expected), 0.0)
        surplus = expected - jnp.where(taken, threshold * dearer, 0.0).sum(-1)
        sources = jnp.where(subset[None], surplus, -jnp.inf).argmax(1).astype(jnp.int32)
        counts, expected = (each[jnp.arange(batch), sources] for each in (counts, expected))
        speedup = (rows + expected.sum()) / costs.round(sources, counts) / plain
        return sources, counts, jnp.where(counts.any(), speedup, 0.0)

    # Each source alone, and then each drafter with lookup beside it.
    alone = np.eye(count, dtype=bool)
    subsets = [*alone, *(alone[1:] | alone[0])]
    # No threshold tells apart drafts whose chances are all high, so a small batch also tries each short length.
    caps = sorted({1, *costs.widths[1:], *(range(2, min(width, 6)) if batch <= 2 else ())})
    combinations = itertools.product(subsets, caps, np.array(THRESHOLDS, np.float32))
    plans = [jnp.array(np.array(each)) for each in zip(*combinations, strict=True)]
    sources, counts, speedups = jax.vmap(speed)(*plans)
    best = speedups.argmax()
    counts = jnp.where(speedups[best] > LEAST_GAIN, counts[best], 0)
    return sources[best], counts, speedups.reshape(len(subsets), -1)[:count].max(1).clip(0)
