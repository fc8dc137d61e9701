"""SparseSpec-L's drafter (arXiv:2607.27735)."""

from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.budget import always_read
from specjax.attention.queries import Queries, no_queries, save
from specjax.attention.views import TokensByHead, View
from specjax.core.costs import Work
from specjax.core.part import Needs
from specjax.core.state import Params, Span, State
from specjax.drafters.self_drafting import SelfDrafter
from specjax.kv.capacity import Capacity
from specjax.kv.scores import Reach
from specjax.models.config import ModelConfig
from specjax.models.parallel import BY_HEAD, REPLICATED
from specjax.utils.structs import part

QUERIES = 16
RECENT = 64


@part
class TopTokenDrafter(SelfDrafter):
    """Drafts with the target, on the tokens that its last 16 kept queries attended to most.

    Each layer and KV head has its own selection.

    They are chosen afresh each round from the whole cache, so a dropped token can return.
    """

    @property
    def needs(self) -> Needs:
        return super().needs | Needs(prompt_tokens=QUERIES)

    def query_layers(self, config: ModelConfig) -> tuple[int, ...]:
        return tuple(range(config.num_layers))

    def init(self, params: Params, capacity: Capacity) -> Queries:
        return no_queries(params.target, self.query_layers(params.target.config), capacity.batch, QUERIES)

    def observe(self, params: Params, state: State, span: Span) -> State:
        return replace(state, drafter=save(state.drafter, span.rows, span.queries, span.last_slots(QUERIES)))

    def view(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[View, Float[Array, " batch"]]:
        target, cached, budget = params.target, state.cached, self.budget(state.cached)
        scored = (wanted > 0) & (budget < cached) & (cached >= QUERIES)
        # Only as far as the oldest query saw, so that their order does not matter. The rest are recent.
        reach = Reach(state.page_tables.target, cached - QUERIES + 1, jnp.where(scored, QUERIES, 0))
        scores, bytes_read = state.kv.layer_scores(target, state.drafter, reach, jnp.sum)
        size = self.largest_budget(scores.shape[-1]) + width

        def choose(scores: Array, pinned: Bool[Array, "batch context"], ends: Array, counts: Array) -> Array:
            scores = jnp.where(pinned[None, :, None], jnp.inf, scores)
            return target.backend.top_positions(scores, ends[None, :, None], counts[None, :, None], size)

        pinned = always_read(budget, cached, RECENT, scores.shape[-1])
        on_devices = target.parallel.per_device(choose, (BY_HEAD, REPLICATED, REPLICATED, REPLICATED), BY_HEAD)
        return TokensByHead(on_devices(scores, pinned, cached + wanted, budget + wanted)), bytes_read

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        half = jnp.where(self.budget(lengths) < lengths, lengths / 2, 0.0)  # Keys without their values.
        return super().drafting_work(params, lengths)[0], Work(keys=half, pairs=QUERIES * half)
