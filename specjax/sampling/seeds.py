"""Makes each row's 32-bit seed from integers or from JAX's keys."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from specjax.utils.arrays import INTEGERS, as_array, checked_rows

SEEDS = INTEGERS._replace(wording="whole numbers or PRNG keys")
STRIDE = 0x9E3779B9  # Large and odd, so that the seeds 0, 1, 2... do not share their rows' streams.


def row_seeds(
    seed: Any, batch: int, xp: Any, first_row: Int[Array, ""] | None = None
) -> UInt32[Array, " batch"]:
    """Returns a seed for each row. A single seed or key is row 0's, and the other rows derive theirs from it.

    `first_row` is where these rows start in the whole batch, if other devices hold some of it.
    """
    seed = np.uint32(seed % 2**32) if isinstance(seed, int) else seed
    if is_raw_key(array := as_array(seed)):
        array = jax.random.wrap_key_data(jnp.asarray(array))
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        seed = jax.vmap(lambda key: jax.random.bits(key, dtype=jnp.uint32))(array.ravel()).reshape(array.shape)
    given = checked_rows("seed", seed, SEEDS, batch)
    seeds = xp.asarray(given.astype(np.uint32)).ravel()
    if first_row is not None and given.shape != (batch,):
        seeds += first_row.astype(np.uint32) * xp.uint32(STRIDE)
    return seeds if len(seeds) == batch else seeds + xp.arange(batch, dtype=xp.uint32) * xp.uint32(STRIDE)


def is_raw_key(array: Array | np.ndarray) -> bool:
    """Whether it is one or more of `jax.random.PRNGKey`'s keys, which only their dtype and last axis mark."""
    if not (array.ndim and jnp.issubdtype(array.dtype, jnp.uint32)):
        return False
    return array.shape[-1:] == jax.eval_shape(jax.random.PRNGKey, 0).shape
