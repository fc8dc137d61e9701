"""How the GPU and TPU kernels emit scores in the pass that attends.

A probability needs its query's final logsumexp, which is not known until every split has ended. So the kernel
stores each query row's weights unnormalised, as logarithms in base 2. They are then normalised and reduced over
the rows, with no look at the keys.
"""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax_kernels.pages import Pool
from specjax_kernels.partial import Scoring
from specjax_kernels.softmax import dot

MOST_SUMMED = 16  # keys; a power of two that divides every kernel's block


def keys_per_weight(scoring: Scoring, pool: Pool) -> int:
    """How many keys a kernel may sum before the rows are reduced. A maximum must come before any sum."""
    return math.gcd(scoring.block, pool.page_size, MOST_SUMMED) if scoring.reduce is jnp.sum else 1


def smaller_than_keys(rows: float, summed: int, pool: Pool) -> bool:
    """Whether so many query rows' weights take no more bytes than the keys. If not, two passes are cheaper."""
    return 4 * rows <= summed * pool.head_dim * pool.pages.dtype.itemsize


def log_weights(
    scores: Float[Array, "rows keys"], top: Float[Array, "rows 1"], summed: int, columns: int, stored: jnp.dtype
) -> Float[Array, "rows columns"]:
    """The logarithm of each `summed` keys' weight, repeated to fill the columns. No score is above `top`.

    The sums are a product with ones, since both kinds of chip are slow to add neighbours. Unless the pages are
    float32, that rounds each weight to bfloat16, as its product with the values does.
    """
    if summed == 1:
        return scores
    key, column = (lax.broadcasted_iota(jnp.int32, (scores.shape[1], columns), axis) for axis in (0, 1))
    own = key >> int(math.log2(summed)) == column & (scores.shape[1] // summed - 1)
    ones = jnp.where(own, 1.0, 0.0).astype(jnp.float32 if stored == jnp.float32 else jnp.bfloat16)
    return top + jnp.log2(dot(jnp.exp2(scores - top), ones, 0))


def pooled(
    scores: Float[Array, "*rows weights"], summed: int, scoring: Scoring
) -> Float[Array, "*rows blocks"]:
    """Finishes the sums that the kernel began."""
    return scoring._replace(block=scoring.block // summed).pooled(scores)
