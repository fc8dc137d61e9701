"""Hands out pages and host slots on the host, before a request's first pass."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from specjax.kv.capacity import Capacity, Reservation
from specjax.kv.pages import Pages
from specjax.kv.store import ResidentKV
from specjax.kv.tables import PageTable, PageTables


class Prefix(NamedTuple):
    """The pages that a request may take over from earlier ones."""

    keys: Sequence[bytes] = ()
    needs_drafters: bool = False  # the target's page is of no use without the drafter's


class Allocator:
    """A request reserves all that it can come to need, so it never stalls later.

    With `prefer_resident` it takes spare pages rather than stream, since that is faster.
    """

    def __init__(self, store: ResidentKV, capacity: Capacity, prefer_resident: bool = False) -> None:
        self.store, self.capacity, self.prefer_resident = store, capacity, prefer_resident
        self.clear()

    def clear(self) -> None:
        sizes = self.capacity.pages, self.capacity.drafter_pages, self.capacity.host_chunks
        self.pools = [Pages(size) for size in sizes]
        self._held: dict[int, list[list[int]]] = {}

    @property
    def taken(self) -> tuple[int, ...]:
        """The target's pages, the drafter's, and chunks on the host."""
        return tuple(pool.size - pool.free for pool in self.pools)

    def reservations(self, limit: int) -> list[Reservation]:
        return self.store.reservations(self.capacity, limit)[: None if self.prefer_resident else 1]

    def take(
        self, row: int, limit: int, waiting: Sequence[int] = (), prefix: Prefix = Prefix()
    ) -> PageTables | None:
        """Room for `limit` tokens, or None for now. It leaves the least that the `waiting` limits need."""
        own = self.pools[0].find(prefix.keys)
        drafters = self.pools[1].find(prefix.keys[: len(own)])
        found = own[: len(drafters)] if prefix.needs_drafters else own, drafters, ()
        pages, drafter_pages, host_chunks = map(Pages.room, self.pools, found)
        for_drafter = self.capacity.drafter_pages_for(limit)
        fitting = [
            each for each in self.reservations(limit) if each.pages <= pages and each.host_chunks <= host_chunks
        ]
        if not fitting or for_drafter > drafter_pages:
            return None
        share = max(fitting[0].pages, pages - sum(self.reservations(each)[0].pages for each in waiting))
        reservation = [each for each in fitting if each.pages <= share][-1]
        if found[0] and reservation.host_chunks:  # Its pages will be a ring, which it goes on writing to.
            return self.take(row, limit, waiting)
        counts = reservation.pages, for_drafter, reservation.host_chunks
        self._held[row] = list(map(Pages.take, self.pools, counts, found))
        reused = [len(each) * self.capacity.page_size for each in found[:2]]
        return one_row(self.store, self.capacity, self._held[row], reused, reservation.tail)

    def publish(self, row: int, keys: Sequence[bytes], cached: Iterable[int]) -> None:
        """Offers a row's full pages to later requests, up to what the target and the drafter have `cached`."""
        if self._held[row][2]:  # It streams.
            return
        for pool, held, tokens in zip(self.pools, self._held[row], cached, strict=False):
            pool.publish(held[: tokens // self.capacity.page_size], keys)

    def release(self, row: int) -> None:
        for pool, held in zip(self.pools, self._held.pop(row), strict=True):
            pool.release(held)


def one_row(
    store: ResidentKV,
    capacity: Capacity,
    held: Sequence[Sequence[int]] = ((), (), ()),
    reused: Sequence[int] = (0, 0),
    tail: int = 0,
) -> PageTables:
    """The tables of a row that holds these pages and host slots. By default it holds none."""
    width = capacity.pages_for(capacity.context)
    chunks = max(1, store.reservations(capacity, capacity.context)[0].host_chunks)
    target = PageTable.of_row(width, chunks, held[0], reused[0], held[2], tail)
    return PageTables.of(capacity, target, PageTable.of_row(width, 1, held[1], reused[1]))
