"""SpecStream's KV store (arXiv:2609.33184): history in host memory, and only a tail on the device."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.kv import history, paged
from specjax.kv.history import Chunks, History
from specjax.kv.readers import Restorer, Streamer
from specjax.kv.store import ResidentKV
from specjax.kv.tables import Capacity, PageTables, Reservation
from specjax.models.parallel import REPLICATED, SHARDED
from specjax.models.transformer import Heads, Model, TokenBatch, forward
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_fields
from specjax.utils.structs import part, pytree, static
from specjax_kernels import PAGE_SIZE, Rows, skip_pages


@pytree
class Tiers:
    pools: paged.Pools
    history: History
    widest: int = static()  # a wider pass would lap its ring of pages


@part
class StreamedKV(ResidentKV):
    """Seals the target's KV into host memory `chunk` tokens at a time, and streams it back for each pass.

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

    def allocate(self, model: Model, capacity: Capacity) -> Tiers:
        if model.backend.name == "tpu-interpreted":
            raise SpecjaxError(
                "JAX's TPU interpreter cannot run with host memory; use gpu-interpreted to stream"
            )
        on_host = history.allocate(model, max(1, capacity.host_chunks), self.chunk, capacity.page_size)
        return Tiers(super().allocate(model, capacity), on_host, capacity.widest)

    def sealed(self, page_tables: PageTables, kept: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """How many chunks are on the host. Only kept tokens count, so a rollback never reaches them."""
        return (kept - page_tables.tails).clip(0) // self.chunk

    def extend(
        self, model: Model, kv: Tiers, page_tables: PageTables, block: TokenBatch, reading: paged.Reading
    ) -> tuple[paged.Extended, Float[Array, " batch"]]:
        """It reads everything. A decoder refuses this store beside any part that would read otherwise."""
        if block.tokens.shape[1] > kv.widest:
            raise SpecjaxError(f"this state has room for {kv.widest - 1} drafts a round; propose fewer")

        def on_device(model: Model, kv: Tiers, page_tables: PageTables, block: TokenBatch) -> tuple[Any, ...]:
            sealed = jnp.where(block.counts > 0, self.sealed(page_tables, block.starts), 0)
            rows, page_size = (
                Rows(page_tables.table, block.starts + block.counts, block.starts, block.counts),
                kv.history.page_size,
            )
            tail = skip_pages(rows, sealed * (self.chunk // page_size), page_size)
            chunks = Chunks.between(page_tables.host_slots, jnp.zeros_like(sealed), sealed)
            reader = (Restorer if self.restore else Streamer)(model.backend, kv.history, chunks, block.counts)

            def attend(carry: Any, layer: int, q: Heads, k: Heads, v: Heads) -> tuple[Any, Heads]:
                pools, attended = paged.attend_layer(model.backend, carry[0], layer, q, k, v, tail)
                progress, attended = reader.attend(carry[1], layer, q, attended)
                return (pools, progress), attended.out

            start = kv.pools, reader.start()
            (pools, progress), hidden, features = forward(model, block, attend, start, reading.tapped)
            return pools, hidden, features, progress.halves_fetched

        run = model.parallel.per_device(
            on_device, (SHARDED, SHARDED, REPLICATED, REPLICATED), (SHARDED, REPLICATED, REPLICATED, REPLICATED)
        )
        pools, hidden, features, halves = run(model, kv, page_tables, block)
        from_host = halves.astype(jnp.float32) * kv.history.half_bytes(model)
        return paged.Extended(replace(kv, pools=pools), hidden, {}, features), from_host

    def keep(
        self,
        model: Model,
        kv: Tiers,
        page_tables: PageTables,
        starts: Int[Array, " batch"],
        counts: Int[Array, " batch"],
    ) -> Tiers:
        before, now = (self.sealed(page_tables, kept) for kept in (starts, starts + counts))
        due = Chunks.between(page_tables.host_slots, before, now)
        seal = model.parallel.per_device(history.seal, (SHARDED, SHARDED, REPLICATED, REPLICATED), SHARDED)
        return replace(kv, history=seal(kv.history, kv.pools, page_tables.table, due))
