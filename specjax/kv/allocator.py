"""Hands out pages and host slots on the host, before a request's first pass."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from specjax.kv.placement import Capacity, Claim, Placement
from specjax.kv.store import ResidentKV


class Allocator:
    """A request reserves all that it can come to need, so it never stalls later.

    With `prefer_resident` it takes spare pages rather than stream, since that is faster.
    """

    def __init__(self, store: ResidentKV, capacity: Capacity, prefer_resident: bool = False) -> None:
        self.store, self.capacity, self.prefer_resident = store, capacity, prefer_resident
        self._sizes = capacity.pages, capacity.drafter_pages, capacity.host_chunks
        self._most_chunks = max(1, self.claims(capacity.context)[0].host_chunks)
        self.clear()

    def clear(self) -> None:
        self._free = [list(range(size)) for size in self._sizes]
        self._held: dict[int, list[list[int]]] = {}

    @property
    def is_empty(self) -> bool:
        return [sorted(free) for free in self._free] == [list(range(size)) for size in self._sizes]

    @property
    def taken(self) -> tuple[int, ...]:
        """The target's pages, the drafter's, and chunks on the host."""
        return tuple(size - len(free) for size, free in zip(self._sizes, self._free, strict=True))

    def claims(self, limit: int) -> list[Claim]:
        return self.store.claims(self.capacity, limit)[: None if self.prefer_resident else 1]

    def take(self, row: int, limit: int, waiting: Iterable[int] = ()) -> Placement | None:
        """Room for `limit` tokens, or None for now. It leaves the least that the `waiting` limits need."""
        pages, drafter_pages, host_chunks = map(len, self._free)
        for_drafter = self.capacity.drafter_pages_for(limit)
        fitting = [
            each for each in self.claims(limit) if each.pages <= pages and each.host_chunks <= host_chunks
        ]
        if not fitting or for_drafter > drafter_pages:
            return None
        share = max(fitting[0].pages, pages - sum(self.claims(each)[0].pages for each in waiting))
        claim = [each for each in fitting if each.pages <= share][-1]
        self._held[row] = []
        for free, count in zip(self._free, (claim.pages, for_drafter, claim.host_chunks), strict=True):
            self._held[row].append(free[:count])
            del free[:count]
        return self._placement(self._held[row], claim.tail)

    def release(self, row: int) -> None:
        for free, held in zip(self._free, self._held.pop(row), strict=True):
            free[:0] = held  # Reused first, so untouched memory stays untouched.

    def nowhere(self) -> Placement:
        """An idle row's placement."""
        return self._placement([[], [], []], 0)

    def _placement(self, held: Sequence[list[int]], tail: int) -> Placement:
        table_width = self.capacity.pages_for(self.capacity.context)
        widths = table_width, table_width, self._most_chunks
        tables: Any = [
            np.resize(np.array(ids, np.int32), (1, width)) for ids, width in zip(held, widths, strict=True)
        ]
        return Placement(*tables, np.array([tail], np.int32))  # type: ignore[call-arg]
