"""The KV layout that every backend reads.

A layer's pool is `[pages, kv_heads, page_size, 2 * dim]`, each token's key followed by its value. One
token is then one contiguous read, a page is one transfer, and heads of 64 fill a TPU's 128 lanes.
"""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

Pool: TypeAlias = Shaped[Array, "pages kv_heads page_size key_and_value"]

PAGE_SIZE = 128  # tokens; the default


class Rows(NamedTuple):
    """Where each request's keys and queries lie.

    Query `i` of a row is live if `i < count`, and sees the keys `j < length` with `j <= start + i`.
    Slots past `length` and table entries past its last page may hold anything.
    """

    table: Int[Array, "batch table_width"]
    lengths: Int[Array, " batch"]
    starts: Int[Array, " batch"]
    counts: Int[Array, " batch"]


def stored_dtype(dtype: jnp.dtype, platform: str) -> jnp.dtype:
    """On a CPU, bfloat16 is kept as its bits: XLA would copy a bfloat16 pool twice at each write."""
    return jnp.dtype(jnp.uint16 if dtype == jnp.bfloat16 and platform == "cpu" else dtype)


def to_stored(values: Float[Array, "..."], dtype: jnp.dtype) -> Shaped[Array, "..."]:
    if dtype == jnp.uint16:
        return lax.bitcast_convert_type(values.astype(jnp.bfloat16), jnp.uint16)
    return values.astype(dtype)


def from_stored(stored: Shaped[Array, "..."]) -> Float[Array, "..."]:
    return lax.bitcast_convert_type(stored, jnp.bfloat16) if stored.dtype == jnp.uint16 else stored


@jax.jit
def write(
    pool: Pool,
    keys: Float[Array, "batch width kv_heads dim"],
    values: Float[Array, "batch width kv_heads dim"],
    rows: Rows,
) -> Pool:
    """Stores each row's first `count` tokens from `start` on. The others go nowhere."""
    pages, kv_heads, page_size, _ = pool.shape
    offsets = jnp.arange(keys.shape[1])[None]
    positions = rows.starts[:, None] + offsets
    page = jnp.take_along_axis(rows.table, positions // page_size, axis=1, mode="fill", fill_value=pages)
    page = jnp.where(offsets < rows.counts[:, None], page, pages)  # Not -1, which would wrap.
    # As rows of a flat pool, so that XLA has no reason to choose another layout for it.
    heads = page[..., None] * kv_heads + jnp.arange(kv_heads)[None, None]
    slots = heads * page_size + (positions % page_size)[..., None]
    tokens = to_stored(jnp.concatenate([keys, values], axis=-1), pool.dtype)
    return pool.reshape(-1, pool.shape[-1]).at[slots].set(tokens, mode="drop").reshape(pool.shape)
