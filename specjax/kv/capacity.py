"""How much room there is for KV, and how much of it a request takes."""

import math
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Array

from specjax.utils.structs import part

Count = TypeVar("Count", int, Array, np.ndarray)


class Compression(NamedTuple):
    """How a drafter compresses its KV: it keeps the first `sinks` tokens, then one entry per `ratio`."""

    sinks: int = 0
    ratio: int = 1

    def entries(self, tokens: Count) -> Count:
        """Returns how many cache entries this many tokens fill."""
        later = self._past_sinks(tokens)
        return tokens - later + later // self.ratio

    def tokens(self, entries: Count) -> Count:
        """Returns the most tokens that this many cache entries can hold."""
        return entries + (self._past_sinks(entries) + (entries >= self.sinks)) * (self.ratio - 1)

    def _past_sinks(self, count: Count) -> Count:
        return (count - self.sinks + abs(count - self.sinks)) // 2  # The maximum with 0, of ints or arrays.


class OnDevice(NamedTuple):
    """The target's KV that a drafter reads, and that therefore stays on the device when history streams.

    The `newest` tokens and the `top` ones, which drew the most attention, are each a number of tokens or a
    share of the context, whichever is more.
    """

    sinks: int = 0
    newest: int = 0
    newest_share: float = 0.0
    top: int = 0
    top_share: float = 0.0
    block: int = 0  # tokens; the top ones are chosen in blocks of this many

    def tail(self, context: int) -> int:
        return min(context, max(self.newest, math.ceil(self.newest_share * context)))

    def pinned(self, context: int) -> int:
        """Returns how many tokens stay besides the tail. The top ones include the sinks."""
        return min(context, max(self.sinks, self.top, math.ceil(self.top_share * context)))

    def __or__(self, other: "OnDevice") -> "OnDevice":
        return OnDevice._make(map(max, self, other))


@part
class Capacity:
    """The sizes that a decoder's state is compiled for. Only `batch` and `context` are public."""

    batch: int
    context: int  # tokens in one row: its prompt and its output
    page_size: int
    widest: int  # tokens that one row may run in one pass
    # These three are shared by all rows.
    pages: int = 0
    drafter_pages: int = 0
    host_chunks: int = 0
    drafts: int = 0  # the most in one round
    compression: Compression = Compression()
    output_cache_tokens: int = 0  # of earlier requests' outputs, for a drafter that keeps them
    on_device: OnDevice = OnDevice()
    window: int = 0  # If given, the target reads no more keys than this, and a row frees its older pages.

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def pages_held(self, tokens: int) -> int:
        """Returns the most of the target's pages that a row holds at once on its way to this many tokens."""
        if not self.window:
            return self.pages_for(tokens)
        # The window may begin at the end of a page.
        return min(self.pages_for(tokens), self.pages_for(self.window + self.widest) + 1)

    def drafter_pages_for(self, tokens: int) -> int:
        return self.pages_for(self.compression.entries(tokens)) if self.drafter_pages else 0

    def compressed(self, compression: Compression) -> "Capacity":
        """Keeps only as many of the drafter's pages as the same requests need under this compression."""
        if compression.ratio == 1:
            return self
        capacity = replace(self, compression=compression)
        shared = self.drafter_pages // compression.ratio + self.batch * (self.pages_for(compression.sinks) + 1)
        return replace(
            capacity, drafter_pages=min(shared, self.batch * capacity.drafter_pages_for(self.context))
        )


class Reservation(NamedTuple):
    """One way to hold a request's target KV. With chunks on the host, its pages are used as a ring."""

    pages: int
    host_chunks: int
    tail: int  # the newest tokens, which never leave the device
    pinned: int = 0  # the first of its pages, which are no part of the ring
