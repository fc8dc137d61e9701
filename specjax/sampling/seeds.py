"""Each row's 32-bit seed, from integers or from JAX's keys."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from specjax.utils.arrays import INTEGERS, as_array, checked_rows

SEEDS = INTEGERS._replace(wording="whole numbers or PRNG keys")
STRIDE = 0x9E3779B9  # Large and odd, so that the seeds 0, 1, 2... do not share their rows' streams.


def row_seeds(seed: Any, batch: int, xp: Any) -> UInt32[Array, " batch"]:
    """A single seed or key is the first row's, and gives each other row a seed of its own."""
    seed = np.uint32(seed % 2**32) if isinstance(seed, int) else seed
    if is_raw_key(array := as_array(seed)):
        array = jax.random.wrap_key_data(jnp.asarray(array))
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        seed = jax.vmap(lambda key: jax.random.bits(key, dtype=jnp.uint32))(array.ravel()).reshape(array.shape)
    seeds = xp.asarray(checked_rows("seed", seed, SEEDS, batch).astype(np.uint32)).ravel()
    return seeds if len(seeds) == batch else seeds + xp.arange(batch, dtype=xp.uint32) * xp.uint32(STRIDE)


def is_raw_key(array: Array | np.ndarray) -> bool:
    """Whether it is one or more of `jax.random.PRNGKey`'s keys, which only their dtype and last axis mark."""
    if not (array.ndim and jnp.issubdtype(array.dtype, jnp.uint32)):
        return False
    return array.shape[-1:] == jax.eval_shape(jax.random.PRNGKey, 0).shape
