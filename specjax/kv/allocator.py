"""Hands out pages and slots of host memory to rows, and keeps the page tables that say so."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from specjax.kv.capacity import Capacity, Reservation
from specjax.kv.pages import Pages
from specjax.kv.store import ResidentKV
from specjax.kv.tables import PageTable, PageTables
from specjax_kernels import NO_PAGE


class Prefix(NamedTuple):
    """The pages that a request may take over from earlier ones."""

    keys: Sequence[bytes] = ()  # one for each leading page
    needs_drafters: bool = False  # The target's page is of no use without the drafter's.


@dataclasses.dataclass
class Holding:
    """What one row has. Its lists are by pool: the target's pages, the drafter's, and the host's chunks."""

    reservation: Reservation  # how its KV will lie once it has reached its limit
    limit: int
    held: list[list[int]]
    reused: Sequence[int]
    freed: int = 0  # the target's leading pages, which a sliding window has left behind


class Allocator:
    """Gives each request the pages for the tokens that it has, and more as it grows.

    The limits of the rows may add up to more than the pools hold, so `grow` can fail.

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
        self._rows: dict[int, Holding] = {}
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
        return limit <= self.capacity.context and bool(self._fitting(limit, [pool.size for pool in self.pools]))

    def reservations(self, limit: int) -> list[Reservation]:
        """Returns the allowed ways to hold a request of `limit` tokens, from the fewest pages to the most."""
        return self.store.reservations(self.capacity, limit)[: None if self.prefer_resident else 1]

    def take(
        self,
        row: int,
        limit: int,
        waiting: Sequence[int] = (),
        prefix: Prefix = Prefix(),
        tokens: int | None = None,
    ) -> PageTables | None:
        """Gives a row room for the first `tokens` of its `limit`, or for all. Returns None if it cannot.

        Where it has a choice, it leaves what the other rows may come to need, and the fewest pages that
        requests with the `waiting` limits need.
        """
        own = self.pools[0].find(prefix.keys)
        if (most := self.capacity.pages_held(limit)) < self.capacity.pages_for(limit):
            own = own[: most - self.capacity.pages_for(self.capacity.widest)]  # Its first pass needs the rest.
        drafters = self.pools[1].find(prefix.keys[: len(own)])
        found = own[: len(drafters)] if prefix.needs_drafters else own, drafters, ()
        room = np.array(list(map(Pages.room, self.pools, found)))
        to_come = np.reshape([self._lacking(each, each.limit) for each in self._rows.values()], (-1, 3))
        left, sizes = room - to_come.sum(0), [pool.size for pool in self.pools]
        if not (fitting := self._fitting(limit, left.tolist()) or self._fitting(limit, sizes)[:1]):
            return None
        share = max(fitting[0].pages, left[0] - sum(self.reservations(each)[0].pages for each in waiting))
        reservation = [each for each in fitting if each.pages <= share][-1]
        if found[0] and reservation.host_chunks:  # A ring of pages is overwritten, so it cannot be shared.
            return self.take(row, limit, waiting, tokens=tokens)
        counts = self._counts(reservation, limit, limit if tokens is None else tokens)
        # Each growing row is left its next page, or the new request would soon be preempted for it.
        if any(count > max(0, spare) for count, spare in zip(counts, room - (to_come > 0).sum(0), strict=True)):
            return None
        reused = [len(each) * self.capacity.page_size for each in found[:2]]
        self._rows[row] = Holding(reservation, limit, list(map(Pages.take, self.pools, counts, found)), reused)
        return self._write_tables(row)

    def grow(self, tokens: Mapping[int, int]) -> bool:
        """Gives each of these rows room for that many tokens. If any would go short, none gets anything.

        Under a sliding window a row first frees its oldest pages, so it may ask for no more than
        `capacity.widest` tokens past its newest.
        """
        if self.capacity.window:
            for row, count in tokens.items():
                self._slide(row, count)
        lacking = {row: self._lacking(self._rows[row], count) for row, count in tokens.items()}
        if any(sum(each[at] for each in lacking.values()) > pool.free for at, pool in enumerate(self.pools)):
            return False
        for row, counts in lacking.items():
            if any(counts):
                for pool, held, count in zip(self.pools, self._rows[row].held, counts, strict=True):
                    held += pool.take(count, ())
                self._write_tables(row)
        return True

    def row_tables(self, row: int) -> PageTables:
        return self._row_tables[row]

    def set_reused(self, row: int, target: int, drafter: int) -> None:
        """Says how many leading tokens a row's pages hold, after the caller has filled some of them."""
        self._rows[row].reused = target, drafter
        self._write_tables(row)

    def publish(self, row: int, keys: Sequence[bytes], cached: Iterable[int]) -> None:
        """Offers a row's full pages to later requests, up to what the target and the drafter have `cached`."""
        if self._rows[row].reservation.host_chunks:  # Its history streams, so its pages are a ring.
            return
        if self._rows[row].freed:  # A page is found only through all those before it.
            return
        for pool, held, tokens in zip(self.pools, self._rows[row].held, cached, strict=False):
            pool.publish(held[: tokens // self.capacity.page_size], keys)

    def release(self, row: int) -> None:
        for pool, held in zip(self.pools, self._rows.pop(row).held, strict=True):
            pool.release(held)
        del self._row_tables[row]
        self._stacked = None

    def _slide(self, row: int, tokens: int) -> None:
        """Frees as many of a row's oldest pages as it must to reach `tokens` within its reservation."""
        own = self._rows[row]
        excess = self.capacity.pages_for(min(tokens, own.limit)) - own.freed - own.reservation.pages
        if excess > 0:
            self.pools[0].release(own.held[0][:excess])
            del own.held[0][:excess]
            own.freed += excess
            self._write_tables(row)

    def _write_tables(self, row: int) -> PageTables:
        own = self._rows[row]
        held = [[NO_PAGE] * own.freed + own.held[0], *own.held[1:]]
        tables = one_row(self.store, self.capacity, held, own.reused, own.reservation)
        self._row_tables[row], self._stacked = tables, None
        return tables

    def _counts(
        self, reservation: Reservation, limit: int, tokens: int, freed: int = 0
    ) -> tuple[int, int, int]:
        """Returns how much of each pool a request's first `tokens` take."""
        tokens = min(tokens, limit)
        sealed = reservation.host_chunks and max(0, tokens - reservation.tail) // self.store.chunk_size
        return (
            min(reservation.pages, self.capacity.pages_for(tokens) - freed),
            self.capacity.drafter_pages_for(tokens),
            min(reservation.host_chunks, sealed),
        )

    def _lacking(self, own: Holding, tokens: int) -> list[int]:
        counts = self._counts(own.reservation, own.limit, tokens, own.freed)
        return [max(0, count - len(held)) for count, held in zip(counts, own.held, strict=True)]

    def _fitting(self, limit: int, room: Sequence[int]) -> list[Reservation]:
        pages, drafter_pages, host_chunks = room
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
    is_ring = reservation.host_chunks > 0 and len(held[0]) == reservation.pages
    target = PageTable.of_row(
        width, chunks, held[0], reused[0], held[2], reservation.tail, reservation.pinned, is_ring
    )
    return PageTables.of(capacity, target, PageTable.of_row(width, 1, held[1], reused[1]))
