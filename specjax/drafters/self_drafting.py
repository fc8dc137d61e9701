"""The target drafts for itself, reading a few of its own cached tokens."""

from dataclasses import replace
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.budget import Budgeted, sinks
from specjax.attention.queries import Queries
from specjax.attention.views import SomeTokens, View
from specjax.core.costs import Work
from specjax.core.decoder import Drafter
from specjax.core.state import Params, Proposal, State, read_tokens
from specjax.drafters.drafts import Drafts, draft_keys, draw_draft
from specjax.kv import paged
from specjax.models.transformer import TokenBatch, unembed
from specjax.utils.structs import part


@part
class SelfDrafter(Budgeted, Drafter):
    """Its drafts' KV goes past the committed length in the target's pools, where verification overwrites it."""

    needs_resident_kv: ClassVar[bool] = True
    description: ClassVar[str] = "sparse self-drafting"

    def view(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[View, Float[Array, " batch"]]:
        """What all of a round's drafts read, and the bytes read to choose it."""
        raise NotImplementedError

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        view, scoring = self.view(params, state, wanted, width)
        state, drafts = lax.while_loop(
            lambda carry: (carry[1].counts < wanted).any(),
            lambda carry: draft_once(params, *carry, carry[1].counts < wanted, paged.Reading(view))[:2],
            (state, Drafts.none(params, len(wanted), width).charged(scoring)),
        )
        return state, drafts.proposal(state)

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        return Work.of_pass(1.0, self.budget(lengths).astype(jnp.float32)), Work()


@part
class WindowDrafter(SelfDrafter):
    """Drafts on the sinks and the newest tokens, as in StreamingLLM (arXiv:2309.17453)."""

    def view(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[View, Float[Array, " batch"]]:
        places = jnp.arange(self.largest_budget(state.tokens.shape[1]) + width)[None]
        budget = self.budget(state.cached)
        skipped = jnp.where(places < sinks(budget)[:, None], 0, (state.cached - budget)[:, None])
        return SomeTokens(places + skipped), jnp.zeros(len(wanted), jnp.float32)


def draft_once(
    params: Params, state: State, drafts: Drafts, drafting: Bool[Array, " batch"], reading: paged.Reading
) -> tuple[State, Drafts, Queries]:
    """One pass of the target over each `drafting` row's newest token."""
    target, starts = params.target, state.cached + drafts.counts
    block = TokenBatch(
        read_tokens(state.tokens, starts, 1), starts, drafting.astype(jnp.int32), state.prompt_lengths
    )
    kv, hidden, queries, _ = paged.extend(target, state.kv, state.page_tables.table, block, reading)
    logits, keys = unembed(target, hidden, drafting[:, None]), draft_keys(state, state.lengths, drafts.counts)
    drafts = drafts.charged(reading.bytes(target, block))
    return *draw_draft(replace(state, kv=kv), drafts, logits, drafting, keys), queries
