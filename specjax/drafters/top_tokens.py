"""SparseSpec-L's drafter (arXiv:2607.27735)."""

from dataclasses import KW_ONLY, replace
from typing import TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.attention.views import TokensByHead, View
from specjax.core.costs import Work, scattered
from specjax.core.part import Needs
from specjax.core.state import Params, Span, State
from specjax.drafters.self_drafting import SparseDrafter
from specjax.kv.capacity import Capacity, OnDevice
from specjax.models.config import ModelConfig
from specjax.models.parallel import BY_HEAD, REPLICATED
from specjax.utils.fields import option
from specjax.utils.structs import part
from specjax_kernels import Scoring

Scores: TypeAlias = Float[Array, "layers batch kv_heads blocks"]

BLOCK = 8  # tokens, which share a score and are read together
SCORING = Scoring(jnp.sum, BLOCK)
DECAY = 1 - 1 / 16  # for each kept token, since the paper sums over the last 16 queries
RECENT = 64  # tokens
LEAST_BLOCKS = 3  # The sinks, and the newest two, since the last may be nearly empty.
TIE_BREAK = 1e-20  # Of blocks with no score yet, the newest are taken.


@part
class TopTokenDrafter(SparseDrafter):
    """Drafts with the target, on the blocks of tokens that its latest verifications attended to most.

    Each layer and KV head has its own selection. It is made afresh each round from the whole cache, so a
    dropped token can return. Its slot holds the running scores.

    It reads up to `extra` tokens beyond its budget, if they are on the device. That suits streamed history,
    which gives the budget to older tokens and has the tail there anyway.
    """

    _: KW_ONLY
    extra: int = option(0, 0, 2**25)

    def budget(self, lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
        return jnp.minimum(lengths, super().budget(lengths) + self.extra)

    def largest_budget(self, context: int) -> int:
        return min(context, super().largest_budget(context) + self.extra)

    @property
    def needs(self) -> Needs:
        return super().needs | Needs(same_rounds=True)

    def on_device(self, params: Params) -> OnDevice:
        return OnDevice(newest=min(RECENT, self.tokens), top=self.tokens, top_share=self.share, block=BLOCK)

    def scoring(self, config: ModelConfig) -> dict[int, Scoring]:
        return dict.fromkeys(range(config.num_layers), SCORING)

    def init(self, params: Params, capacity: Capacity) -> Scores:
        parallel, tokens = params.target.parallel, capacity.pages_for(capacity.context) * capacity.page_size
        shape = parallel.config.num_layers, capacity.batch, parallel.heads()[1].size, SCORING.blocks(tokens)
        return parallel.per_device(lambda: jnp.zeros(shape, jnp.float32), (), BY_HEAD)()

    def observe(self, params: Params, state: State, span: Span) -> State:
        if span.is_prompt:
            rows = jnp.where(span.counts > 0, span.rows, len(state.tokens))
            return replace(state, drafter=state.drafter.at[:, rows].set(0.0, mode="drop"))

        if not span.scores:
            return state
        # The update's cost follows the capacity, so it is skipped while every row is within its budget.
        needed = (span.counts > 0) & (self.budget(state.cached) < state.cached)

        def updated(_: Array, old: Scores) -> Scores:
            new = jnp.stack([span.scores[layer] for layer in range(len(old))])
            counted = needed[None, :, None, None] & (new > 0)  # A rejected draft's NaN would stay for ever.
            decay = jnp.float32(DECAY) ** span.counts.astype(jnp.float32)[None, :, None, None]
            return decay * old + jnp.where(counted, new, 0.0)

        turns = needed.any().astype(jnp.int32)
        return replace(state, drafter=lax.fori_loop(0, turns, updated, state.drafter))

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        each, once = super().drafting_work(params, lengths)
        return scattered(each), once

    def view(self, params: Params, state: State, wanted: Int[Array, " batch"], width: int) -> View:
        target, blocks = params.target, state.drafter.shape[-1]
        absent = state.kv.absent(state.page_tables.target, state.cached)
        tokens = state.cached, state.cached + wanted, self.budget(state.cached), *absent
        held, ends, budget, gap_start, gap_end = (-(-each // BLOCK) for each in tokens)
        budget = jnp.minimum(budget, held - (gap_end - gap_start).clip(0))
        first_recent = held - (budget // 2).clip(LEAST_BLOCKS - 1, RECENT // BLOCK)
        counts = jnp.where(wanted > 0, budget.clip(LEAST_BLOCKS) + ends - held, 0)
        size = max(LEAST_BLOCKS, SCORING.blocks(self.largest_budget(blocks * BLOCK))) + SCORING.blocks(width)

        def choose(scores: Scores, *by_row: Int[Array, " batch"]) -> Int[Array, "layers batch kv_heads tokens"]:
            first_recent, ends, counts, gap_start, gap_end = (each[None, :, None] for each in by_row)
            places = lax.broadcasted_iota(jnp.int32, scores.shape, 3)
            pinned = (places == 0) | (places >= first_recent[..., None])
            scores = jnp.where(pinned, jnp.inf, scores + TIE_BREAK * places.astype(jnp.float32))
            scores = jnp.where((places >= gap_start[..., None]) & (places < gap_end[..., None]), 0.0, scores)
            chosen = target.backend.top_positions(scores, ends, counts, size)[..., None]
            within = lax.broadcasted_iota(jnp.int32, (*chosen.shape[:-1], BLOCK), 4)
            return (chosen * BLOCK + within).reshape(*scores.shape[:-1], -1)

        on_devices = target.parallel.per_device(choose, (BY_HEAD, *[REPLICATED] * 5), BY_HEAD)
        return TokensByHead(on_devices(state.drafter, first_recent, ends, counts, gap_start, gap_end))
