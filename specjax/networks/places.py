"""Where memory slots lie among tokens, and the attention mask over both.

Training and decoding share these rules.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.models.token_batch import TokenBatch
from specjax.networks.configs import MemoryConfig


class Places(NamedTuple):
    """The positions of queries or keys.

    A slot has the position of the token that it follows, and -1 is padding.
    """

    positions: Int[Array, "batch places"]
    is_slot: Bool[Array, "batch places"]

    @classmethod
    def of_tokens(cls, positions: Int[Array, "batch places"]) -> "Places":
        return cls(positions, jnp.zeros(positions.shape, jnp.bool_))

    @classmethod
    def of_batch(cls, config: MemoryConfig, inputs: TokenBatch) -> "Places":
        """Returns the places of the batch's tokens, and then of the slots that they complete."""
        width, ends = inputs.width, inputs.starts + inputs.counts
        tokens = inputs.starts[:, None] + jnp.arange(width)[None]
        earlier = (inputs.starts - config.sinks).clip(0) // config.ratio
        numbers = earlier[:, None] + jnp.arange(-(-width // config.ratio))[None]
        positions = jnp.concatenate([tokens, config.sinks + (numbers + 1) * config.ratio - 1], axis=1)
        is_slot = jnp.broadcast_to(jnp.arange(positions.shape[1]) >= width, positions.shape)
        return cls(jnp.where(positions < ends[:, None], positions, -1), is_slot)

    def then(self, others: "Places") -> "Places":
        return Places(*(jnp.concatenate(pair, axis=1) for pair in zip(self, others, strict=True)))


def visible(config: MemoryConfig, queries: Places, keys: Places) -> Bool[Array, "batch 1 queries keys"]:
    """Returns the attention mask. Every query sees the sinks, the window and earlier slots.

    A slot also sees itself, but the token at the same position does not see it.
    """
    here, there = queries.positions[:, :, None], keys.positions[:, None]
    tokens = (there <= here) & ((there < config.sinks) | (there > here - config.window))
    slots = (there < here) | ((there == here) & queries.is_slot[:, :, None])
    return ((there >= 0) & jnp.where(keys.is_slot[:, None], slots, tokens))[:, None]
