"""Keeps on the device the blocks of streamed history that draw the most attention, for a drafter to read.

A row's pinned pages begin with its first tokens. Once those are on the host, the pages are free to hold any
blocks of history, which differ by layer and KV head. Each verification refreshes them: as a half chunk passes
through the device it offers its best blocks, and after the layer the better ones take the places of the worse.
So XLA gathers nothing from the host, and the next drafts read what this round's queries chose.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.kv.history import Halves, History
from specjax.models.parallel import SHARDED
from specjax.models.transformer import Model
from specjax_kernels import Backend, Partial, Pool, Rows, Scoring

OFFERED, LEAST_OFFERED = 1 / 16, 4  # of a half chunk's blocks, in one round
DECAY = 0.7  # of a block's score, in each round that gives it no higher one


class TopBlocks(NamedTuple):
    """Which block of its row each place in a pinned page holds, and that block's running score.

    The cache holds them as `[kv_heads, layers, pages, places]`, and a layer sees `[batch, kv_heads, places]`.
    """

    ids: Int[Array, "..."]
    scores: Float[Array, "..."]

    @classmethod
    def allocate(cls, model: Model, pages: int, places: int) -> "TopBlocks":
        shape = model.parallel.heads()[1].size, model.config.num_layers, pages, places
        return model.parallel.per_device(
            lambda: cls(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32)), (), SHARDED
        )()

    def opened(self, table: Int[Array, "batch entries"], sealed: Bool[Array, "batch entries"]) -> "TopBlocks":
        """Notes that these pinned pages, which have just been `sealed`, still hold their own tokens."""
        heads, layers, pages, places = self.ids.shape
        own = jnp.arange(table.shape[1] * places, dtype=jnp.int32).reshape(-1, places)
        at, own = jnp.where(sealed, table, pages), jnp.broadcast_to(own, (heads, layers, *table.shape, places))
        return TopBlocks(
            self.ids.at[:, :, at].set(own, mode="drop"), self.scores.at[:, :, at].set(0, mode="drop")
        )

    def by_layer(self, table: Int[Array, "batch entries"]) -> list["TopBlocks"]:
        taken = (lax.collapse(jnp.take(leaf, table, 2, mode="clip"), 3).transpose(1, 2, 0, 3) for leaf in self)
        return list(map(TopBlocks, *taken))

    def updated(
        self,
        table: Int[Array, "batch entries"],
        sealed: Bool[Array, "batch entries"],
        layers: list["TopBlocks"],
    ) -> "TopBlocks":
        """Undoes `by_layer` for the `sealed` pages."""
        at = jnp.where(sealed, table, self.ids.shape[2])

        def put(leaf: Array, *new: Array) -> Array:
            by_page = jnp.stack(new).transpose(2, 0, 1, 3).reshape(*leaf.shape[:2], *table.shape, -1)
            return leaf.at[:, :, at].set(by_page, mode="drop")

        return jax.tree.map(put, self, *layers)


class Offers(NamedTuple):
    """What each of a pass's `Halves` left on the device as it passed through one layer."""

    held: Bool[Array, "halves kv_heads blocks"]  # Those that have a place already are not offered.
    scores: Float[Array, "halves kv_heads blocks"]
    picks: Int[Array, "halves kv_heads offered"]
    blocks: Pool  # with a page for each half chunk
    # Scores are shares of the keys so far. This is what those keys weigh, against the first that were read.
    weights: Float[Array, "batch kv_heads"]

    @classmethod
    def allocate(cls, history: History, halves: Halves, block: int) -> "Offers":
        shape = halves.most, history.halves.pages.shape[2]
        blocks = history.half_pages * history.page_size // block
        offered = min(blocks, max(LEAST_OFFERED, int(OFFERED * blocks)))
        return cls(
            jnp.zeros((*shape, blocks), jnp.bool_),
            jnp.zeros((*shape, blocks), jnp.float32),
            jnp.zeros((*shape, offered), jnp.int32),
            jax.tree.map(
                lambda leaf: jnp.zeros((*shape, offered * block, leaf.shape[-1]), leaf.dtype), history.halves
            ),
            jnp.ones((len(halves.order), shape[1]), jnp.float32),
        )

    @property
    def block(self) -> int:
        return self.blocks.page_size // self.picks.shape[-1]

    @property
    def share(self) -> float:
        """Returns how much of a half chunk is offered."""
        return self.picks.shape[-1] / self.scores.shape[-1]

    def locate(self, halves: Halves, ids: Int[Array, "batch kv_heads places"]) -> tuple[Array, Array, Array]:
        """Returns the index in `scores` of blocks of each row's history. Other blocks lie past its end."""
        half, within = jnp.divmod(ids, self.scores.shape[-1])
        at = jnp.take_along_axis(halves.order[:, None], half, 2, mode="clip")
        return at, jnp.arange(ids.shape[1])[None, :, None], within

    def begin(self, halves: Halves, top: TopBlocks, places: Int[Array, " batch"]) -> "Offers":
        """Starts a layer, in which each row's first `places` hold blocks of history."""
        at, *within = self.locate(halves, top.ids)
        at = jnp.where(jnp.arange(at.shape[-1])[None, None] < places[:, None, None], at, halves.most)
        held = jnp.zeros_like(self.held).at[at, *within].set(True, mode="drop")
        return self._replace(held=held, weights=jnp.ones_like(self.weights))

    def weighed(
        self, scores: Float[Array, "batch kv_heads blocks"], queries: Int[Array, " batch"]
    ) -> Float[Array, "batch kv_heads"]:
        """Returns the `weights` once the keys with these scores are added, on average over the `queries`."""
        share = scores.sum(-1) / queries.clip(1).astype(jnp.float32)[:, None]
        return self.weights / (1 - share).clip(1e-3)

    def take(
        self,
        backend: Backend,
        halves: Halves,
        first: Int[Array, ""],
        size: int,
        read: Callable[[Int[Array, "size kv_heads tokens"]], Pool],
        scores: Float[Array, "batch kv_heads blocks"],
        queries: Int[Array, " batch"],
    ) -> "Offers":
        """Takes the offers of `size` half chunks from `first` on. `read` gives the KV of tokens within each."""
        (_, heads, blocks), offered, before = self.scores.shape, self.picks.shape[-1], halves.before(first)
        rows, indices, held = (
            lax.dynamic_slice_in_dim(each, first, size) for each in (halves.rows, halves.indices, self.held)
        )
        weights = self.weighed(scores, queries)
        weights = jnp.where(before[:, None] > 0, weights, 1.0)
        scores = (scores * weights[..., None]).reshape(len(scores), heads, -1, blocks)
        scores = scores.at[rows, :, indices - before[rows]].get(mode="clip")
        scores = jnp.where(scores > 0, scores, 0.0)  # A rejected draft may have given NaN.
        picks = highest(backend, jnp.where(held, 0.0, scores), offered)
        scores, picks, taken = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, first, 0),
            (self.scores, self.picks, self.blocks),
            (scores, picks, read(tokens_of(picks, self.block))),
        )
        return Offers(self.held, scores, picks, taken, weights)


@jax.jit(static_argnames=("backend", "scoring"))
def refresh(
    backend: Backend,
    pool: Pool,
    rows: Rows,
    top: TopBlocks,
    places: Int[Array, " batch"],
    halves: Halves,
    offers: Offers,
    tail: Partial,
    scoring: Scoring,
) -> tuple[Pool, TopBlocks, Float[Array, "batch kv_heads blocks"]]:
    """Ends a layer, whose last keys were the `tail`. Returns the scores of all that is then on the device."""
    assert tail.scores is not None
    weights = offers.weighed(tail.scores, rows.counts * (tail.out.shape[1] // pool.kv_heads))
    pool, top, drawn = admit(backend, pool, rows, top, places, halves, offers, weights)
    every = jnp.arange(tail.scores.shape[-1])[None, None]
    later = every - (halves.before(halves.total) * offers.scores.shape[-1])[:, None, None]
    scores = jnp.where(later < 0, 0.0, jnp.take_along_axis(tail.scores, later, 2, mode="clip"))
    drawn = jnp.pad(drawn, ((0, 0), (0, 0), (0, every.size - drawn.shape[-1])))
    scores = jnp.where(every < places[:, None, None], drawn, scores)
    return pool, top, Scoring(jnp.sum, scoring.block // offers.block).pooled(scores)


def admit(
    backend: Backend,
    pool: Pool,
    rows: Rows,
    top: TopBlocks,
    places: Int[Array, " batch"],
    halves: Halves,
    offers: Offers,
    weights: Float[Array, "batch kv_heads"],
) -> tuple[Pool, TopBlocks, Float[Array, "batch kv_heads places"]]:
    """Gives each row's first `places` to the best of the blocks that hold them and those on offer.

    `weights` are those of all the keys. It also returns the attention that each place's block has just drawn.
    """
    (batch, heads, size), blocks, offered = top.ids.shape, offers.scores.shape[-1], offers.picks.shape[-1]

    def by_row(each: Array) -> Array:
        """Past the end of a row's history, every block counts as held."""
        return lax.collapse(jnp.take(each, halves.order, 0, mode="fill", fill_value=1).swapaxes(1, 2), 2)

    def drew(ids: Int[Array, "batch kv_heads n"]) -> Float[Array, "batch kv_heads n"]:
        scores = (
            offers.scores.at[offers.locate(halves, ids)].get(mode="fill", fill_value=0) / weights[..., None]
        )
        return jnp.where(scores > 0, scores, 0.0)

    ids = by_row(offers.picks + blocks * halves.indices[: halves.most, None, None])
    is_new = ~by_row(jnp.take_along_axis(offers.held, offers.picks, 2, mode="clip"))
    scores, new = jnp.maximum(DECAY * top.scores, drew(top.ids)), jnp.where(is_new, drew(ids), 0.0)
    # The sinks stay, and so do tokens that are not on the host yet. A tie goes to the block that has the place.
    every = jnp.arange(size)[None, None]
    ranked = jnp.where((every == 0) | (every >= places[:, None, None]), jnp.inf, scores)
    best = highest(backend, jnp.concatenate([ranked, new], 2), size)
    wins = put(jnp.zeros((batch, heads, size + new.shape[2]), jnp.bool_), best, True)
    evicted, admitted = ~wins[..., :size], wins[..., size:]
    free = put(
        jnp.zeros_like(top.ids), jnp.where(evicted, evicted.cumsum(2) - 1, size), every.astype(jnp.int32)
    )
    to = jnp.where(admitted, jnp.take_along_axis(free, admitted.cumsum(2) - 1, 2, mode="clip"), size)
    top = TopBlocks(put(top.ids, to, ids.astype(jnp.int32)), put(scores, to, new))

    owners, indices = halves.rows[: halves.most], halves.indices[: halves.most]
    to = to.reshape(batch, heads, -1, offered)[owners, :, indices]
    moves = (to < size) & (jnp.arange(halves.most) < halves.total)[:, None, None]
    entries, within = jnp.divmod(tokens_of(to, offers.block), pool.page_size)
    pages = rows.table.at[owners[:, None, None], entries].get(mode="clip")
    slots = slots_of(pool, jnp.where(moves.repeat(offers.block, 2), pages, pool.num_pages), within)

    def scatter(leaf: Array, new: Array) -> Array:
        return leaf.reshape(-1, leaf.shape[-1]).at[slots].set(new, mode="drop").reshape(leaf.shape)

    return jax.tree.map(scatter, pool, offers.blocks), top, drew(top.ids)


def put(array: Array, places: Int[Array, "batch kv_heads n"], values: Array | bool) -> Array:
    return jnp.put_along_axis(array, places, values, 2, inplace=False, mode="drop")


def highest(
    backend: Backend, scores: Float[Array, "n kv_heads blocks"], count: int
) -> Int[Array, "n kv_heads count"]:
    lengths, counts = (jnp.full((1, 1), each, jnp.int32) for each in (scores.shape[-1], count))
    return backend.top_positions(scores, lengths, counts, count)


def tokens_of(blocks: Int[Array, "n kv_heads blocks"], block: int) -> Int[Array, "n kv_heads tokens"]:
    return lax.collapse(blocks[..., None] * block + jnp.arange(block)[None, None, None], 2)


def slots_of(pool: Pool, pages: Array, within: Array) -> Int[Array, "n kv_heads tokens"]:
    return (pages * pool.kv_heads + jnp.arange(pool.kv_heads)[None, :, None]) * pool.page_size + within
