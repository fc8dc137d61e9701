"""Gives each row the drafter and the number of drafts, down to none, that make the batch fastest."""

import itertools
from dataclasses import replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from specjax.auto.evidence import Evidence
from specjax.auto.one_of import LOOKUP, OneOf
from specjax.auto.roofline import CORRECTIONS, Roofline
from specjax.core.costs import Work
from specjax.core.decoder import Decoder
from specjax.core.schedule import MAX_DRAFTS, LearningSchedule
from specjax.core.state import Decision, Info, Params, Proposal, State
from specjax.sampling.acceptance import leading_run
from specjax.utils.fields import check_fields, option
from specjax.utils.structs import part

NARROW = 2  # drafts in a batch's narrower verification
# A plan takes every draft whose chance of being kept is over some bar. These are the bars tried.
BARS = (0.0, 0.1, 0.17, 0.24, 0.31, 0.38, 0.45, 0.52, 0.6, 0.68, 0.76, 0.84, 0.92)
LEAST_GAIN = 1.02  # over no drafts, since the prices are not exact
HORIZON = 512  # the most tokens over which reading a backlog may pay off
SHORT_BACKLOG = 16


class Outlook(NamedTuple):
    evidence: Evidence
    guesses: Int[Array, "batch max_drafts"]  # lookup's
    matched: Int[Array, " batch"]
    lengths: Int[Array, " batch"]
    decision: Decision


class Pricer(NamedTuple):
    """Prices ways to run one round."""

    works: list[tuple[Work, Work]]  # each source's, for a draft and once
    catching_up: list[Work]  # A short backlog recurs whenever drafters take turns, so a round pays it in full.
    keys: Float[Array, " batch"]  # 0 for a row that is not active
    backlogs: Float[Array, "batch sources"]
    widths: tuple[int, ...]
    skips_dead_rows: bool
    prices: Roofline
    factors: Float[Array, " drafters"]

    @classmethod
    def of(
        cls,
        decoder: Decoder,
        params: Params,
        state: State,
        active: Bool[Array, " batch"],
        backlogs: Float[Array, "batch sources"],
        corrections: Array,
    ) -> "Pricer":
        assert isinstance(decoder.drafter, OneOf)
        target, factors = params.target, jnp.exp(corrections)
        predicted = Roofline.predicted(target.parallel, target.weight_dtype, target.dtype)
        sources, short = decoder.drafter.sources, jnp.where(backlogs <= SHORT_BACKLOG, backlogs, 0.0)
        return cls(
            [each.drafting_work(params, state.lengths) for each in sources],
            [each.catching_up_work(params, short[:, index]) for index, each in enumerate(sources)],
            jnp.where(active, state.lengths, 0).astype(jnp.float32),
            backlogs,
            decoder.compiled_widths(len(active), decoder.max_drafts),
            target.backend.skips_dead_rows,
            Roofline(*(price * factors[index] for index, price in enumerate(predicted))),
            factors[len(predicted) :],
        )

    def round(self, sources: Int[Array, " batch"], counts: Int[Array, " batch"]) -> Float[Array, ""]:
        widths, drafts = jnp.array(self.widths), counts.astype(jnp.float32)
        slots = len(counts) * (1 + widths[(widths >= counts.max()).argmax()].astype(jnp.float32))
        tokens = jnp.where(self.keys > 0, drafts + 1, 0.0)
        run = tokens.sum() if self.skips_dead_rows else slots
        cost = self.prices.of(Work(1.0, run, self.keys.sum(), tokens @ self.keys)) + self.prices.slot * slots
        for index, (each, once) in enumerate(self.works[1:]):
            own = jnp.where(sources == index + 1, drafts, 0.0)
            passes, *rest = Work().plus(each, own).plus(once.plus(self.catching_up[index + 1]), own.clip(max=1))
            cost += self.factors[index] * self.prices.of(Work(jnp.max(passes), *map(jnp.sum, rest)))
        return cost

    def tolls(self, room: Int[Array, " batch"]) -> Float[Array, "batch sources"]:
        """Reading a long backlog, for each token that will gain from it. Wide passes are bound by arithmetic.

        Those tokens are taken to be no more than the backlog, since lookup may soon take over again.
        """
        unread = jnp.where(jnp.isfinite(self.backlogs) & (self.backlogs > SHORT_BACKLOG), self.backlogs, 0.0)
        gaining = jnp.minimum(unread, room.clip(max=HORIZON)[:, None].astype(jnp.float32)).clip(1)
        each = (self.prices.token * work.tokens + self.prices.pair * work.pairs / 2 for work, _ in self.works)
        return unread / gaining * jnp.stack([jnp.broadcast_to(cost, self.keys.shape) for cost in each], axis=1)


@part
class AutoLength(LearningSchedule):
    """The schedule for `OneOf`. It weighs what each request has accepted lately against the round's price."""

    max_drafts: int = option(7, 1, MAX_DRAFTS)
    chooses: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_fields(self)

    def init(self, decoder: Decoder, batch: int) -> Outlook:
        assert isinstance(decoder.drafter, OneOf)
        sources, zeros = len(decoder.drafter.sources), jnp.zeros(batch, jnp.int32)
        shapes = (batch, sources), (batch, sources), (sources,), (), (CORRECTIONS,)
        decision = Decision(zeros, *(jnp.zeros(shape, jnp.float32) for shape in shapes))
        guesses = jnp.zeros((batch, self.max_drafts), jnp.int32)
        return Outlook(Evidence.none(batch, sources - 1), guesses, zeros, zeros, decision)

    def narrower_widths(self, batch: int) -> tuple[int, ...]:
        return (0, NARROW) if batch > 2 else (0,)

    def restart(self, decoder: Decoder, params: Params, state: State, rows: Int[Array, " rows"]) -> State:
        return replace(state, schedule=state.schedule._replace(evidence=state.schedule.evidence.forget(rows)))

    def prepare(self, decoder: Decoder, params: Params, state: State) -> State:
        assert isinstance(decoder.drafter, OneOf)
        evidence, (guesses, matched) = state.schedule.evidence, LOOKUP.look_up(state, self.max_drafts)
        chances = evidence.chances(evidence.kinds(matched, self.max_drafts))
        chances = chances.at[:, 0].multiply((matched > 0).astype(jnp.float32)[:, None])
        backlogs = decoder.drafter.backlogs(params, state)
        pricer = Pricer.of(decoder, params, state, state.active, backlogs, state.draft_limits.corrections)
        room = jnp.where(state.draft_limits.drafts > 0, state.room_for_drafts, 0)
        sources, lengths, speedups = best_plan(pricer, chances, room)
        decision = replace(
            state.schedule.decision,
            sources=sources,
            chances=chances[..., 0],
            backlogs=backlogs,
            speedups=speedups,
        )
        return replace(state, schedule=Outlook(evidence, guesses, matched, lengths, decision))

    def observe(self, decoder: Decoder, params: Params, state: State, proposal: Proposal, info: Info) -> State:
        outlook, places = state.schedule, jnp.arange(self.max_drafts)[None]
        decision, evidence = outlook.decision, outlook.evidence
        chosen = jax.nn.one_hot(decision.sources, len(decision.speedups), dtype=jnp.bool_)
        # Lookup is judged by the new tokens whether or not it drafted, so it needs no probes.
        new = jnp.take(info.tokens, places[0], axis=1, mode="clip")
        known = (places < info.emitted[:, None]) & (outlook.matched > 0)[:, None]
        right = jnp.repeat(info.accepted[:, None], chosen.shape[1], axis=1)
        right = right.at[:, 0].set(leading_run(known & (new == outlook.guesses)))[..., None]
        made = (chosen[..., None] & (places < info.drafted[:, None])[:, None]).at[:, 0].set(known)
        kinds = evidence.kinds(outlook.matched, self.max_drafts)
        evidence = evidence.after(kinds, made & (places[None] < right), made & (places[None] <= right))

        def cost(corrections: Array) -> Array:
            pricer = Pricer.of(decoder, params, state, info.emitted > 0, decision.backlogs, corrections)
            return pricer.round(decision.sources, info.drafted)

        caught_up = (chosen & (outlook.lengths > 0)[:, None] & (decision.backlogs > SHORT_BACKLOG)).any()
        predicted, gradient = jax.value_and_grad(cost)(state.draft_limits.corrections)
        decision = replace(decision, cost=jnp.where(caught_up, 0.0, predicted), gradient=gradient)
        return replace(state, schedule=outlook._replace(evidence=evidence, decision=decision))

    def decision(self, state: State) -> Decision:
        return state.schedule.decision


def best_plan(
    pricer: Pricer, chances: Float[Array, "batch sources width"], room: Int[Array, " batch"]
) -> tuple[Int[Array, " batch"], Int[Array, " batch"], Float[Array, " sources"]]:
    """Each row's source and drafts in the plan of most tokens for its price, and each source's best alone."""
    (batch, count, width), nothing = chances.shape, jnp.zeros_like(room)
    places, rows = jnp.arange(width)[None, None], (pricer.keys > 0).sum().clip(1).astype(jnp.float32)
    possible = jnp.isfinite(pricer.backlogs)
    gains = jnp.where((places < room[:, None, None]) & possible[..., None], chances.cumprod(-1), 0.0)
    plain = rows / pricer.round(nothing, nothing)
    tolls = pricer.tolls(room) * plain  # in tokens that plain decoding would have made
    dearer = jnp.array([1 + each.tokens for each, _ in pricer.works], jnp.float32)[None, :, None]

    def speed(menu: Bool[Array, " sources"], cap: Array, bar: Array) -> tuple[Array, Array, Array]:
        taken = (gains > bar * dearer) & (places < cap) & menu[None, :, None]
        counts, expected = taken.sum(-1, dtype=jnp.int32), jnp.where(taken, gains, 0.0).sum(-1)
        expected -= jnp.where(counts > 0, tolls * (1 + expected), 0.0)
        surplus = expected - jnp.where(taken, bar * dearer, 0.0).sum(-1)
        sources = jnp.where(menu[None], surplus, -jnp.inf).argmax(1).astype(jnp.int32)
        counts, expected = (each[jnp.arange(batch), sources] for each in (counts, expected))
        speedup = (rows + expected.sum()) / pricer.round(sources, counts) / plain
        return sources, counts, jnp.where(counts.any(), speedup, 0.0)

    # Each source alone, and then each drafter with lookup beside it.
    alone = np.eye(count, dtype=bool)
    menus, caps = [*alone, *(alone[1:] | alone[0])], sorted({1, *pricer.widths[1:]})
    combinations = itertools.product(menus, caps, np.array(BARS, np.float32))
    plans = [jnp.array(np.array(each)) for each in zip(*combinations, strict=True)]
    sources, counts, speedups = jax.vmap(speed)(*plans)
    best = speedups.argmax()
    counts = jnp.where(speedups[best] > LEAST_GAIN, counts[best], 0)
    return sources[best], counts, speedups.reshape(len(menus), -1)[:count].max(1).clip(0)
