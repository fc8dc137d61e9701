"""The target's own weights, rounded, draft on the target's own KV, as in QSpec (arXiv:2410.11305)."""

from typing import ClassVar

from specjax.core.drafter import Acceptance
from specjax.core.part import Needs
from specjax.core.state import Params
from specjax.drafters.self_drafting import SelfDrafter
from specjax.kv.capacity import Capacity
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import part


@part
class QuantizedDrafter(SelfDrafter):
    """Drafts with the target's `draft_weights`, on the whole context."""

    min_confidence: float | None = 0.0
    description: ClassVar[str] = "the rounded copy"
    usual_acceptance: ClassVar[Acceptance] = Acceptance(0.9, 0.9, weight=40)

    @property
    def needs(self) -> Needs:
        reason = "each draft reads all of the target's cache"
        return Needs(self_drafts=True, draft_weights=True, resident_kv=reason)

    def init(self, params: Params, capacity: Capacity) -> None:
        if params.target.draft_weights is None:
            raise SpecjaxError(
                "this drafter needs a rounded copy of the target: pass Params(with_draft_weights(target))"
            )
