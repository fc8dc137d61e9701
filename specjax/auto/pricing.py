"""Predicts the time of `auto`'s rounds from the models' shapes, with corrections that its tuner measures."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.auto.one_of import MOST_DRAFTERS, OneOf
from specjax.core.costs import Roofline, Work, link_work
from specjax.core.decoder import Decoder
from specjax.core.state import Params, State
from specjax.kv.sizes import keys_read
from specjax.models.parallel import TensorParallel
from specjax_kernels import Quantization

RATES = tuple(name for name in Roofline._fields if name.startswith("per_"))
# The logarithms of measured over predicted times: one for each rate, then one for each drafter's whole cost.
CORRECTIONS = len(RATES) + MOST_DRAFTERS
HORIZON = 512  # the most tokens over which reading a backlog may pay off
SHORT_BACKLOG = SHORT_ANSWER = 16  # tokens
TYPICAL_WIDTH = 5
LEAST_ATTENTION = 0.5  # of the time that the weights take


def self_drafting_can_pay(
    parallel: TensorParallel, dtype: jnp.dtype, kv_dtype: jnp.dtype, rows: int, keys: int
) -> bool:
    """Tells whether drafting on a part of the KV can be faster than plain decoding.

    It can only if reading the KV takes longer than everything else in a verification.
    """
    if parallel.config.window:  # Sparse drafts cannot run on such a model.
        return False
    roofline = Roofline.predicted(parallel, dtype, kv_dtype)
    return bool(
        roofline.time(Work(keys=keys))
        > roofline.time(Work(1.0, TYPICAL_WIDTH * rows, 0.0, TYPICAL_WIDTH * keys))
    )


def sparse_copy_can_pay(parallel: TensorParallel, copy: Quantization, kv_dtype: jnp.dtype, keys: int) -> bool:
    """Tells whether attention over this many keys is a large part of a rounded copy's pass."""
    if parallel.config.window:
        return False
    roofline = Roofline.predicted(parallel, copy, kv_dtype)
    return bool(roofline.time(Work(keys=keys, pairs=keys)) > LEAST_ATTENTION * roofline.time(Work(1.0, 1.0)))


class RoundCosts(NamedTuple):
    """Predicts the time of each way to run one round."""

    works: list[tuple[Work, Work]]  # each source's work for each draft, and its work once a round
    catching_up: list[Work]  # A short backlog recurs whenever drafters take turns, so a round pays it in full.
    keys: Float[Array, " batch"]  # 0 for a row that is not active
    streamed: Work  # bringing their history from the host
    backlogs: Float[Array, "batch sources"]
    widths: tuple[int, ...]
    skips_dead_rows: bool
    roofline: Roofline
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
    ) -> "RoundCosts":
        assert isinstance(decoder.drafter, OneOf)
        target, factors = params.target, jnp.exp(corrections)
        predicted = Roofline.predicted(target.parallel, target.weight_dtype, target.kv_dtype)
        sources, short = decoder.drafter.sources, jnp.where(backlogs <= SHORT_BACKLOG, backlogs, 0.0)
        return cls(
            [each.drafting_work(params, jnp.where(active, state.lengths, 0)) for each in sources],
            [each.catching_up_work(params, short[:, index]) for index, each in enumerate(sources)],
            keys_read(target.config, jnp.where(active, state.lengths, 0)),
            link_work(jnp.where(active, state.kv.absent(state.page_tables.target, state.cached)[1], 0).sum()),
            backlogs,
            decoder.compiled_widths(len(active), decoder.max_drafts),
            target.backend.skips_dead_rows,
            predicted._replace(
                **{rate: getattr(predicted, rate) * factors[at] for at, rate in enumerate(RATES)}
            ),
            factors[len(RATES) :],
        )

    def round(self, sources: Int[Array, " batch"], counts: Int[Array, " batch"]) -> Float[Array, ""]:
        widths, drafts = jnp.array(self.widths), counts.astype(jnp.float32)
        slots = len(counts) * (1 + widths[(widths >= counts.max()).argmax()].astype(jnp.float32))
        tokens = jnp.where(self.keys > 0, drafts + 1, 0.0)
        run = tokens.sum() if self.skips_dead_rows else slots
        verifying = Work(1.0, run, self.keys.sum(), tokens @ self.keys, slots).plus(self.streamed)
        cost = jnp.asarray(self.roofline.time(verifying))
        for index, (each, once) in enumerate(self.works[1:]):
            own = jnp.where(sources == index + 1, drafts, 0.0)
            passes, *rest = Work().plus(each, own).plus(once.plus(self.catching_up[index + 1]), own.clip(max=1))
            cost += self.factors[index] * self.roofline.time(Work(jnp.max(passes), *map(jnp.sum, rest)))
        return cost

    def highest_speedup(self, room: Int[Array, " batch"]) -> Float[Array, ""]:
        """Returns the speed-up from drafts that cost nothing to make and are all accepted."""
        rows, lookup = (self.keys > 0).sum().clip(1), jnp.zeros_like(room)
        counts = [room.clip(max=width) for width in self.widths]
        speeds = jnp.stack(
            [(rows + each.sum()).astype(jnp.float32) / self.round(lookup, each) for each in counts]
        )
        return speeds.max() / speeds[0]

    def backlog_costs(
        self, room: Int[Array, " batch"], written: Int[Array, " batch"]
    ) -> Float[Array, "batch sources"]:
        """Returns the time to read a long backlog, divided among the tokens that will gain from it.

        A backlog is the text that a drafter must read before it can draft, and reading it is compute-bound. An
        answer may end at any time, so it is expected to go on only in proportion to what it has `written`.
        Nor do more tokens gain than the backlog has, since lookup may soon take over again.
        """
        unread = jnp.where(jnp.isfinite(self.backlogs) & (self.backlogs > SHORT_BACKLOG), self.backlogs, 0.0)
        to_come = jnp.minimum(room, SHORT_ANSWER + 2 * written).clip(max=HORIZON)
        gaining = jnp.minimum(unread, to_come[:, None].astype(jnp.float32)).clip(1)
        each = (
            self.roofline.per_token * work.tokens + self.roofline.per_pair * work.pairs / 2
            for work, _ in self.works
        )
        return unread / gaining * jnp.stack([jnp.broadcast_to(cost, self.keys.shape) for cost in each], axis=1)
