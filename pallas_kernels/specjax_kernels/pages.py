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
# Distinct token positions in any order, for each KV head or for all. One outside the row selects nothing.
Selection: TypeAlias = Int[Array, "batch #kv_heads selected"]

NOWHERE = 2**30  # a position that no query sees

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


def to_stored(values: Float[Array, "..."], dtype: jnp.dtype) -> Shaped[Array, "..."]:
    if dtype == jnp.uint16:
        return lax.bitcast_convert_type(values.astype(jnp.bfloat16), jnp.uint16)
    return values.astype(dtype)


def from_stored(stored: Shaped[Array, "..."]) -> Float[Array, "..."]:
    return lax.bitcast_convert_type(stored, jnp.bfloat16) if stored.dtype == jnp.uint16 else stored


def with_finite_values(
    keys: Float[Array, "*tokens dim"], values: Float[Array, "*tokens dim"], dtype: jnp.dtype
) -> Float[Array, "*tokens key_and_value"]:
    """Where a key or a value is NaN, or too large for a pool of `dtype`, the key is NaN and the value 0.

    Only the queries that see such a token then get NaN. A masked key is ignored, but a masked value is
    multiplied by 0, so a rejected draft's would spoil the tokens before it.
    """
    largest = float(jnp.finfo(jnp.bfloat16 if dtype == jnp.uint16 else dtype).max)
    fits = (abs(keys) <= largest) & (abs(values) <= largest)
    overflow = jnp.where(fits, jnp.zeros_like(keys), jnp.inf)  # A constant NaN would trip `jax_debug_nans`.
    return jnp.concatenate([keys - (overflow - overflow), jnp.where(fits, values, 0.0)], axis=-1)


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
    tokens = to_stored(with_finite_values(keys, values, pool.dtype), pool.dtype)
    return pool.reshape(-1, pool.shape[-1]).at[slots].set(tokens, mode="drop").reshape(pool.shape)


def visible_counts(rows: Rows, width: int) -> Int[Array, "batch width"]:
    """Each query sees the keys before this position."""
    offsets = jnp.arange(width)[None]
    seen = jnp.minimum(rows.starts[:, None] + offsets + 1, rows.lengths[:, None])
    return jnp.where(offsets < rows.counts[:, None], seen, 0)


def locate_selected(
    pool: Pool, rows: Rows, selected: Selection
) -> tuple[Int[Array, "batch kv_heads selected"], Int[Array, "batch kv_heads selected"]]:
    """Each selected token's row in the flat pool, and its position.

    An entry that selects nothing points at the row's first token, which is not NaN, from position `NOWHERE`.
    """
    pages, kv_heads, page_size, _ = pool.shape
    valid = (selected >= 0) & (selected < rows.lengths[:, None, None])
    page, slot = jnp.divmod(jnp.where(valid, selected, 0), page_size)
    page = jnp.take_along_axis(rows.table[:, None], page, axis=2, mode="clip").clip(0, pages - 1)
    slots = (page * kv_heads + jnp.arange(kv_heads)[None, :, None]) * page_size + slot
    return slots, jnp.broadcast_to(jnp.where(valid, selected, NOWHERE), slots.shape)


def selected_ends(positions: Int[Array, "batch kv_heads selected"]) -> Int[Array, " batch"]:
    """Where each row's trailing empty entries begin, so that a small selection costs less than a large one."""
    return jnp.where(positions < NOWHERE, jnp.arange(1, positions.shape[2] + 1)[None, None], 0).max((1, 2))


def select_pages(rows: Rows, selected: Int[Array, "batch selected"], page_size: int) -> Rows:
    """Rows on which `attend` reads only some pages, given by their distinct indices in the table, or -1.

    The selection must hold all the pages that the queries themselves lie in, or none of them.
    """
    pages = jnp.sort(jnp.where(selected < 0, rows.table.shape[1], selected), axis=1)

    def selected_before(end: Int[Array, " batch"]) -> Int[Array, " batch"]:
        return (end[:, None] - pages * page_size).clip(0, page_size).sum(1)

    table = jnp.take_along_axis(rows.table, pages, axis=1, mode="clip")
    return Rows(table, selected_before(rows.lengths), selected_before(rows.starts), rows.counts)


def skip_pages(rows: Rows, pages: Int[Array, " batch"], page_size: int) -> Rows:
    """The rows as if they began after their first `pages`."""
    table = jnp.take_along_axis(
        rows.table, pages[:, None] + jnp.arange(rows.table.shape[1])[None], 1, mode="clip"
    )
    lengths, starts = ((each - pages * page_size).clip(0) for each in (rows.lengths, rows.starts))
    return Rows(table, lengths, starts, rows.counts)


def select_heads(pool: Pool, rows: Rows, kv_heads: Int[Array, " chosen"]) -> tuple[Pool, Rows]:
    """The same memory as a pool of one head, with a row for each request and chosen head. Nothing is copied."""
    table = rows.table[:, None] * pool.shape[1] + kv_heads[None, :, None]
    each = (field.repeat(len(kv_heads)) for field in rows[1:])
    return pool.reshape(-1, 1, *pool.shape[2:]), Rows(table.reshape(-1, table.shape[-1]), *each)
