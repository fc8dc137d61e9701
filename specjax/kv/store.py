"""A store decides where the target's KV lives, and makes the cache that holds it."""

from typing import ClassVar

from specjax.kv.capacity import Capacity, Reservation
from specjax.kv.paged import PagedKV
from specjax.models.transformer import Model
from specjax.utils.structs import part
from specjax_kernels import PAGE_SIZE


@part
class ResidentKV:
    """Keeps all of the KV on the device. Other stores override parts of this one."""

    is_resident: ClassVar[bool] = True

    @property
    def page_size(self) -> int:
        """A page size that suits the store."""
        return PAGE_SIZE

    @property
    def chunk_size(self) -> int:
        """The tokens in each chunk of host memory."""
        return 0

    def reservations(self, capacity: Capacity, limit: int) -> list[Reservation]:
        """Returns the ways to hold a request of `limit` tokens, from the fewest pages to the most."""
        return [Reservation(capacity.pages_held(limit), host_chunks=0, tail=limit)]

    def allocate(self, model: Model, capacity: Capacity) -> PagedKV:
        return PagedKV.allocate(model, capacity.pages, capacity.page_size)
