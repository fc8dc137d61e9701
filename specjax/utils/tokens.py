"""Reads and writes each row of a token buffer at a position of its own."""

import jax.numpy as jnp
from jaxtyping import Array, Int


def read_tokens(
    tokens: Int[Array, "batch context"], starts: Int[Array, " batch"], width: int
) -> Int[Array, "batch width"]:
    """Returns `width` tokens of each row from its start. Those past the buffer's end are meaningless."""
    return jnp.take_along_axis(tokens, starts[:, None] + jnp.arange(width)[None], axis=1, mode="clip")


def write_tokens(
    tokens: Int[Array, "batch context"],
    starts: Int[Array, " batch"],
    new: Int[Array, "batch width"],
    counts: Int[Array, " batch"],
) -> Int[Array, "batch context"]:
    """Writes each row's first `count` new tokens. A scatter drops the rest; a slice update would clamp."""
    offsets = jnp.arange(new.shape[1])[None]
    columns = jnp.where(offsets < counts[:, None], starts[:, None] + offsets, tokens.shape[1])
    return tokens.at[jnp.arange(len(tokens))[:, None], columns].set(new, mode="drop")
