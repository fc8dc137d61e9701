"""How much room there is for KV, and where in it each request's lies."""

from typing import NamedTuple

from jaxtyping import Array, Int

from specjax.structs import part, pytree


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

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class Claim(NamedTuple):
    """One way to hold a request's target KV."""

    pages: int
    host_chunks: int
    tail: int  # the newest tokens, which never leave the device


@pytree
class Placement:
    """Each row's share, fixed at admission so that nothing is allocated under `jit`."""

    # A row with fewer pages than it has tokens uses them as a ring: its table repeats them.
    table: Int[Array, "batch table_width"]
    drafter_table: Int[Array, "batch table_width"]
    host_slots: Int[Array, "batch chunks"]
    tails: Int[Array, " batch"]
