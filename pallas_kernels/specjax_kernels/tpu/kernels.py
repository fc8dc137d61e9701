"""Pallas TPU kernels. A program takes one tile of query rows, for all KV heads, over one split of the keys.

The pool stays in HBM. Live pages are copied a block at a time into one of two buffers, while the other is used.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from specjax_kernels.reference import Reduce
from specjax_kernels.softmax import Softmax, base_2_scores, probabilities
from specjax_kernels.tiles import ceil_div, row_limits, tile_limit

Ref: TypeAlias = Any


class Plan(NamedTuple):
    """The static sizes of one launch, on a grid of (splits, batch, tiles)."""

    dim: int
    group: int
    tile: int  # query rows
    tiles: int
    block: int  # keys, in whole pages
    splits: int

    @property
    def lanes(self) -> int:
        """A head of 64 is not sliced out of its token: the queries are zero over the value's half."""
        return max(self.dim, 128)


class Scalars(NamedTuple):
    """`Rows` in scalar memory, with a flat table; and how many keys to read, where that is not their length."""

    table: Ref
    lengths: Ref
    starts: Ref
    counts: Ref
    stored: Ref


def limits(plan: Plan, scalars: Scalars) -> tuple[Int[Array, "tile 1"], Int[Array, ""]]:
    """The position before which each row of this program sees keys, and the largest of them."""
    request, tile = pl.program_id(1), pl.program_id(2)
    row = scalars.lengths[request], scalars.starts[request], scalars.counts[request]
    each = row_limits(tile * plan.tile + lax.broadcasted_iota(jnp.int32, (plan.tile, 1), 0), plan.group, *row)
    return each, tile_limit(tile, plan.tile, plan.group, *row)


def block_positions(plan: Plan, index: Int[Array, ""]) -> Int[Array, "1 block"]:
    return index * plan.block + lax.broadcasted_iota(jnp.int32, (1, plan.block), 1)


def for_each_block(
    scalars: Scalars,
    pool: Ref,
    buffers: tuple[Ref, Ref],
    keys: Int[Array, ""],
    blocks: tuple[Array, Array],
    use: Callable[[Int[Array, ""], Int[Array, ""], Ref], None],
) -> None:
    """Calls `use(block index, head, tokens)`. Tokens past `keys` are zeros."""
    (buffer, arrived), (first, last) = buffers, blocks
    _, kv_heads, block, lanes = buffer.shape
    page_size = pool.shape[2]
    table_row = pl.program_id(1) * (scalars.table.shape[0] // scalars.lengths.shape[0])

    def copy_pages(index: Int[Array, ""], action: Callable[[Any], None]) -> None:
        @pl.loop(0, ceil_div(jnp.minimum(keys - index * block, block), page_size))
        def _(entry: Int[Array, ""]) -> None:
            page, side = scalars.table[table_row + index * (block // page_size) + entry], index & 1
            place = pl.ds(pl.multiple_of(entry * page_size, page_size), page_size)
            action(
                pltpu.make_async_copy(pool.at[page, :, :, :lanes], buffer.at[side, :, place], arrived.at[side])
            )

    def start_fetching(index: Int[Array, ""]) -> None:
        pl.when(index < last)(lambda: copy_pages(index, lambda copy: copy.start()))

    start_fetching(first)

    @pl.loop(first, last)
    def each_block(index: Int[Array, ""]) -> None:
        start_fetching(index + 1)
        copy_pages(index, lambda copy: copy.wait())

        @pl.loop(0, kv_heads)
        def each_head(head: Int[Array, ""]) -> None:
            tokens = buffer.at[index & 1, head]

            @pl.when((index + 1) * block > keys)  # Zero times a stale NaN is NaN.
            def _() -> None:
                live = index * block + lax.broadcasted_iota(jnp.int32, tokens.shape, 0) < keys
                tokens[...] = jnp.where(live, tokens[...].astype(jnp.float32), 0.0).astype(tokens.dtype)

            use(index, head, tokens)


def attention_kernel(
    plan: Plan,
    scalars: Scalars,
    q: Ref,
    pool: Ref,
    positions: Ref | None,
    out: Ref,
    logsumexp: Ref,
    buffers: tuple[Ref, Ref],
    running: Softmax,
) -> None:
    """With `positions`, the pool holds gathered tokens, and a token's place in it is not its position."""
    limit, keys = limits(plan, scalars)
    if positions is not None:
        keys = jnp.where(keys > 0, scalars.stored[pl.program_id(1)], 0)

    def load(head: Int[Array, ""]) -> Softmax:
        return Softmax(*(ref[head] for ref in running))

    def store(head: Int[Array, ""], softmax: Softmax) -> None:
        for ref, value in zip(running, softmax, strict=True):
            ref[head] = value

    def add_block(index: Int[Array, ""], head: Int[Array, ""], tokens: Ref) -> None:
        at = block_positions(plan, index) if positions is None else positions[head, pl.ds(index, 1)]
        scores = base_2_scores(q[head], tokens[:, : plan.lanes], at < limit, plan.dim)
        store(head, load(head).add(scores, tokens[:, 2 * plan.dim - plan.lanes :]))

    def finish(head: Int[Array, ""]) -> None:
        out[head], logsumexp[head] = load(head).finish()

    each_head = pl.loop(0, q.shape[0])
    each_head(lambda head: store(head, Softmax.empty(plan.tile, plan.lanes)))
    # The live keys are shared out, not the capacity.
    first, last = (ceil_div(ceil_div(keys, plan.block) * (pl.program_id(0) + i), plan.splits) for i in (0, 1))
    for_each_block(scalars, pool, buffers, keys, (first, last), add_block)
    each_head(finish)


def scores_kernel(
    reduce: Reduce,
    plan: Plan,
    scalars: Scalars,
    q: Ref,
    pool: Ref,
    logsumexp: Ref,
    out: Ref,
    buffers: tuple[Ref, Ref],
) -> None:
    """Here a split is a fixed run of blocks, so that its scores fit in vector memory."""
    limit, keys = limits(plan, scalars)
    first = pl.program_id(0) * out.shape[1]

    def score_block(index: Int[Array, ""], head: Int[Array, ""], tokens: Ref) -> None:
        scores = base_2_scores(q[head], tokens[...], block_positions(plan, index) < limit, plan.dim)
        out[head, pl.ds(index - first, 1)] = reduce(probabilities(scores, logsumexp[head]), 0, keepdims=True)

    out[...] = jnp.zeros(out.shape, out.dtype)
    last = jnp.minimum(first + out.shape[1], ceil_div(keys, plan.block))
    for_each_block(scalars, pool, buffers, keys, (first, last), score_block)
