"""The target drafts for itself, reading a few of its own cached tokens."""

from dataclasses import replace
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.budget import Budgeted
from specjax.attention.queries import Queries
from specjax.attention.views import View
from specjax.core.costs import Work
from specjax.core.drafter import Acceptance, Drafter
from specjax.core.part import Needs
from specjax.core.state import Params, Proposal, State
from specjax.drafters.drafts import Drafts, draft_keys, draw_draft
from specjax.drafters.head import draft_logits
from specjax.drafters.work import draft_work
from specjax.kv.paged import Taps
from specjax.utils.structs import part


@part
class SelfDrafter(Budgeted, Drafter):
    """Drafts with the target, or with its rounded copy if it has one.

    The drafts' KV lies past the kept tokens, where verification overwrites it.
    """

    description: ClassVar[str] = "sparse self-drafting"
    usual_acceptance: ClassVar[Acceptance] = Acceptance(0.8, 0.8, weight=10)

    @property
    def needs(self) -> Needs:
        return Needs(self_drafts=True, resident_kv="the target drafts on tokens from anywhere in its cache")

    def view(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[View, Float[Array, " batch"]]:
        """Returns what all of a round's drafts read, and the bytes that were read to choose it."""
        raise NotImplementedError

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        view, scoring = self.view(params, state, wanted, width)
        state, drafts = lax.while_loop(
            lambda carry: (carry[1].counts < wanted).any(),
            lambda carry: draft_once(params, *carry, carry[1].counts < wanted, view)[:2],
            (state, Drafts.for_round(params, state, wanted, width).charged(scoring)),
        )
        return state, drafts.proposal(state)

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        return draft_work(params.target.for_drafts(), params.target, self.budget(lengths)), Work()


def draft_once(
    params: Params,
    state: State,
    drafts: Drafts,
    drafting: Bool[Array, " batch"],
    view: View,
    taps: Taps = Taps(),
) -> tuple[State, Drafts, Queries]:
    """Runs the target on the newest token of each `drafting` row, and draws the next draft."""
    target = params.target.for_drafts()
    inputs = state.inputs(state.cached + drafts.counts, drafting.astype(jnp.int32), 1)
    kv, outputs = state.kv.extend(target, state.page_tables.target, inputs, view, taps)
    logits = draft_logits(params.target, outputs.hidden, drafting, state.tokens, inputs.starts)
    keys = draft_keys(state, state.lengths, drafts.counts)
    drafts = drafts.charged(outputs.bytes_read)
    return *draw_draft(replace(state, kv=kv), drafts, logits[:, None], drafting, keys), outputs.queries
