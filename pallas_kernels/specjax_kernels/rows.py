"""The description of a batch that attention takes: where each request's queries and keys lie."""

import dataclasses
from operator import itemgetter

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

NO_PAGE = -1  # An entry of a page table that has no page yet. Writes to it are dropped, and reads are clamped.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """A batch of requests, one to a row, whose queries lie in one flat run of tokens.

    A row has `count` queries, and `width` is the most that it may have. They begin at the row's `offset` in
    the run. Offsets ascend, and may leave gaps. Without offsets the rows are rectangular: row `i` begins at
    `i * width`, and the run holds `batch * width` tokens.

    Query `i` of a row is at position `start + i`, and sees the keys `j < length` with `j <= start + i`. The
    row's `table` lists the pages that hold those keys. Slots past `length`, and entries of the table past
    the last page, may hold anything.

    With offsets, the last `decoding` rows may promise to have at most one query each.
    """

    table: Int[Array, "batch table_width"]
    lengths: Int[Array, " batch"]
    starts: Int[Array, " batch"]
    counts: Int[Array, " batch"]
    width: int = dataclasses.field(metadata={"static": True})
    offsets: Int[Array, " batch"] | None = None
    decoding: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def batch(self) -> int:
        return len(self.table)

    @property
    def live(self) -> Bool[Array, "batch width"]:
        """Which of each row's `width` places hold a query."""
        return jnp.arange(self.width)[None] < self.counts[:, None]

    @property
    def positions(self) -> Int[Array, "batch width"]:
        return self.starts[:, None] + jnp.arange(self.width)[None]

    def pack(
        self, x: Shaped[Array, "batch width *rest"], tokens: int, fill: float = 0
    ) -> Shaped[Array, "tokens *rest"]:
        """Lays the rows out as a flat run. With offsets, the tokens that belong to no row hold `fill`."""
        if self.offsets is None:
            return x.reshape(tokens, *x.shape[2:])
        places = jnp.arange(tokens)[:, None] - self.offsets[None]
        owned = (places >= 0) & (places < jnp.minimum(self.counts, self.width)[None])
        sources = jnp.where(owned, places + jnp.arange(self.batch)[None] * self.width, self.batch * self.width)
        return jnp.take(x.reshape(-1, *x.shape[2:]), sources.min(1), axis=0, mode="fill", fill_value=fill)

    def unpack(self, x: Shaped[Array, "tokens *rest"]) -> Shaped[Array, "batch width *rest"]:
        """Cuts a flat run into rows. With offsets, the places past a row's count hold 0."""
        if self.offsets is None:
            return x.reshape(self.batch, self.width, *x.shape[1:])
        sources = jnp.where(self.live, self.offsets[:, None] + jnp.arange(self.width)[None], len(x))
        return jnp.take(x, sources, axis=0, mode="fill", fill_value=0)


def prefill_and_decoding(rows: Rows) -> tuple[Rows, Rows]:
    """Splits off the rows that promise one query. They become a rectangular batch, with a run of its own."""
    first, plain = rows.batch - rows.decoding, dataclasses.replace(rows, decoding=0)
    prefill, decoding = (jax.tree.map(itemgetter(part), plain) for part in (slice(first), slice(first, None)))
    return prefill, dataclasses.replace(decoding, width=1, offsets=None)


def window_start(position: Int[Array, "*shape"], window: int) -> Int[Array, "*shape"]:
    """The first key that a query at this position sees through a sliding window."""
    return jnp.maximum(position - (window - 1), 0)


def select_pages(rows: Rows, selected: Int[Array, "batch selected"], page_size: int) -> Rows:
    """Rows on which `attend` reads only some pages, given by their distinct indices in the table, or -1.

    The selection must hold all the pages that the queries themselves lie in, or none of them. The new rows
    count their positions over the selected pages alone.
    """
    pages = jnp.sort(jnp.where(selected < 0, rows.table.shape[1], selected), axis=1)

    def selected_before(end: Int[Array, " batch"]) -> Int[Array, " batch"]:
        return (end[:, None] - pages * page_size).clip(0, page_size).sum(1)

    table = jnp.take_along_axis(rows.table, pages, axis=1, mode="clip")
    return dataclasses.replace(
        rows, table=table, lengths=selected_before(rows.lengths), starts=selected_before(rows.starts)
    )


def skip_pages(rows: Rows, pages: Int[Array, " batch"], page_size: int) -> Rows:
    """The rows as if they began after their first `pages`."""
    table = jnp.take_along_axis(
        rows.table, pages[:, None] + jnp.arange(rows.table.shape[1])[None], 1, mode="clip"
    )
    lengths, starts = ((each - pages * page_size).clip(0) for each in (rows.lengths, rows.starts))
    return dataclasses.replace(rows, table=table, lengths=lengths, starts=starts)
