"""Where the target's KV lives."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.kv import paged
from specjax.kv.tables import Capacity, PageTables, Reservation
from specjax.models.transformer import Model, TokenBatch
from specjax.utils.structs import part
from specjax_kernels import PAGE_SIZE


@part
class ResidentKV:
    """Keeps it all on the device. Other stores override parts of this one."""

    is_resident: ClassVar[bool] = True

    @property
    def page_size(self) -> int:
        """One that suits the store."""
        return PAGE_SIZE

    def reservations(self, capacity: Capacity, limit: int) -> list[Reservation]:
        """The ways to hold a request of `limit` tokens, from the fewest pages to the most."""
        return [Reservation(capacity.pages_for(limit), host_chunks=0, tail=limit)]

    def allocate(self, model: Model, capacity: Capacity) -> Any:
        return paged.allocate(model, capacity.pages, capacity.page_size)

    def extend(
        self, model: Model, kv: Any, page_tables: PageTables, block: TokenBatch, reading: paged.Reading
    ) -> tuple[paged.Extended, Float[Array, " batch"]]:
        """Runs a block of tokens, and stores their KV. It also gives the bytes read from host memory."""
        return paged.extend(model, kv, page_tables.table, block, reading), jnp.zeros(
            len(block.tokens), jnp.float32
        )

    def keep(
        self,
        model: Model,
        kv: Any,
        page_tables: PageTables,
        starts: Int[Array, " batch"],
        counts: Int[Array, " batch"],
    ) -> Any:
        """Learns that `counts` tokens from `starts` on will never be rolled back."""
        return kv
