"""Pallas Triton kernels. A program takes one tile of query rows, for one KV head, over one split of the keys.

No load is masked. An index past the live keys is clamped to a live one and its score masked, so a stale NaN is
never read.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from specjax_kernels.reference import Reduce
from specjax_kernels.softmax import Softmax, base_2_scores, probabilities
from specjax_kernels.tiles import row_limits, share_of_blocks, tile_limit

Ref: TypeAlias = Any
# From a block's index to its tokens' rows in the flat pool, and their positions.
Locate: TypeAlias = Callable[[Int[Array, ""]], tuple[Int[Array, " block"], Int[Array, " block"]]]


class Plan(NamedTuple):
    """The static sizes of one launch, on a grid of (tiles * splits, kv_heads, batch)."""

    kv_heads: int
    group: int
    page_size: int
    tile: int  # query rows
    tiles: int
    block: int  # keys
    splits: int
    warps: int
    stages: int

    def tile_and_split(self, program: Int[Array, ""]) -> tuple[Array, Array]:
        return lax.div(program, jnp.int32(self.splits)), lax.rem(program, jnp.int32(self.splits))


def limits(plan: Plan, rows: tuple[Ref, Ref, Ref]) -> tuple[Int[Array, "tile 1"], Int[Array, ""]]:
    """The position before which each row of this program sees keys, and the largest of them."""
    tile, _ = plan.tile_and_split(pl.program_id(0))
    row = [ref[pl.program_id(2)] for ref in rows]
    each = row_limits(tile * plan.tile + jnp.arange(plan.tile), plan.group, *row)
    return each[:, None], tile_limit(tile, plan.tile, plan.group, *row)


def own_blocks(plan: Plan, keys: Int[Array, ""]) -> tuple[Array, Array]:
    return share_of_blocks(keys, plan.block, plan.tile_and_split(pl.program_id(0))[1], plan.splits)


def through_table(plan: Plan, table: Ref, keys: Int[Array, ""]) -> Locate:
    head, page_size = pl.program_id(1), jnp.int32(plan.page_size)

    def locate(index: Int[Array, ""]) -> tuple[Array, Array]:
        positions = index * plan.block + jnp.arange(plan.block)
        live = jnp.minimum(positions, keys - 1)
        # A block inside one page needs one lookup, not one a token.
        page = table[lax.div(index * plan.block if plan.page_size % plan.block == 0 else live, page_size)]
        return (page * plan.kv_heads + head) * page_size + lax.rem(live, page_size), positions

    return locate


def attend(
    plan: Plan, q: Ref, pool: Ref, locate: Locate, keys: Array, limit: Array, out: Ref, logsumexp: Ref
) -> None:
    queries, dim = q[...], q.shape[1]

    def add_block(index: Int[Array, ""], softmax: Softmax) -> Softmax:
        slots, positions = locate(index)
        scores = base_2_scores(queries, pool[slots, :dim], positions[None] < limit, dim)
        return softmax.add(scores, pool[slots, dim:])

    result, total = lax.fori_loop(*own_blocks(plan, keys), add_block, Softmax.empty(plan.tile, dim)).finish()
    out[...], logsumexp[...] = result, total.max(1)


def paged_kernel(plan: Plan, q: Ref, pool: Ref, rows: tuple[Ref, Ref, Ref], table: Ref, *results: Ref) -> None:
    limit, keys = limits(plan, rows)
    attend(plan, q, pool, through_table(plan, table, keys), keys, limit, *results)


def selected_kernel(
    plan: Plan, q: Ref, pool: Ref, rows: tuple[Ref, Ref, Ref], slots: Ref, positions: Ref, live: Ref, *results: Ref
) -> None:
    def locate(index: Int[Array, ""]) -> tuple[Array, Array]:
        block = pl.ds(index * plan.block, plan.block)
        return slots[block], positions[block]

    limit, keys = limits(plan, rows)
    attend(plan, q, pool, locate, jnp.where(keys > 0, live[pl.program_id(2)], 0), limit, *results)


def scores_kernel(
    reduce: Reduce, plan: Plan, q: Ref, pool: Ref, rows: tuple[Ref, Ref, Ref], table: Ref, logsumexp: Ref, out: Ref
) -> None:
    """Writes only the blocks that its tile sees."""
    limit, keys = limits(plan, rows)
    queries, totals, dim, locate = q[...], logsumexp[...][:, None], q.shape[1], through_table(plan, table, keys)

    @pl.loop(*own_blocks(plan, keys))
    def _(index: Int[Array, ""]) -> None:
        slots, positions = locate(index)
        scores = base_2_scores(queries, pool[slots, :dim], positions[None] < limit, dim)
        out[pl.ds(index * plan.block, plan.block)] = reduce(probabilities(scores, totals), 0)
