"""The same number of drafts in every round."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.schedule import MAX_DRAFTS
from specjax.core.state import State
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_fields
from specjax.utils.structs import part


@part
class FixedLength:
    """Drafts `max_drafts` tokens a round, or fewer where a request has no room for them."""

    max_drafts: int = 4

    def __post_init__(self) -> None:
        check_fields(self)
        if not 0 <= self.max_drafts <= MAX_DRAFTS:
            raise SpecjaxError(f"the draft length must be from 0 to {MAX_DRAFTS}, not {self.max_drafts}")

    def plan(self, state: State) -> Int[Array, " batch"]:
        return jnp.full_like(state.lengths, self.max_drafts)
