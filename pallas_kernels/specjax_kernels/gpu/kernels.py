"""Pallas Triton kernels. A program takes one tile of query rows, for one KV head, over one split of the keys.

No load is masked. An index past the live keys is clamped to a live one and its score masked, so a stale NaN is
never read.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from specjax_kernels.reference import Reduce
from specjax_kernels.softmax import Softmax, base_2_scores, probabilities
from specjax_kernels.tiles import ceil_div, row_limits, tile_limit

Ref: TypeAlias = Any
# From a block's index to its tokens' rows in the flat pool, and their positions.
Locate: TypeAlias = Callable[[Int[Array, ""]], tuple[Int[Array, " block"], Int[Array, " block"]]]


class Plan(NamedTuple):
    """The static sizes of one launch, on a grid of (tiles * splits, kv_heads, batch)."""

    kv_heads: int
    group: int
    width: int
    page_size: int
    tile: int  # query rows
    tiles: int
    block: int  # keys
    splits: int
    warps: int
    stages: int

    def tile_and_split(self, program: Int[Array, ""]) -> tuple[Array, Array]:
        return lax.div(program, jnp.int32(self.splits)), lax.rem(program, jnp.int32(self.splits))


class Common(NamedTuple):
    """What every kernel is given."""

    q: Ref  # one request's queries, [width * heads, dim]
    pool: Ref  # flat, a row a token
    lengths: Ref
    starts: Ref
    counts: Ref
    fair_share: Ref  # blocks for each core, if the whole batch's keys were shared out evenly


def load_tile(
    plan: Plan, given: Common
) -> tuple[Float[Array, "tile dim"], Int[Array, "tile 1"], Int[Array, ""]]:
    """This program's queries, the position before which each sees keys, and the largest such position."""
    tile, _ = plan.tile_and_split(pl.program_id(0))
    rows, group = tile * plan.tile + jnp.arange(plan.tile), jnp.int32(plan.group)
    query = jnp.minimum(lax.div(rows, group), plan.width - 1)
    queries = given.q[(query * plan.kv_heads + pl.program_id(1)) * group + lax.rem(rows, group), :]
    request = [ref[pl.program_id(2)] for ref in (given.lengths, given.starts, given.counts)]
    limit, keys = row_limits(rows, plan.group, *request), tile_limit(tile, plan.tile, plan.group, *request)
    return queries.astype(given.pool.dtype), limit[:, None], keys


def own_blocks(plan: Plan, given: Common, keys: Int[Array, ""]) -> tuple[Array, Array]:
    """A request uses only as many splits as its part of the batch's work calls for."""
    blocks, (_, split) = ceil_div(keys, plan.block), plan.tile_and_split(pl.program_id(0))
    span = jnp.maximum(ceil_div(blocks, plan.splits), given.fair_share[0])
    return jnp.minimum(split * span, blocks), jnp.minimum((split + 1) * span, blocks)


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
    plan: Plan,
    given: Common,
    queries: Array,
    limit: Array,
    keys: Array,
    locate: Locate,
    out: Ref,
    logsumexp: Ref,
) -> None:
    dim = queries.shape[1]

    def add_block(index: Int[Array, ""], softmax: Softmax) -> Softmax:
        slots, positions = locate(index)
        scores = base_2_scores(queries, given.pool[slots, :dim], positions[None] < limit, dim)
        return softmax.add(scores, given.pool[slots, dim:])

    softmax = lax.fori_loop(*own_blocks(plan, given, keys), add_block, Softmax.empty(plan.tile, dim))
    result, total = softmax.finish()
    out[...], logsumexp[...] = result, total.max(1)


def paged_kernel(plan: Plan, given: Common, table: Ref, *results: Ref) -> None:
    queries, limit, keys = load_tile(plan, given)
    attend(plan, given, queries, limit, keys, through_table(plan, table, keys), *results)


def selected_kernel(plan: Plan, given: Common, slots: Ref, positions: Ref, ends: Ref, *results: Ref) -> None:
    def locate(index: Int[Array, ""]) -> tuple[Array, Array]:
        block = pl.ds(index * plan.block, plan.block)
        return slots[block], positions[block]

    queries, limit, keys = load_tile(plan, given)
    attend(plan, given, queries, limit, jnp.where(keys > 0, ends[pl.program_id(2)], 0), locate, *results)


def scores_kernel(reduce: Reduce, plan: Plan, given: Common, table: Ref, logsumexp: Ref, out: Ref) -> None:
    """Writes only the blocks that its tile sees."""
    queries, limit, keys = load_tile(plan, given)
    totals, dim, locate = logsumexp[...][:, None], queries.shape[1], through_table(plan, table, keys)

    @pl.loop(*own_blocks(plan, given, keys))
    def _(index: Int[Array, ""]) -> None:
        slots, positions = locate(index)
        scores = base_2_scores(queries, given.pool[slots, :dim], positions[None] < limit, dim)
        out[pl.ds(index * plan.block, plan.block)] = reduce(probabilities(scores, totals), 0)
