"""The random keys of a round. They depend on no other row, and on nothing that ran before."""

import enum

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Key

from specjax.sampling.settings import RowSampling


class Use(enum.IntEnum):
    """What a round draws at random. Draft `i` uses `DRAFT + i`, and `NEXT` goes by its token's position."""

    ACCEPT = 0
    NEXT = 1
    DRAFT = 2


USES_PER_ROUND = 128  # with contexts up to 2**25, a request's counter fits 32 bits


def round_keys(
    sampling: RowSampling, lengths: Int[Array, " batch"], use: int | Int[Array, " batch"]
) -> Key[Array, " batch"]:
    """Derives keys from a request's seed and length alone. Every round starts at a new length, so none repeats.

    Threefry takes any two words as a key. Building it so compiles much faster than a chain of `fold_in`.
    """
    counter = lengths.astype(jnp.uint32) * USES_PER_ROUND + jnp.asarray(use, jnp.uint32)
    return jax.random.wrap_key_data(jnp.stack([sampling.seed, counter], axis=-1), impl="threefry2x32")
