"""Hands out pages and slots of host memory to rows, and keeps the page tables that say so."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from specjax.kv.capacity import Capacity, Reservation
from specjax.kv.pages import Pages
from specjax.kv.store import ResidentKV
from specjax.kv.tables import PageTable, PageTables


class Prefix(NamedTuple):
    """The pages that a request may take over from earlier ones."""

    keys: Sequence[bytes] = ()  # one for each leading page
    needs_drafters: bool = False  # The target's page is of no use without the drafter's.


class Allocator:
    """Gives each request all the pages that it can come to need, so it never has to wait for more.

    With `prefer_resident` a request takes spare pages rather than stream its history, since that is faster.
    """

    def __init__(self, store: ResidentKV, capacity: Capacity, prefer_resident: bool = False) -> None:
        self.store, self.capacity, self.prefer_resident = store, capacity, prefer_resident
        self._no_pages = one_row(store, capacity)
        self.clear()

    def clear(self) -> None:
        """Takes back every page, and forgets the cached prefixes."""
        sizes = self.capacity.pages, self.capacity.drafter_pages, self.capacity.host_chunks
        self.pools = [Pages(size) for size in sizes]
        self._held: dict[int, list[list[int]]] = {}  # by row, and then by pool
        self._row_tables: dict[int, PageTables] = {}
        self._stacked: PageTables | None = None

    @property
    def page_tables(self) -> PageTables:
        """The tables of the whole batch. A change makes new arrays, since a device may be reading the old."""
        if self._stacked is None:
            rows = [self._row_tables.get(row, self._no_pages) for row in range(self.capacity.batch)]
            self._stacked = PageTables.stacked(rows)
        return self._stacked

    @property
    def taken(self) -> tuple[int, ...]:
        """How many of the target's pages, the drafter's pages and the host's chunks the rows hold."""
        return tuple(pool.size - pool.free for pool in self.pools)

    @property
    def usage(self) -> float:
        """The largest share that the rows hold of any pool."""
        return max(1 - pool.free / pool.size for pool in self.pools if pool.size)

    def could_hold(self, limit: int) -> bool:
        """Whether a request of `limit` tokens would fit if it were alone."""
        return limit <= self.capacity.context and bool(
            self._fitting(limit, *(pool.size for pool in self.pools))
        )

    def reservations(self, limit: int) -> list[Reservation]:
        """Returns the allowed ways to hold a request of `limit` tokens, from the fewest pages to the most."""
        return self.store.reservations(self.capacity, limit)[: None if self.prefer_resident else 1]

    def take(
        self, row: int, limit: int, waiting: Sequence[int] = (), prefix: Prefix = Prefix()
    ) -> PageTables | None:
        """Gives a row room for `limit` tokens and returns its tables, or returns None if there is none now.

        Where it has a choice, it leaves the fewest pages that requests with the `waiting` limits need.
        """
        own = self.pools[0].find(prefix.keys)
        drafters = self.pools[1].find(prefix.keys[: len(own)])
        found = own[: len(drafters)] if prefix.needs_drafters else own, drafters, ()
        pages, drafter_pages, host_chunks = map(Pages.room, self.pools, found)
        if not (fitting := self._fitting(limit, pages, drafter_pages, host_chunks)):
            return None
        share = max(fitting[0].pages, pages - sum(self.reservations(each)[0].pages for each in waiting))
        reservation = [each for each in fitting if each.pages <= share][-1]
        if found[0] and reservation.host_chunks:  # A ring of pages is overwritten, so it cannot be shared.
            return self.take(row, limit, waiting)
        counts = reservation.pages, self.capacity.drafter_pages_for(limit), reservation.host_chunks
        self._held[row] = list(map(Pages.take, self.pools, counts, found))
        reused = [len(each) * self.capacity.page_size for each in found[:2]]
        tables = one_row(self.store, self.capacity, self._held[row], reused, reservation)
        self._row_tables[row], self._stacked = tables, None
        return tables

    def row_tables(self, row: int) -> PageTables:
        return self._row_tables[row]

    def set_reused(self, row: int, target: int, drafter: int) -> None:
        """Says how many leading tokens a row's pages hold, after the caller has filled some of them."""
        tables = self._row_tables[row]
        counts: Any = np.array([[target], [drafter]], np.int32)
        filled = (table._replace(reused=count) for table, count in zip(tables[:2], counts, strict=True))
        self._row_tables[row], self._stacked = PageTables.of(self.capacity, *filled), None

    def publish(self, row: int, keys: Sequence[bytes], cached: Iterable[int]) -> None:
        """Offers a row's full pages to later requests, up to what the target and the drafter have `cached`."""
        if self._held[row][2]:  # Its history streams, so its pages are a ring.
            return
        for pool, held, tokens in zip(self.pools, self._held[row], cached, strict=False):
            pool.publish(held[: tokens // self.capacity.page_size], keys)

    def release(self, row: int) -> None:
        for pool, held in zip(self.pools, self._held.pop(row), strict=True):
            pool.release(held)
        del self._row_tables[row]
        self._stacked = None

    def _fitting(self, limit: int, pages: int, drafter_pages: int, host_chunks: int) -> list[Reservation]:
        if self.capacity.drafter_pages_for(limit) > drafter_pages:
            return []
        return [
            each for each in self.reservations(limit) if each.pages <= pages and each.host_chunks <= host_chunks
        ]


def one_row(
    store: ResidentKV,
    capacity: Capacity,
    held: Sequence[Sequence[int]] = ((), (), ()),
    reused: Sequence[int] = (0, 0),
    reservation: Reservation = Reservation(0, 0, 0),
) -> PageTables:
    """Makes the tables of a row that holds these pages and host slots. By default it holds none."""
    width = capacity.pages_for(capacity.context)
    chunks = max(1, store.reservations(capacity, capacity.context)[0].host_chunks)
    target = PageTable.of_row(width, chunks, held[0], reused[0], held[2], reservation.tail, reservation.pinned)
    return PageTables.of(capacity, target, PageTable.of_row(width, 1, held[1], reused[1]))
