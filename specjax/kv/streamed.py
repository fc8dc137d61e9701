"""SpecStream's KV store (arXiv:2609.33184): history in host memory, and only a tail on the device."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.attention.views import View
from specjax.kv import history
from specjax.kv.capacity import Capacity, Reservation
from specjax.kv.history import Chunks, History
from specjax.kv.paged import PASS_SPECS, Outputs, PagedKV, Taps, pass_bytes, run_pass, write_and_attend
from specjax.kv.readers import Progress, Restorer, Streamer
from specjax.kv.store import ResidentKV
from specjax.kv.tables import PageTable
from specjax.models.parallel import REPLICATED, SHARDED
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Model, Projected
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_fields
from specjax.utils.structs import part, pytree, static
from specjax_kernels import PAGE_SIZE, Partial, Pool, skip_pages


@part
class StreamedKV(ResidentKV):
    """Moves the target's KV to host memory `chunk` tokens at a time, and streams it back for each pass.

    The newest `tail` tokens always stay on the device. With `restore`, a layer's whole history is copied
    back before attention starts: the baseline that streaming is compared with.
    """

    chunk: int = 2048
    tail: int = 512
    restore: bool = False

    is_resident: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_fields(self)
        if self.chunk < 2 or self.chunk % 2 or self.tail < 0:
            raise SpecjaxError(
                f"streaming needs an even chunk and a tail of 0 or more, not {self.chunk} and {self.tail}"
            )

    @property
    def page_size(self) -> int:
        return math.gcd(PAGE_SIZE, self.chunk // 2)

    @property
    def chunk_size(self) -> int:
        return self.chunk

    def reservations(self, capacity: Capacity, limit: int) -> list[Reservation]:
        # Beside the tail, a ring holds the chunk that is filling and the pass that is running.
        whole, spare = capacity.pages_for(limit), self.chunk + capacity.widest
        tails = [self.tail, *range(self.tail + self.chunk, limit - spare, self.chunk), max(limit, self.tail)]
        return [
            Reservation(
                min(whole, capacity.pages_for(tail + spare)), max(0, limit - 1 - tail) // self.chunk, tail
            )
            for tail in tails
        ]

    def allocate(self, model: Model, capacity: Capacity) -> "TieredKV":
        if model.backend.name == "tpu-interpreted":
            raise SpecjaxError(
                "JAX's TPU interpreter cannot run with host memory; use gpu-interpreted to stream"
            )
        on_host = history.allocate(model, max(1, capacity.host_chunks), self.chunk, capacity.page_size)
        return TieredKV(super().allocate(model, capacity).pools, on_host, self, capacity.widest)


@pytree
class TieredKV(PagedKV):
    """Each row's newest tokens in a ring of pages on the device, and its older ones in host memory."""

    history: History
    store: StreamedKV = static()
    widest: int = static()  # A wider pass would lap its ring of pages.

    def extend(
        self, model: Model, table: PageTable, inputs: TokenBatch, view: View = View(), taps: Taps = Taps()
    ) -> tuple[Self, Outputs]:
        """Runs the model on new tokens, attending to the tail on the device and to each chunk on the host."""
        if type(view) is not View:
            raise SpecjaxError("streamed history is read whole, so a pass cannot select tokens from it")
        if inputs.width > self.widest:
            raise SpecjaxError(f"this state has room for {self.widest - 1} drafts a round; propose fewer")

        def on_device(model: Model, kv: Self, table: PageTable, inputs: TokenBatch) -> Any:
            sealed = jnp.where(inputs.counts > 0, kv._sealed(table, inputs.starts), 0)
            rows = inputs.rows(table.pages)
            tail = skip_pages(rows, sealed * (kv.store.chunk // kv.page_size), kv.page_size)
            chunks = Chunks.between(table.host_slots, jnp.zeros_like(sealed), sealed)
            reader = (Restorer if kv.store.restore else Streamer)(model.backend, kv.history, chunks, rows)

            def attend(progress: Progress, layer: int, new: Projected) -> tuple[Progress, Pool, Partial]:
                pool, attended = write_and_attend(model.backend, kv.pools[layer], new.heads, tail, tail)
                progress, attended = reader.attend(progress, layer, new.q, attended)
                return progress, pool, attended

            progress, pools, *outputs = run_pass(model, inputs, attend, reader.start(), taps)
            return pools, progress.halves_fetched, *outputs

        takes, gives = (SHARDED, SHARDED, REPLICATED, REPLICATED), (SHARDED, REPLICATED, *PASS_SPECS)
        run = model.parallel.per_device(on_device, takes, gives)
        pools, halves, *tapped = run(model, self, table, inputs)
        from_host = halves.astype(jnp.float32) * self.history.half_bytes(model)
        outputs = Outputs._make((*tapped, pass_bytes(model, inputs, view), from_host))
        return replace(self, pools=pools), outputs

    def commit(
        self, model: Model, table: PageTable, starts: Int[Array, " batch"], counts: Int[Array, " batch"]
    ) -> Self:
        """Copies to the host each chunk that these tokens push out of the tail."""
        before, now = (self._sealed(table, kept) for kept in (starts, starts + counts))
        due = Chunks.between(table.host_slots, before, now)
        seal = model.parallel.per_device(history.seal, (SHARDED, SHARDED, REPLICATED, REPLICATED), SHARDED)
        return replace(self, history=seal(self.history, self.pools, table.pages, due))

    def _sealed(self, table: PageTable, kept: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """Returns how many chunks are on the host. Only kept tokens count, so a rollback never reaches them."""
        return (kept - table.tails).clip(0) // self.store.chunk
