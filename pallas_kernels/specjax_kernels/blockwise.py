"""Paged attention in plain XLA. It loops over blocks of keys, so its work follows the rows' lengths."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax_kernels.dense import RowQueries, Tokens, Visible, attend_block, masked_scores
from specjax_kernels.pages import Pool, Selection, dequantize, locate_selected, take_slots
from specjax_kernels.partial import Partial, empty_partial, merge
from specjax_kernels.rows import Rows, window_start
from specjax_kernels.window import trim_rows, untrim_scores

Reduce: TypeAlias = Callable[..., Array]  # jnp.sum or jnp.max
Carry = TypeVar("Carry")

KEYS_PER_BLOCK = 512


def attend_pages(q: RowQueries, pool: Pool, rows: Rows, window: int | None) -> Partial:
    def add(so_far: Partial, first: Array, tokens: Tokens, visible: Visible) -> Partial:
        return merge(so_far, attend_block(q, tokens, visible))

    return fold_blocks(add, empty_partial(q.shape), pool, trim_rows(rows, window, pool.page_size), window)


def attend_tokens(q: RowQueries, pool: Pool, rows: Rows, selected: Selection, window: int | None) -> Partial:
    slots, positions = locate_selected(pool, rows, selected, window)
    return attend_block(q, dequantize(take_slots(pool, slots)), visible_keys(rows, positions, window))


def score_pages(
    q: RowQueries,
    pool: Pool,
    rows: Rows,
    logsumexp: Float[Array, "batch width heads"],
    reduce: Reduce,
    window: int | None,
) -> Float[Array, "batch kv_heads context"]:
    totals = logsumexp.reshape(rows.batch, rows.width, pool.kv_heads, -1, 1).swapaxes(1, 2)

    def add(scores: Array, first: Array, tokens: Tokens, visible: Visible) -> Array:
        gaps = masked_scores(q, tokens, visible) - jnp.where(totals == -jnp.inf, 0.0, totals)
        return lax.dynamic_update_slice_in_dim(scores, reduce(jnp.exp(gaps), (2, 3)), first, axis=2)

    trimmed = trim_rows(rows, window, pool.page_size)
    context, block = trimmed.table.shape[1] * pool.page_size, block_size(pool, trimmed)
    zeros = jnp.zeros((rows.batch, pool.kv_heads, context + -context % block), jnp.float32)
    scores = fold_blocks(add, zeros, pool, trimmed, window)[..., :context]
    return untrim_scores(scores, rows, window, pool.page_size)


def key_limits(rows: Rows) -> Int[Array, "batch width"]:
    """The position before which each query sees keys."""
    return jnp.where(rows.live, jnp.minimum(rows.positions + 1, rows.lengths[:, None]), 0)


def visible_keys(rows: Rows, positions: Int[Array, "#batch #kv_heads keys"], window: int | None) -> Visible:
    """Which queries see the keys at these positions."""
    keys = positions[:, :, None]
    visible = keys < key_limits(rows)[:, None, :, None]
    if window is None:
        return visible
    return visible & (keys >= window_start(rows.positions, window)[:, None, :, None])


def block_size(pool: Pool, rows: Rows) -> int:
    return pool.page_size * min(max(1, KEYS_PER_BLOCK // pool.page_size), rows.table.shape[1])


def fold_blocks(
    add: Callable[[Carry, Int[Array, ""], Tokens, Visible], Carry],
    start: Carry,
    pool: Pool,
    rows: Rows,
    window: int | None,
) -> Carry:
    """Calls `add(carry, first position, tokens, visible)` on each block, up to the last that a query sees."""
    block = block_size(pool, rows)

    def one_block(index: Int[Array, ""], carry: Carry) -> Carry:
        entries = index * (block // pool.page_size) + jnp.arange(block // pool.page_size)
        table = jnp.take(rows.table, entries, axis=1, mode="clip")
        pages = dequantize(jax.tree.map(lambda leaf: jnp.take(leaf, table, axis=0, mode="clip"), pool))
        tokens = pages.swapaxes(1, 2).reshape(rows.batch, pool.kv_heads, block, -1)
        positions = index * block + jnp.arange(block)
        return add(carry, index * block, tokens, visible_keys(rows, positions[None, None], window))

    return lax.fori_loop(0, (key_limits(rows).max() + block - 1) // block, one_block, start)
