"""Schedules that give each request the draft length with the most expected tokens for its cost."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.core.costs import Costs, Work
from specjax.core.decoder import Decoder
from specjax.core.schedule import Schedule
from specjax.core.speed import speeds
from specjax.core.state import MAX_DRAFTS, Info, Params, Proposal, State
from specjax.kv.capacity import Capacity
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.fields import check_fields, option
from specjax.utils.structs import part

NARROW = 5  # drafts in the narrower of the two compiled verifications


class Choice(NamedTuple):
    beliefs: Any  # arrays with a leading batch axis
    lengths: Int[Array, " batch"]


@part
class AdaptiveLength(Schedule):
    """Chooses each row's draft length from the acceptance probabilities that a subclass estimates.

    The lengths depend only on earlier rounds. Rows that are verified together get the same length, since each
    waits for the longest draft.
    """

    max_drafts: int = option(16, 1, MAX_DRAFTS)
    _: dataclasses.KW_ONLY
    costs: Costs = Costs()

    def __post_init__(self) -> None:
        check_fields(self)
        if not isinstance(self.costs, Costs):
            raise SpecjaxError(f"costs must be a Costs, not {quoted(self.costs)}")

    def prior(self, batch: int) -> Any:
        """Returns the beliefs for new requests: the arrays from which `chances` makes its estimates."""
        raise NotImplementedError

    def updated(self, beliefs: Any, proposal: Proposal, info: Info) -> Any:
        """Returns the beliefs after a verification. What it gives for a row without drafts is ignored."""
        raise NotImplementedError

    def chances(self, beliefs: Any) -> Float[Array, "batch max_drafts"]:
        """Returns the chance that each draft is accepted, if those before it are."""
        raise NotImplementedError

    def init(self, decoder: Decoder, params: Params, capacity: Capacity) -> Choice:
        return Choice(self.prior(capacity.batch), jnp.ones(capacity.batch, jnp.int32))

    def plan(self, decoder: Decoder, params: Params, state: State) -> tuple[State, Int[Array, " batch"]]:
        return state, state.schedule.lengths

    def narrower_widths(self, batch: int) -> tuple[int, ...]:
        return (NARROW,) if self.max_drafts > 2 * NARROW else ()

    def restart(self, decoder: Decoder, params: Params, state: State, rows: Int[Array, " rows"]) -> State:
        new = jnp.zeros(len(state.tokens), jnp.bool_).at[rows].set(True)
        return self._choose(decoder, params, state, new, self.prior(len(new)))

    def update(self, decoder: Decoder, params: Params, state: State, proposal: Proposal, info: Info) -> State:
        beliefs = self.updated(state.schedule.beliefs, proposal, info)
        return self._choose(decoder, params, state, info.drafted > 0, beliefs)

    def _choose(
        self, decoder: Decoder, params: Params, state: State, changed: Bool[Array, " batch"], beliefs: Any
    ) -> State:
        assert decoder.drafter is not None
        beliefs = jax.tree.map(
            jax.vmap(jnp.where), jax.tree.map(lambda _: changed, beliefs), beliefs, state.schedule.beliefs
        )
        works = decoder.drafter.drafting_work(params, state.lengths)
        each, once = jax.tree.map(lambda amount: jnp.full(changed.shape, amount, jnp.float32)[:, None], works)
        drafts = jnp.arange(1.0, self.max_drafts + 1, dtype=jnp.float32)[None]
        work = (
            Work.of_pass(drafts + 1, state.lengths.astype(jnp.float32)[:, None]).plus(once).plus(each, drafts)
        )
        seconds = self.costs.roofline.time(work.batched(state.active.sum().clip(1).astype(jnp.float32)))
        each_row = speeds(self.chances(beliefs), jnp.asarray(seconds))
        if not decoder.needs.mixed_passes:
            # The batch's speed is its rows' mean, weighted by their times. A row that has ended may hold NaN.
            active = state.active[:, None]
            each_row = jnp.average(
                jnp.where(active, each_row, 0.0), 0, jnp.where(active, seconds, 1e-20), keepdims=True
            )
        lengths = jnp.broadcast_to(1 + each_row.argmax(1).astype(jnp.int32), changed.shape)
        return dataclasses.replace(state, schedule=Choice(beliefs, lengths))
