"""The simplest self-drafter, whose choice of tokens needs no scores."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.attention.budget import SINKS, sinks
from specjax.attention.views import SomeTokens, View
from specjax.core.state import Params, State
from specjax.drafters.self_drafting import SparseDrafter
from specjax.kv.capacity import OnDevice
from specjax.utils.structs import part


@part
class WindowDrafter(SparseDrafter):
    """Drafts on the sinks and the newest tokens, as in StreamingLLM (arXiv:2309.17453)."""

    def on_device(self, params: Params) -> OnDevice:
        return OnDevice(sinks=SINKS, newest=self.tokens, newest_share=self.share)

    def view(self, params: Params, state: State, wanted: Int[Array, " batch"], width: int) -> View:
        places = jnp.arange(self.largest_budget(state.tokens.shape[1]) + width)[None]
        budget = self.budget(state.cached)
        skipped = jnp.where(places < sinks(budget)[:, None], 0, (state.cached - budget)[:, None])
        return SomeTokens(places + skipped)
