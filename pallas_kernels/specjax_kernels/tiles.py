"""Query layout for the accelerator kernels.

All of a round's queries for one KV head, across its whole GQA group, become the rows of one matrix. A block of
keys is then read once for them all. Row `r` is query `r // group`.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from specjax_kernels.partial import Partial, merge


def pad_to(x: Shaped[Array, "..."], axis: int, multiple: int, value: float = 0) -> Shaped[Array, "..."]:
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, padding, constant_values=value)


def to_rows(
    x: Float[Array, "batch width heads size"], kv_heads: int, tile: int
) -> Float[Array, "batch kv_heads rows size"]:
    batch, width, _, size = x.shape
    grouped = x.reshape(batch, width, kv_heads, -1, size).swapaxes(1, 2)
    return pad_to(grouped.reshape(batch, kv_heads, -1, size), 2, tile)


def from_rows(
    out: Float[Array, "splits batch kv_heads rows dim"],
    logsumexp: Float[Array, "splits batch kv_heads rows"],
    shape: tuple[int, ...],
) -> Partial:
    """Merges the kernels' splits of the context, and lays the result out as queries of this shape."""
    batch, width, heads, _ = shape
    kv_heads = out.shape[2]

    def restore(x: Array) -> Array:
        live = x[:, :, : width * heads // kv_heads]
        by_query = live.reshape(batch, kv_heads, width, -1, *x.shape[3:]).swapaxes(1, 2)
        return by_query.reshape(batch, width, heads, *x.shape[3:])

    return Partial(*map(restore, merge(*map(Partial, out, logsumexp))))


def row_limits(
    row: Int[Array, "..."], group: int, length: Int[Array, ""], start: Int[Array, ""], count: Int[Array, ""]
) -> Int[Array, "..."]:
    """Inside a kernel: the position before which each row sees keys."""
    query = lax.div(row, jnp.int32(group))
    return jnp.where(query < count, jnp.minimum(start + query + 1, length), 0)


def tile_limit(
    tile: Int[Array, ""],
    size: int,
    group: int,
    length: Int[Array, ""],
    start: Int[Array, ""],
    count: Int[Array, ""],
) -> Int[Array, ""]:
    """Inside a kernel: the largest limit in one tile of `size` rows."""
    last = jnp.minimum((tile + 1) * size, count * group) - 1
    return jnp.where(last >= tile * size, jnp.maximum(row_limits(last, group, length, start, count), 0), 0)


def ceil_div(x: Int[Array, ""], divisor: int) -> Int[Array, ""]:
    return lax.div(x + (divisor - 1), jnp.int32(divisor))
