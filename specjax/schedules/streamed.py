"""Long rounds for a self-drafter whose verifications read history from the host."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.costs import Costs, Roofline, Work, link_work
from specjax.core.decoder import Decoder
from specjax.core.schedule import Schedule
from specjax.core.speed import speeds
from specjax.core.state import MAX_DRAFTS, Info, Params, Proposal, State
from specjax.kv.capacity import Capacity
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.fields import check_fields, option
from specjax.utils.structs import part

DECAY = 0.98  # for each draft that is tried
LEAST_ENTROPY = 0.05  # in nats; it is added to each draft's, since even a sure one can be wrong


class Counts(NamedTuple):
    """Running sums over a row's drafts. Those after a round's first rejected one were never tried."""

    tried: Float[Array, " batch"]
    rejected: Float[Array, " batch"]
    entropy: Float[Array, " batch"]


PRIOR = 10.0, 1.5, 10.0


@part
class StreamedLength(Schedule):
    """Drafts for as long as the next draft's chance of being kept pays for its time.

    A draft is taken to be rejected at a rate in proportion to its entropy, so a row's round ends once its
    drafts' entropies add up to a limit. The row's recent drafts give the proportion, and `costs` give the
    times, with history's crossing from the host added. Without `costs` they are predicted.
    """

    max_drafts: int = option(32, 1, MAX_DRAFTS)
    _: dataclasses.KW_ONLY
    costs: Costs | None = None

    def __post_init__(self) -> None:
        check_fields(self, "max_drafts")
        if not isinstance(self.costs, Costs | None):
            raise SpecjaxError(f"costs must be a Costs or None, not {quoted(self.costs)}")

    def init(self, decoder: Decoder, params: Params, capacity: Capacity) -> Counts:
        return Counts(*(jnp.full(capacity.batch, each, jnp.float32) for each in PRIOR))

    def restart(self, decoder: Decoder, params: Params, state: State, rows: Int[Array, " rows"]) -> State:
        counts = Counts(*(each.at[rows].set(prior) for each, prior in zip(state.schedule, PRIOR, strict=True)))
        return dataclasses.replace(state, schedule=counts)

    def plan(self, decoder: Decoder, params: Params, state: State) -> tuple[State, Int[Array, " batch"]]:
        tried, rejected, entropy = state.schedule
        chance, times = (1 - rejected / tried).clip(1e-3), self.times(decoder, params, state)
        speed = speeds(chance[:, None].repeat(self.max_drafts, 1), times[:, 1:]).max(1)
        # The tokens that one more draft's time would otherwise give.
        least_chance = (speed * (times[:, -1] - times[:, 0]) / self.max_drafts).clip(1e-3)
        limits = jnp.log(chance / least_chance).clip(0) * entropy / rejected.clip(1e-3)
        wanted = 1 + (limits / LEAST_ENTROPY).clip(max=self.max_drafts - 1).astype(jnp.int32)
        return dataclasses.replace(state, entropy_limits=limits), wanted

    def times(self, decoder: Decoder, params: Params, state: State) -> Float[Array, "batch max_drafts+1"]:
        """Returns the time of a round of each length from 0 on, if every active row were like this one."""
        assert decoder.drafter is not None
        target, keys = params.target, state.lengths.astype(jnp.float32)
        predicted = Roofline.predicted(target.parallel, target.weight_dtype, target.kv_dtype)
        each, once = decoder.drafter.drafting_work(params, state.lengths)
        once = once.plus(link_work(state.kv.absent(state.page_tables.target, state.cached)[1]))
        each, once = jax.tree.map(
            lambda amount: jnp.full(keys.shape, amount, jnp.float32)[:, None], (each, once)
        )
        drafts = jnp.arange(self.max_drafts + 1, dtype=jnp.float32)[None]
        work = Work.of_pass(drafts + 1, keys[:, None]).plus(once).plus(each, drafts)
        work = work.batched(state.active.sum().clip(1).astype(jnp.float32))
        return jnp.asarray((self.costs.roofline if self.costs else predicted).time(work))

    def update(self, decoder: Decoder, params: Params, state: State, proposal: Proposal, info: Info) -> State:
        tried = jnp.minimum(info.accepted + 1, info.drafted)
        entropy = LEAST_ENTROPY * tried.astype(jnp.float32)
        if (entropies := proposal.entropies) is not None:
            entropy += jnp.where(jnp.arange(entropies.shape[1])[None] < tried[:, None], entropies, 0.0).sum(1)
        kept = jnp.float32(DECAY) ** tried.astype(jnp.float32)
        new = Counts(tried, info.accepted < tried, entropy)
        counts = jax.tree.map(lambda old, more: kept * old + more.astype(jnp.float32), state.schedule, new)
        return dataclasses.replace(state, schedule=counts)
