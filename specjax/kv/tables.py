"""Where each row's KV lies. The host fills these tables, so nothing is allocated under `jit`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.kv.capacity import Capacity
from specjax_kernels import NO_PAGE


class PageTable(NamedTuple):
    """One cache's pages for each row, in order, and then `NO_PAGE`. A ring's pages repeat to the end.

    Pages that were freed behind a sliding window are `NO_PAGE` too.
    """

    pages: Int[Array, "batch table_width"]
    reused: Int[Array, " batch"]  # leading tokens that earlier requests left there; nothing writes to them
    host_slots: Int[Array, "batch chunks"]  # where each chunk of history goes in host memory
    tails: Int[Array, " batch"]  # how many of the newest tokens stay on the device
    pinned: Int[Array, " batch"]  # how many pages come before a ring, and are not used again by it

    @classmethod
    def of(cls, pages: Int[Array, "batch table_width"]) -> "PageTable":
        """Makes a table for a cache that is on the device, and that no other request shares."""
        zeros = jnp.zeros(len(pages), jnp.int32)
        return cls(pages, zeros, zeros[:, None], zeros, zeros)

    @classmethod
    def of_row(
        cls,
        width: int,
        chunks: int = 1,
        pages: Sequence[int] = (),
        reused: int = 0,
        host_slots: Sequence[int] = (),
        tail: int = 0,
        pinned: int = 0,
        is_ring: bool = False,
    ) -> "PageTable":
        """Makes one row's table, on the host. By default the row has no pages."""
        entries = [*pages, *np.resize(pages[pinned:] if is_ring else NO_PAGE, width - len(pages))]
        fields: Any = (
            np.array([each], np.int32)
            for each in (entries, reused, np.resize(host_slots, chunks), tail, pinned)
        )
        return cls(*fields)

    def at(self, rows: Int[Array, " rows"]) -> "PageTable":
        return jax.tree.map(lambda whole: whole[rows], self)


class PageTables(NamedTuple):
    """The target's and the drafter's tables. A caller may pass longer ones between any two calls."""

    target: PageTable
    drafter: PageTable
    room: Int[Array, " batch"]  # tokens up to the end of either table's last page; a row waits there

    @classmethod
    def of(cls, capacity: Capacity, target: PageTable, drafter: PageTable) -> "PageTables":
        """Combines two tables, which must be on the host, and works out each row's `room`."""
        ends = capacity.page_size * np.arange(1, target.pages.shape[1] + 1)
        own, drafters = (
            np.where(np.asarray(each.pages) == NO_PAGE, 0, ends[: each.pages.shape[1]]).max(1)
            for each in (target, drafter)
        )
        room: Any = np.minimum(own, capacity.compression.tokens(drafters)) if capacity.drafter_pages else own
        return cls(target, drafter, room.astype(np.int32))

    @classmethod
    def stacked(cls, rows: Sequence["PageTables"]) -> "PageTables":
        return jax.tree.map(lambda *each: np.concatenate(each), *rows)
