"""How much room there is for KV, and where in it each request's lies."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

from jaxtyping import Array, Int

from specjax.utils.structs import part, pytree

Count = TypeVar("Count", int, Array)


class Compression(NamedTuple):
    """A drafter's pages hold a request's first `sinks` tokens, and then one entry for every `ratio`."""

    sinks: int = 0
    ratio: int = 1

    def held(self, tokens: Count) -> Count:
        later = (tokens - self.sinks + abs(tokens - self.sinks)) // 2  # The maximum with 0, of ints or arrays.
        return tokens - later + later // self.ratio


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

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def drafter_pages_for(self, tokens: int) -> int:
        return self.pages_for(self.compression.held(tokens)) if self.drafter_pages else 0

    def compressed(self, compression: Compression) -> "Capacity":
        """With only the drafter's pages that the same requests can then need."""
        if compression.ratio == 1:
            return self
        capacity = replace(self, compression=compression)
        shared = self.drafter_pages // compression.ratio + self.batch * (self.pages_for(compression.sinks) + 1)
        return replace(
            capacity, drafter_pages=min(shared, self.batch * capacity.drafter_pages_for(self.context))
        )


class Reservation(NamedTuple):
    """One way to hold a request's target KV."""

    pages: int
    host_chunks: int
    tail: int  # the newest tokens, which never leave the device


@pytree
class PageTables:
    """Each row's share, fixed at admission so that nothing is allocated under `jit`."""

    # A row with fewer pages than it has tokens uses them as a ring: its table repeats them.
    table: Int[Array, "batch table_width"]
    drafter_table: Int[Array, "batch table_width"]
    host_slots: Int[Array, "batch chunks"]
    tails: Int[Array, " batch"]
    # The prompt's first tokens, which earlier requests left in these pages. Nothing writes there.
    reused: Int[Array, " batch"]
    drafter_reused: Int[Array, " batch"]
