"""Pallas Triton kernels. A program takes one tile of query rows, for one KV head, over one split of the keys.

No load is masked. An index outside the keys that the tile sees is clamped to one inside them and its score is
masked, so a stale NaN is never read. In prefill, a block that every live row sees whole needs neither.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from specjax_kernels.blockwise import Reduce
from specjax_kernels.gpu.work import Work
from specjax_kernels.log_weights import log_weights
from specjax_kernels.rows import Rows
from specjax_kernels.softmax import Scales, Softmax, base_2_scores, compute_dtype, probabilities
from specjax_kernels.tiles import KeyRange, Request, ceil_div

Ref: TypeAlias = Any
# A function from a block's index to its tokens' slots in the pool, and their positions if they need a mask.
Locate: TypeAlias = Callable[[Int[Array, ""]], tuple[Int[Array, " block"], Int[Array, " block"] | None]]

KEY, VALUE = 0, 1  # the order of a token's two scales
LEAST_COLUMNS = 16  # of a product on the tensor cores


class Plan(NamedTuple):
    """The static sizes of one launch, on a grid of (tiles, kv_heads, items)."""

    kv_heads: int
    group: int
    width: int
    window: int | None
    page_size: int
    tile: int  # query rows
    tiles: int
    block: int  # keys
    splits: int  # the most for one request
    items: int  # of work
    warps: int
    stages: int
    summed: int = 1  # keys in each log weight, if those are stored


class Common(NamedTuple):
    """What every kernel is given."""

    q: Ref  # [tokens * heads, dim]
    pages: Ref  # with one row for each slot
    scales: Ref | None
    lengths: Ref
    starts: Ref
    counts: Ref
    offsets: Ref | None
    fair_share: Ref  # blocks for each core, if the whole batch's keys were shared out evenly
    work: Work | None  # None if there are items enough for every request to have all its splits

    def scales_of(self, slots: Int[Array, " block"], half: int) -> Scales:
        return None if self.scales is None else self.scales[slots, half][None]


class Item(NamedTuple):
    """The work of one program."""

    request: Int[Array, ""]
    split: Int[Array, ""]
    splits: Int[Array, ""]  # of this request


class Tile(NamedTuple):
    """The query rows of one program."""

    item: Item
    queries: Float[Array, "tile dim"]
    places: Int[Array, " tile"]  # where each row lies in `Common.q`; with offsets, past its end if it is dead
    visible: KeyRange  # for each row
    keys: KeyRange  # for all the rows together
    shared: KeyRange  # what every live row sees

    def scores(self, given: Common, slots: Array, positions: Array | None) -> Float[Array, "tile block"]:
        dim = self.queries.shape[1]
        keys, scales = given.pages[slots, :dim], given.scales_of(slots, KEY)
        visible = None if positions is None else self.visible.holds(positions[None])
        return base_2_scores(self.queries, keys, scales, visible, dim)


def is_addressable(pages: Array | Ref) -> bool:
    """Whether the kernels reach all of these pages, with no offset and no slot that wraps.

    Pallas counts a signed offset in elements, and widens it to 64 bits only for an array of over 2**32 bytes.
    That leaves out int8 pages of 2 to 4 GiB.
    """
    offsets_fit = pages.size <= 2**31 or pages.size * pages.dtype.itemsize > 2**32
    return offsets_fit and pages.size // pages.shape[-1] <= 2**31


def own_item(plan: Plan, given: Common) -> Item:
    """An item that is left over is a split past the last request's last, which has no keys."""
    index, work = pl.program_id(2), given.work
    if work is None:
        splits = jnp.int32(plan.splits)
        return Item(lax.div(index, splits), lax.rem(index, splits), splits)
    request = work.requests[index]
    return Item(request, index - work.firsts[request], work.splits[request])


def load_request(plan: Plan, given: Common | Rows, request: Int[Array, ""]) -> Request:
    length, start, count = (ref[request] for ref in (given.lengths, given.starts, given.counts))
    return Request(length, start, count, plan.group, plan.window)


def place_rows(plan: Plan, given: Common | Rows, request: Int[Array, ""], end: int) -> Callable[[Array], Array]:
    """A function from this program's query rows to their places in `Common.q`, of which there are `end`."""
    head, group, tokens = pl.program_id(1), jnp.int32(plan.group), end // (plan.kv_heads * plan.group)

    def places(rows: Int[Array, "*rows"]) -> Int[Array, "*rows"]:
        query = lax.div(rows, group)
        if given.offsets is None:
            token = request * plan.width + jnp.minimum(query, plan.width - 1)
        else:
            live = query < jnp.minimum(given.counts[request], plan.width)
            token = jnp.where(live, jnp.clip(given.offsets[request] + query, 0, tokens), tokens)
        return (token * plan.kv_heads + head) * group + lax.rem(rows, group)

    return places


def load_tile(plan: Plan, given: Common) -> Tile:
    if not is_addressable(given.pages):
        raise ValueError(
            f"the GPU kernels cannot address {given.pages.size:,} values of {given.pages.dtype} in one layer's "
            "pool; lower the KV budget until it has at most 2**31"
        )
    tile, item = pl.program_id(0), own_item(plan, given)
    rows, request = tile * plan.tile + jnp.arange(plan.tile), load_request(plan, given, item.request)
    places = place_rows(plan, given, item.request, given.q.shape[0])(rows)
    queries = given.q[places if given.offsets is None else jnp.minimum(places, given.q.shape[0] - 1), :]
    (first, end), keys = request.seen_by_row(rows), request.seen_by_tile(tile, plan.tile)
    queries = queries.astype(compute_dtype(given.pages.dtype))
    visible = KeyRange(None if first is None else first[:, None], end[:, None])
    return Tile(item, queries, places, visible, keys, request.seen_by_all(tile, plan.tile))


def own_blocks(plan: Plan, given: Common, item: Item, keys: KeyRange) -> tuple[Array, Array]:
    """The range of blocks of this program's split. It may be empty."""
    blocks, split = keys.blocks(plan.block), item.split
    span = jnp.maximum(ceil_div(blocks, item.splits), given.fair_share[0])
    first, last = jnp.minimum(split * span, blocks), jnp.minimum((split + 1) * span, blocks)
    return keys.block(first, plan.block), keys.block(last, plan.block)


def through_table(plan: Plan, table: Ref, tile: Tile, masked: bool = True) -> Locate:
    head, page_size, keys = pl.program_id(1), jnp.int32(plan.page_size), tile.keys

    def locate(index: Int[Array, ""]) -> tuple[Array, Array | None]:
        live = positions = index * plan.block + jnp.arange(plan.block)
        if masked:
            live = jnp.minimum(live if keys.first is None else jnp.maximum(live, keys.first), keys.end - 1)
        # A block that lies inside one page needs only one lookup in the table.
        entry = lax.div(index * plan.block if plan.page_size % plan.block == 0 else live, page_size)
        page = table[tile.item.request, entry]
        return (page * plan.kv_heads + head) * page_size + lax.rem(
            live, page_size
        ), positions if masked else None

    return locate


def store_weights(plan: Plan, tile: Tile, index: Int[Array, ""], logs: Array, weights: Ref) -> None:
    """Stores one block's log weights, for the live rows."""
    places, within, count = tile.places[:, None], jnp.arange(logs.shape[1])[None], plan.block // plan.summed
    columns = index * count + within
    wanted = (places < weights.shape[0]) & (within < count) & (columns < weights.shape[1])
    triton.store(weights.at[places, columns], logs, mask=wanted)


def attend(
    plan: Plan,
    given: Common,
    tile: Tile,
    keys: KeyRange,
    locate: Locate,
    unmasked: Locate | None,
    out: Ref,
    logsumexp: Ref,
    weights: Ref | None = None,
) -> None:
    """Without offsets, `out` and `logsumexp` are this tile's. With them, each split's are like `given.q`.

    They then have one more token at the end, which takes the results of dead rows. Only with offsets may
    there be `weights`, which takes a row of log weights for each row of `given.q`.

    With `unmasked`, the blocks inside `tile.shared` take a loop of their own, before those at its two edges.
    """
    dim, item = tile.queries.shape[1], tile.item

    def add_block(locate: Locate, index: Int[Array, ""], softmax: Softmax) -> Softmax:
        slots, positions = locate(index)
        scores = tile.scores(given, slots, positions)
        softmax = softmax.add(scores, given.pages[slots, dim:], given.scales_of(slots, VALUE))
        if weights is not None:
            columns = max(LEAST_COLUMNS, plan.block // plan.summed)
            logs = log_weights(scores, softmax.top, plan.summed, columns, given.pages.dtype)
            store_weights(plan, tile, index, logs, weights)
        return softmax

    (first, end), softmax = own_blocks(plan, given, item, keys), Softmax.empty(plan.tile, dim)
    if unmasked is None:
        softmax = lax.fori_loop(first, end, functools.partial(add_block, locate), softmax)
    else:
        inner, inner_end = tile.shared.whole_blocks(plan.block, first, end)
        skipped = inner_end - inner

        def add_edge(index: Int[Array, ""], softmax: Softmax) -> Softmax:
            return add_block(locate, jnp.where(index < inner, index, index + skipped), softmax)

        softmax = lax.fori_loop(inner, inner_end, functools.partial(add_block, unmasked), softmax)
        softmax = lax.fori_loop(first, end - skipped, add_edge, softmax.only(tile.visible.end > 0))
    result, total = softmax.finish()
    if given.offsets is None:
        out[...], logsumexp[...] = result, total.max(1)
        return

    # Most tiles of a short request have only dead rows.
    @pl.when((tile.places.min() < given.q.shape[0]) & (item.split < item.splits))
    def store() -> None:
        out[item.split, tile.places, :], logsumexp[item.split, tile.places] = result, total.max(1)


def paged_kernel(plan: Plan, given: Common, table: Ref, *results: Ref) -> None:
    tile = load_tile(plan, given)
    # One tile is bound by memory, so masks cost it nothing, and a second loop would drain its pipeline.
    unmasked = through_table(plan, table, tile, masked=False) if plan.tiles > 1 else None
    attend(plan, given, tile, tile.keys, through_table(plan, table, tile), unmasked, *results)


def selected_kernel(plan: Plan, given: Common, slots: Ref, positions: Ref, ends: Ref, *results: Ref) -> None:
    tile, head = load_tile(plan, given), pl.program_id(1)

    def locate(index: Int[Array, ""]) -> tuple[Array, Array]:
        block = tile.item.request, head, pl.ds(index * plan.block, plan.block)
        return slots[block], positions[block]

    entries = KeyRange(None, jnp.where(tile.keys.end > 0, ends[tile.item.request], 0))
    attend(plan, given, tile, entries, locate, None, *results)


def scores_kernel(reduce: Reduce, plan: Plan, given: Common, table: Ref, logsumexp: Ref, out: Ref) -> None:
    """Writes the scores of the blocks that its tile sees, and leaves the rest of `out` undefined."""
    tile = load_tile(plan, given)
    request, locate = tile.item.request, through_table(plan, table, tile)
    totals = logsumexp[request, :][:, None]

    @pl.loop(*own_blocks(plan, given, tile.item, tile.keys))
    def score_block(index: Int[Array, ""]) -> None:
        scores = tile.scores(given, *locate(index))
        out[request, pl.ds(index * plan.block, plan.block)] = reduce(probabilities(scores, totals), 0)
