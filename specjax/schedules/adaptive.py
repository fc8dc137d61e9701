"""Schedules that give each request the draft length with the most expected tokens for its cost."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.costs import Costs, Work
from specjax.errors import SpecjaxError
from specjax.fields import check_fields, option
from specjax.schedules.base import MAX_DRAFTS
from specjax.state import Info, Proposal, State
from specjax.structs import part

# From some draft lengths to each row's work in a round of each length.
RoundWork: TypeAlias = Callable[[Float[Array, "1 lengths"]], Work]

NARROW = 5  # drafts in the narrower of the two compiled verifications


class Choice(NamedTuple):
    beliefs: Any  # arrays with a leading batch axis
    lengths: Int[Array, " batch"]


@part
class AdaptiveLength:
    """A subclass says how likely each draft is to be accepted. Lengths follow only from earlier rounds."""

    max_drafts: int = option(16, 1, MAX_DRAFTS)
    _: dataclasses.KW_ONLY
    costs: Costs = Costs()

    def __post_init__(self) -> None:
        check_fields(self)
        if not isinstance(self.costs, Costs):
            raise SpecjaxError(f"costs must be a Costs, not {self.costs!r:.60}")

    def prior(self, batch: int) -> Any:
        raise NotImplementedError

    def updated(self, beliefs: Any, proposal: Proposal, info: Info) -> Any:
        """After a verification. What it gives for a row without drafts is ignored."""
        raise NotImplementedError

    def chances(self, beliefs: Any) -> Float[Array, "batch max_drafts"]:
        """That each draft is accepted, if those before it are."""
        raise NotImplementedError

    def init(self, batch: int) -> Choice:
        return Choice(self.prior(batch), jnp.ones(batch, jnp.int32))

    def plan(self, state: State) -> Int[Array, " batch"]:
        return state.schedule.lengths

    def restart(self, state: State, rows: Int[Array, " rows"], work: RoundWork) -> State:
        """For rows that hold new requests."""
        new = jnp.zeros(len(state.tokens), jnp.bool_).at[rows].set(True)
        return self._choose(state, new, self.prior(len(new)), work)

    def observe(self, state: State, proposal: Proposal, info: Info, work: RoundWork) -> State:
        return self._choose(state, info.drafted > 0, self.updated(state.schedule.beliefs, proposal, info), work)

    def _choose(self, state: State, changed: Bool[Array, " batch"], beliefs: Any, work: RoundWork) -> State:
        beliefs = jax.tree.map(
            jax.vmap(jnp.where), jax.tree.map(lambda _: changed, beliefs), beliefs, state.schedule.beliefs
        )
        tokens = 1 + jnp.cumsum(jnp.cumprod(self.chances(beliefs), axis=1), axis=1)
        rows = state.active.sum().clip(1).astype(jnp.float32)
        seconds = self.costs.seconds(work(jnp.arange(1.0, self.max_drafts + 1, dtype=jnp.float32)[None]), rows)
        lengths = 1 + (seconds / tokens).argmin(1).astype(jnp.int32)
        return dataclasses.replace(state, schedule=Choice(beliefs, lengths))
