"""The target's own weights, rounded, draft on the target's own KV, as in QSpec (arXiv:2410.11305)."""

from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.views import View
from specjax.core.costs import Work
from specjax.core.drafter import Drafter
from specjax.core.part import Needs
from specjax.core.state import Params, Proposal, State
from specjax.drafters.drafts import Drafts, check_confidence
from specjax.drafters.self_drafting import draft_once
from specjax.drafters.work import draft_work
from specjax.kv.capacity import Capacity
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import part

# A draft pays if its chance of being kept exceeds the tokens that its time would otherwise give.
TOKENS_A_PASS, HIGHEST_CHANCE = 1.6, 0.9
FREE_DRAFTS, VERIFYING_COST = 3, 0.22  # On a CPU, each later draft adds this share of a pass to verification.
# A rounded copy is right far more often than it is sure: its chance is about its confidence to this power.
CHANCE_EXPONENT = 0.25


@part
class QuantizedDrafter(Drafter):
    """Drafts with the target's `draft_weights`. Verification overwrites the KV that they wrote.

    A row's round ends early once the product of the copy's top probabilities falls under `min_confidence`.
    None sets it by what each draft costs.
    """

    min_confidence: float | None = 0.0
    description: ClassVar[str] = "the rounded copy"

    def __post_init__(self) -> None:
        check_confidence(self.min_confidence)

    @property
    def needs(self) -> Needs:
        reason = "each draft reads all of the target's cache"
        return Needs(self_drafts=True, draft_weights=True, resident_kv=reason)

    def init(self, params: Params, capacity: Capacity) -> None:
        if params.target.draft_weights is None:
            raise SpecjaxError(
                "this drafter needs a rounded copy of the target: pass Params(with_draft_weights(target))"
            )

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        def unfinished(drafts: Drafts) -> Bool[Array, " batch"]:
            return (drafts.counts < wanted) & (drafts.confidence >= self.threshold(params, drafts.counts))

        state, drafts = lax.while_loop(
            lambda carry: unfinished(carry[1]).any(),
            lambda carry: draft_once(params, *carry, unfinished(carry[1]), View())[:2],
            (state, Drafts.none(params, len(wanted), width)),
        )
        return state, drafts.proposal(state)

    def threshold(self, params: Params, counts: Int[Array, " batch"]) -> Float[Array, " batch"] | float:
        """Returns the confidence that a row with `counts` drafts needs to make another."""
        if self.min_confidence is not None:
            return self.min_confidence
        is_dear = (counts >= FREE_DRAFTS) & params.target.backend.skips_dead_rows
        cost = self.drafting_work(params, counts)[0].passes + jnp.where(is_dear, VERIFYING_COST, 0.0)
        return jnp.minimum(TOKENS_A_PASS * cost, HIGHEST_CHANCE) ** (1 / CHANCE_EXPONENT)

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        return draft_work(params.target.for_drafts(), params.target, lengths), Work()
