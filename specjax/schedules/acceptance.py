"""ASPIRE's length rule (arXiv:2609.17943)."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.core.state import Info, Proposal
from specjax.schedules.adaptive import AdaptiveLength
from specjax.utils.structs import part

FIRST_RATE = 0.9
DECAY = 0.8


@part
class AcceptanceLength(AdaptiveLength):
    """Chooses each request's draft length from a running mean of its acceptance rate."""

    def prior(self, batch: int) -> Float[Array, " batch"]:
        return jnp.full(batch, FIRST_RATE, jnp.float32)

    def updated(
        self, beliefs: Float[Array, " batch"], proposal: Proposal, info: Info
    ) -> Float[Array, " batch"]:
        tried = jnp.minimum(info.accepted + 1, info.drafted).clip(1)  # None is tried after a rejection.
        return DECAY * beliefs + (1 - DECAY) * (info.accepted / tried)

    def chances(self, beliefs: Float[Array, " batch"]) -> Float[Array, "batch max_drafts"]:
        return beliefs[:, None].repeat(self.max_drafts, axis=1)
