"""Copies a run of one row's tokens between its pages and a block, whose layout is the same at any page size."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax_kernels import NO_PAGE, Pool
from specjax_kernels.pages import take_slots

# One for each layer. A device's share of a leaf has a row for each token and, within that, for each KV head.
# It is a matrix because XLA would copy it to reshape it for the scatter.
Block: TypeAlias = tuple[Pool, ...]


def read(pools: Sequence[Pool], pages: Int[Array, " table_width"], start: Int[Array, ""], size: int) -> Block:
    slots = slots_of(pools[0], pages, start + jnp.arange(size, dtype=jnp.int32))
    return tuple(take_slots(pool, slots) for pool in pools)


def write(
    pools: Sequence[Pool],
    pages: Int[Array, " table_width"],
    start: Int[Array, ""],
    block: Block,
    kept: Int[Array, " 2"],
) -> tuple[Pool, ...]:
    """Writes those of the block's tokens whose positions are in the range `kept`."""
    positions = start + jnp.arange(len(block[0].pages) // pools[0].kv_heads, dtype=jnp.int32)
    is_kept = (kept[0] <= positions) & (positions < kept[1])
    slots = slots_of(pools[0], pages, jnp.where(is_kept, positions, len(pages) * pools[0].page_size))

    def scatter(leaf: Array, new: Array) -> Array:
        return leaf.reshape(-1, leaf.shape[-1]).at[slots].set(new, mode="drop").reshape(leaf.shape)

    return jax.tree.map(scatter, tuple(pools), block)


def slots_of(
    pool: Pool, pages: Int[Array, " table_width"], positions: Int[Array, " tokens"]
) -> Int[Array, " slots"]:
    """Returns where the tokens lie in `by_slot(pool)`. One that has no page lies past the end."""
    entries, within = jnp.divmod(positions[:, None], pool.page_size)
    page = jnp.take(pages, entries, mode="fill", fill_value=NO_PAGE)
    page, heads = jnp.where(page < 0, pool.num_pages, page), jnp.arange(pool.kv_heads, dtype=jnp.int32)
    return ((page * pool.kv_heads + heads[None]) * pool.page_size + within).ravel()
