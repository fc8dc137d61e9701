"""How the GPU and TPU kernels cut queries into tiles, and which keys each tile sees.

All of a round's queries for one KV head, across its whole GQA group, become the rows of one matrix. A block of
keys is then read once for them all. Row `r` is query `r // group`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from specjax_kernels.partial import Partial, merge
from specjax_kernels.rows import window_start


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
    return by_query(merge(*map(Partial, out, logsumexp)), shape)


def by_query(partial: Partial, shape: tuple[int, ...]) -> Partial:
    """Undoes `to_rows`, for queries of this shape."""
    batch, width, heads, _ = shape
    kv_heads = partial.out.shape[1]

    def restore(x: Array) -> Array:
        live = x[:, :, : width * heads // kv_heads]
        queries = live.reshape(batch, kv_heads, width, -1, *x.shape[3:]).swapaxes(1, 2)
        return queries.reshape(batch, width, heads, *x.shape[3:])

    return Partial(restore(partial.out), restore(partial.logsumexp))


class KeyRange(NamedTuple):
    """The keys from position `first` up to `end`. With no window, `first` is None and goes unchecked."""

    first: Int[Array, "..."] | None
    end: Int[Array, "..."]

    def holds(self, positions: Int[Array, "..."]) -> Bool[Array, "..."]:
        return (
            positions < self.end if self.first is None else (positions < self.end) & (positions >= self.first)
        )

    def touches(self, first: Int[Array, "..."], size: int) -> Bool[Array, "..."]:
        """Whether it holds any of the `size` keys from position `first` on."""
        if self.first is None:
            return first < self.end
        return jnp.maximum(first, self.first) < jnp.minimum(first + size, self.end)

    def blocks(self, size: int) -> Int[Array, "..."]:
        """How many blocks the range touches. Blocks begin at multiples of their size."""
        blocks = ceil_div(self.end, size)
        return blocks if self.first is None else blocks - lax.div(self.first, jnp.int32(size))

    def block(self, index: Int[Array, "..."], size: int) -> Int[Array, "..."]:
        """Turns an index among the blocks that the range touches into one among all blocks."""
        return index if self.first is None else index + lax.div(self.first, jnp.int32(size))

    def whole_blocks(self, size: int, first: Int[Array, ""], end: Int[Array, ""]) -> tuple[Array, Array]:
        """Of the blocks from `first` up to `end`, the range of those that it holds whole."""
        if self.first is not None:
            first = jnp.clip(ceil_div(self.first, size), first, end)
        return first, jnp.clip(lax.div(self.end, jnp.int32(size)), first, end)


class Request(NamedTuple):
    """One of the `Rows`, as a kernel sees it, with the static sizes that map its queries to a tile's rows."""

    length: Int[Array, "..."]
    start: Int[Array, "..."]
    queries: Int[Array, "..."]  # its count
    group: int
    window: int | None

    def seen_by_row(self, row: Int[Array, "..."]) -> KeyRange:
        query = lax.div(row, jnp.int32(self.group))
        end = jnp.where(query < self.queries, jnp.minimum(self.start + query + 1, self.length), 0)
        return KeyRange(None if self.window is None else window_start(self.start + query, self.window), end)

    def seen_by_tile(self, tile: Int[Array, "..."], size: int) -> KeyRange:
        """The keys that any row sees in a tile of `size` rows. If there are none, the range is from 0 to 0."""
        last = jnp.minimum((tile + 1) * size, self.queries * self.group) - 1
        end = jnp.where(last >= tile * size, jnp.maximum(self.seen_by_row(last).end, 0), 0)
        first = None if self.window is None else self.seen_by_row(tile * size).first
        if first is None:
            return KeyRange(None, end)
        return KeyRange(jnp.where(first < end, first, 0), jnp.where(first < end, end, 0))

    def seen_by_all(self, tile: Int[Array, "..."], size: int) -> KeyRange:
        """The keys that every live row of a tile sees. The range may end before it begins."""
        last = jnp.minimum((tile + 1) * size, self.queries * self.group) - 1
        return KeyRange(self.seen_by_row(last).first, self.seen_by_row(tile * size).end)


def ceil_div(x: Int[Array, ""], divisor: int | Int[Array, ""]) -> Int[Array, ""]:
    return lax.div(x + (divisor - 1), jnp.int32(divisor))
