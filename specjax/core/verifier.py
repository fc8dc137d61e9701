"""The interface of a verifier."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.attention.views import SomeTokens, View
from specjax.core.part import Needs, Observer
from specjax.core.state import Params, Proposal, State
from specjax.utils.arrays import INTEGERS, as_array, describe
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import part

SELECTS_ANYWHERE = "a sparse verifier reads tokens from anywhere in the history"


@part
class Verifier(Observer):
    """Decides what the target reads when it verifies. This one reads everything, and so is lossless.

    To read less, subclass it as a frozen dataclass and override `select`.
    """

    def select(self, params: Params, state: State, proposal: Proposal) -> Int[Array, "batch selected"] | None:
        """Returns the positions that each row attends to besides the round's own, or None for all.

        A position that is negative, repeated or not yet in the cache selects nothing.
        """
        return None

    @property
    def lossless(self) -> bool:
        return type(self).select is Verifier.select and type(self).view is Verifier.view

    @property
    def needs(self) -> Needs:
        reason = None if self.lossless else SELECTS_ANYWHERE
        return super().needs | Needs(resident_kv=reason, full_attention=reason)

    def view(self, params: Params, state: State, proposal: Proposal) -> tuple[View, Float[Array, " batch"]]:
        """Returns what the pass reads, and the bytes that were read to choose it."""
        cached, no_bytes = state.cached[:, None], jnp.zeros(len(state.tokens), jnp.float32)
        if (given := self.select(params, state, proposal)) is None:
            return View(), no_bytes
        if not INTEGERS.has_dtype(array := as_array(given)) or array.shape[:-1] != no_bytes.shape:
            raise SpecjaxError(
                f"{type(self).__name__}.select must return whole numbers of shape [{len(cached)}, selected], "
                f"not {describe(given)}"
            )
        chosen = jnp.sort(jnp.asarray(array, jnp.int32), axis=1)
        chosen = jnp.where((jnp.diff(chosen, prepend=-1) > 0) & (chosen < cached), chosen, -1)
        own = cached + jnp.arange(proposal.tokens.shape[1] + 1, dtype=jnp.int32)[None]
        return SomeTokens(jnp.concatenate([chosen, own], axis=1)), no_bytes
