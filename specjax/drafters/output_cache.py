"""Keeps the outputs of an engine's latest requests, for later requests of the same scope to draft from."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from specjax.core.state import SCOPE_WORDS, State

BLOCK = 32  # tokens
NO_TOKEN = -1


class OutputCache(NamedTuple):
    """Outputs in whole blocks, from the oldest to the newest. `NO_TOKEN` follows each of them.

    A token keeps the place in its block that it had in its row. So the outputs of other scopes can push one
    out, but change nothing else that a search finds.
    """

    tokens: Int[Array, "blocks block"]
    scopes: UInt32[Array, "blocks words"]

    @classmethod
    def empty(cls, tokens: int) -> "OutputCache":
        blocks = 1 + -(-tokens // BLOCK)  # The first is only what comes before the second.
        return cls(jnp.full((blocks, BLOCK), NO_TOKEN, jnp.int32), jnp.zeros((blocks, SCOPE_WORDS), jnp.uint32))

    def visible(self, scopes: UInt32[Array, "batch words"]) -> Bool[Array, "batch blocks"]:
        """Tells which blocks each row may read. No output is kept under the scope of zeros."""
        return (self.scopes[None] == scopes[:, None]).all(-1)

    def with_output(self, state: State, row: Int[Array, ""]) -> "OutputCache":
        """Adds the blocks that hold a row's output and its prompt's last token, and drops as many old ones."""
        blocks, length, scope = len(self.tokens), state.lengths[row], state.scopes[row]
        first, end = (state.prompt_lengths[row] - 1) // BLOCK, length // BLOCK + 1
        count = jnp.where((scope > 0).any(), end - first, 0)
        places = jnp.arange(blocks, dtype=jnp.int32)
        positions = (end - blocks + places)[:, None] * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)[None]
        tokens = jnp.where(positions < length, state.tokens[row].take(positions, mode="clip"), NO_TOKEN)
        is_new = (places >= blocks - count)[:, None]
        return OutputCache(
            jnp.where(is_new, tokens, jnp.roll(self.tokens, -count, axis=0)),
            jnp.where(is_new, scope[None], jnp.roll(self.scopes, -count, axis=0)),
        )
