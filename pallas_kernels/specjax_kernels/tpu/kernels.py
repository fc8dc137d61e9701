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

from specjax_kernels.blockwise import Reduce
from specjax_kernels.log_weights import log_weights
from specjax_kernels.softmax import Scales, Softmax, base_2_scores, probabilities
from specjax_kernels.tiles import KeyRange, Request, ceil_div

Ref: TypeAlias = Any


class Plan(NamedTuple):
    """The static sizes of one launch, on a grid of (splits, batch, tiles)."""

    dim: int
    group: int
    window: int | None
    tile: int  # query rows
    tiles: int
    block: int  # keys, in whole pages
    splits: int
    summed: int = 1  # keys in each log weight, if those are stored

    @property
    def lanes(self) -> int:
        """The channels that a query multiplies.

        Vector memory is cut in runs of 128, so a query of 64 is padded with zeros and meets the value too.
        """
        return max(self.dim, 128)


class Scalars(NamedTuple):
    """The fields of `Rows` in scalar memory, with the table made flat."""

    table: Ref
    lengths: Ref
    starts: Ref
    counts: Ref
    stored: Ref  # how many tokens each row has in the pool, which is not its length if they were gathered


class Source(NamedTuple):
    """The KV in HBM."""

    pages: Ref
    scales: Ref | None  # [batch, blocks, kv_heads, 2, block], in the order of each row's table


class Buffers(NamedTuple):
    """Room in vector memory for two blocks, with a semaphore for each."""

    tokens: Ref
    scales: Ref | None
    arrived: Ref


class Weights(NamedTuple):
    """The log weights on their way out. Several heads share a pack's lanes, since a DMA takes runs of 128."""

    stored: Ref  # [blocks, batch, packs, rows, lanes], in HBM
    buffers: Ref  # for two blocks of this tile
    sent: Ref

    def copy(self, index: Int[Array, ""]) -> Any:
        tile = self.buffers.shape[2]
        rows = pl.ds(pl.multiple_of(pl.program_id(2) * tile, tile), tile)
        place = self.stored.at[index, pl.program_id(1), :, rows]
        return pltpu.make_async_copy(self.buffers.at[index & 1], place, self.sent.at[index & 1])

    def wait(self, index: Int[Array, ""], first: Int[Array, ""]) -> None:
        pl.when(index >= first)(lambda: self.copy(index).wait())

    def put(self, index: Int[Array, ""], head: Int[Array, ""], logs: Array, columns: int) -> None:
        heads = jnp.int32(logs.shape[1] // columns)
        pack, first = self.buffers.at[index & 1, lax.div(head, heads)], lax.rem(head, heads) * columns
        # The later heads' lanes are filled too, so that none is left undefined.
        pack[...] = jnp.where(lax.broadcasted_iota(jnp.int32, logs.shape, 1) >= first, logs, pack[...])


class Block(NamedTuple):
    """One KV head's part of a block, in vector memory."""

    number: Int[Array, ""]  # among the row's blocks
    head: Int[Array, ""]
    tokens: Ref
    key_scales: Scales
    value_scales: Scales


def seen_keys(plan: Plan, scalars: Scalars) -> tuple[KeyRange, KeyRange]:
    """The keys that each of this program's rows sees, and those that any of them sees."""
    at, tile = pl.program_id(1), pl.program_id(2)
    request = Request(scalars.lengths[at], scalars.starts[at], scalars.counts[at], plan.group, plan.window)
    each = request.seen_by_row(tile * plan.tile + lax.broadcasted_iota(jnp.int32, (plan.tile, 1), 0))
    return each, request.seen_by_tile(tile, plan.tile)


def block_positions(plan: Plan, index: Int[Array, ""]) -> Int[Array, "1 block"]:
    return index * plan.block + lax.broadcasted_iota(jnp.int32, (1, plan.block), 1)


def for_each_block(
    scalars: Scalars,
    source: Source,
    buffers: Buffers,
    keys: KeyRange,
    blocks: tuple[Array, Array],
    use: Callable[[Block], None],
) -> None:
    """Calls `use` for each KV head of each block in a range. Every value that it is given is finite."""
    first, last = blocks
    _, kv_heads, block, lanes = buffers.tokens.shape
    page_size, request = source.pages.shape[2], pl.program_id(1)
    table_row = request * (scalars.table.shape[0] // scalars.lengths.shape[0])

    def copy_pages(index: Int[Array, ""], action: Callable[[Any], None]) -> None:
        def copy(origin: Ref, buffer: Ref, side: Int[Array, ""]) -> None:
            action(pltpu.make_async_copy(origin, buffer, buffers.arrived.at[side]))

        @pl.loop(0, ceil_div(jnp.minimum(keys.end - index * block, block), page_size))
        def each_page(entry: Int[Array, ""]) -> None:
            page, side = scalars.table[table_row + index * (block // page_size) + entry], index & 1
            place = pl.ds(pl.multiple_of(entry * page_size, page_size), page_size)
            copy(source.pages.at[page, :, :, :lanes], buffers.tokens.at[side, :, place], side)

        if source.scales is not None and buffers.scales is not None:
            copy(source.scales.at[request, index], buffers.scales.at[index & 1], index & 1)

    def start_fetching(index: Int[Array, ""]) -> None:
        pl.when(index < last)(lambda: copy_pages(index, lambda copy: copy.start()))

    start_fetching(first)

    @pl.loop(first, last)
    def each_block(index: Int[Array, ""]) -> None:
        start_fetching(index + 1)
        copy_pages(index, lambda copy: copy.wait())

        @pl.loop(0, kv_heads)
        def each_head(head: Int[Array, ""]) -> None:
            tokens = buffers.tokens.at[index & 1, head]
            if buffers.scales is None:
                clear_outside(keys, index, tokens)
                use(Block(index, head, tokens, None, None))
            else:  # An int8 is never NaN, but a stale scale may be.
                scales = buffers.scales.at[index & 1, head]
                inside = keys.holds(index * block + lax.broadcasted_iota(jnp.int32, (1, block), 1))
                use(Block(index, head, tokens, scales[:1], jnp.where(inside, scales[1:], 0.0)))


def clear_outside(keys: KeyRange, index: Int[Array, ""], tokens: Ref) -> None:
    """Zeroes a block's tokens that lie outside the range, because zero times a stale NaN is NaN."""
    block = tokens.shape[0]
    overhangs = (index + 1) * block > keys.end

    @pl.when(overhangs if keys.first is None else overhangs | (index * block < keys.first))
    def clear() -> None:
        inside = keys.holds(index * block + lax.broadcasted_iota(jnp.int32, tokens.shape, 0))
        tokens[...] = jnp.where(inside, tokens[...].astype(jnp.float32), 0.0).astype(tokens.dtype)


def attention_kernel(
    plan: Plan,
    scalars: Scalars,
    q: Ref,
    source: Source,
    positions: Ref | None,
    out: Ref,
    logsumexp: Ref,
    buffers: Buffers,
    running: Softmax,
    weights: Weights | None = None,
) -> None:
    """With `positions`, the pool holds gathered tokens, and a token's place in it is not its position."""
    visible, keys = seen_keys(plan, scalars)
    if positions is not None:
        keys = KeyRange(None, jnp.where(keys.end > 0, scalars.stored[pl.program_id(1)], 0))

    def load(head: Int[Array, ""]) -> Softmax:
        return Softmax(*(ref[head] for ref in running))

    def store(head: Int[Array, ""], softmax: Softmax) -> None:
        for ref, value in zip(running, softmax, strict=True):
            ref[head] = value

    def add_block(block: Block) -> None:
        index, head, tokens, key_scales, value_scales = block
        at = block_positions(plan, index) if positions is None else positions[head, pl.ds(index, 1)]
        scores = base_2_scores(q[head], tokens[:, : plan.lanes], key_scales, visible.holds(at), plan.dim)
        softmax = load(head).add(scores, tokens[:, 2 * plan.dim - plan.lanes :], value_scales)
        store(head, softmax)
        if weights is not None:
            logs = log_weights(scores, softmax.top, plan.summed, weights.buffers.shape[3], tokens.dtype)
            pl.when(head == 0)(lambda: weights.wait(index - 2, first))
            weights.put(index, head, logs, plan.block // plan.summed)
            pl.when(head == q.shape[0] - 1)(lambda: weights.copy(index).start())

    def finish(head: Int[Array, ""]) -> None:
        out[head], logsumexp[head] = load(head).finish()

    each_head = pl.loop(0, q.shape[0])
    each_head(lambda head: store(head, Softmax.empty(plan.tile, plan.lanes)))
    # The splits share out the blocks that are seen, and not all those that the table has room for.
    shares = (ceil_div(keys.blocks(plan.block) * (pl.program_id(0) + i), plan.splits) for i in (0, 1))
    first, last = (keys.block(share, plan.block) for share in shares)
    for_each_block(scalars, source, buffers, keys, (first, last), add_block)
    each_head(finish)
    if weights is not None:
        weights.wait(last - 2, first)
        weights.wait(last - 1, first)


def scoring_kernel(plan: Plan, *refs: Ref) -> None:
    """`attention_kernel` with one more result, and scratch to send it from."""
    scalars, q, source, _, out, logsumexp, stored, buffers, running, *sending = refs
    attention_kernel(
        plan, scalars, q, source, None, out, logsumexp, buffers, running, Weights(stored, *sending)
    )


def scores_kernel(
    reduce: Reduce,
    plan: Plan,
    scalars: Scalars,
    q: Ref,
    source: Source,
    logsumexp: Ref,
    out: Ref,
    buffers: Buffers,
) -> None:
    """Here a split is a fixed run of blocks, so that its scores fit in vector memory."""
    visible, keys = seen_keys(plan, scalars)
    first = pl.program_id(0) * out.shape[1]

    def score_block(block: Block) -> None:
        index, head, tokens, key_scales, _ = block
        scores = base_2_scores(
            q[head], tokens[...], key_scales, visible.holds(block_positions(plan, index)), plan.dim
        )
        out[head, pl.ds(index - first, 1)] = reduce(probabilities(scores, logsumexp[head]), 0, keepdims=True)

    out[...] = jnp.zeros(out.shape, out.dtype)
    last = jnp.minimum(first + out.shape[1], ceil_div(keys.end, plan.block))
    for_each_block(scalars, source, buffers, keys, (first, last), score_block)
