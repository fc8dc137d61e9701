"""SpecStream's KV store (arXiv:2609.33184): history in host memory, and only a tail on the device."""

import functools
import math
from dataclasses import field, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.attention.views import View
from specjax.kv import history
from specjax.kv.capacity import Capacity, Reservation
from specjax.kv.history import Chunks, Halves, History
from specjax.kv.paged import PASS_SPECS, Outputs, PagedKV, Taps, pass_bytes, run_pass
from specjax.kv.readers import Progress, Reading, Restorer, Streamer, ZeroCopy
from specjax.kv.store import ResidentKV
from specjax.kv.tables import PageTable
from specjax.kv.top_blocks import Offers, TopBlocks, refresh
from specjax.models.parallel import REPLICATED, SHARDED
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Heads, Model, Projected
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_fields
from specjax.utils.structs import part, pytree, static
from specjax_kernels import PAGE_SIZE, Backend, Partial, Pool, Rows, Running, Scoring, skip_pages


@part
class StreamedKV(ResidentKV):
    """Moves the target's KV to host memory `chunk` tokens at a time, and streams it back for each pass.

    The newest `tail` tokens always stay on the device, and so does what the drafter reads. With `restore`, a
    layer's whole history is copied back before attention starts: the baseline that streaming is compared with.
    With `zero_copy`, a GPU's kernel reads the history where it lies, in each pass that would read it only once.
    """

    chunk: int = 2048
    tail: int = 512
    restore: bool = False
    zero_copy: bool = field(default=False, repr=False)  # A saved evaluation knows a decoder by its repr.

    is_resident: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_fields(self)
        if self.chunk < 2 or self.chunk % 2 or self.tail < 0:
            raise SpecjaxError(
                f"streaming needs an even chunk and a tail of 0 or more, not {self.chunk} and {self.tail}"
            )
        if self.restore and self.zero_copy:
            raise SpecjaxError("restore copies history to the device and zero_copy does not; choose one")

    @property
    def page_size(self) -> int:
        return math.gcd(PAGE_SIZE, self.chunk // 2)

    @property
    def chunk_size(self) -> int:
        return self.chunk

    def reservations(self, capacity: Capacity, limit: int) -> list[Reservation]:
        # Beside the tail, a ring holds the chunk that is filling and the pass that is running.
        whole, spare = capacity.pages_for(limit), self.chunk + capacity.widest
        least = max(self.tail, capacity.on_device.tail(limit))
        pinned = min(capacity.pages_for(capacity.on_device.pinned(limit)), whole - 1)

        def with_tail(tail: int) -> Reservation:
            pages = min(whole, pinned + capacity.pages_for(tail + spare))
            return Reservation(pages, max(0, limit - 1 - tail) // self.chunk, tail, pinned)

        longer = range(least + self.chunk, limit - spare - pinned * capacity.page_size, self.chunk)
        return [with_tail(tail) for tail in (least, *longer, max(limit, least))]

    def allocate(self, model: Model, capacity: Capacity) -> "TieredKV":
        if model.backend.name == "tpu-interpreted":
            raise SpecjaxError(
                "JAX's TPU interpreter cannot run with host memory; use gpu-interpreted to stream"
            )
        on_host = history.allocate(model, max(1, capacity.host_chunks), self.chunk, capacity.page_size)
        top = None
        if block := capacity.on_device.block:
            top = TopBlocks.allocate(
                model, capacity.pages, capacity.page_size // math.gcd(block, capacity.page_size)
            )
        return TieredKV(super().allocate(model, capacity).pools, on_host, top, self, capacity)


@pytree
class TieredKV(PagedKV):
    """Each row's newest tokens in a ring of pages on the device, and its older ones in host memory.

    Any pages that are pinned for a drafter come before the ring, so drafts read them through the same table.
    """

    history: History
    top: TopBlocks | None  # None if the pinned pages keep their own tokens
    store: StreamedKV = static()
    capacity: Capacity = static()

    def extend(
        self, model: Model, table: PageTable, inputs: TokenBatch, view: View = View(), taps: Taps = Taps()
    ) -> tuple[Self, Outputs]:
        """Runs the model on new tokens, attending to each chunk on the host and then to the tail.

        A view that selects tokens never reads the host, so it must keep to what its drafter has `on_device`.
        A pass that gives scores refreshes the top blocks, and each of those has its score where it now lies.
        """
        if inputs.width > (widest := self.capacity.widest):  # It would lap its ring of pages.
            raise SpecjaxError(f"this state has room for {widest - 1} drafts a round; propose fewer")
        if type(view) is not View:
            if not any(self.capacity.on_device):
                raise SpecjaxError("streamed history is read whole, so a pass cannot select tokens from it")
            kv, outputs = PagedKV(self.pools).extend(model, table, inputs, view, taps)
            return replace(self, pools=kv.pools), outputs
        if any(scoring != (jnp.sum, self.capacity.on_device.block) for _, scoring in taps.scores):
            raise SpecjaxError("streamed history gives only the scores by which its top blocks are chosen")

        takes, gives = (SHARDED, SHARDED, REPLICATED, REPLICATED), (SHARDED, SHARDED, REPLICATED, *PASS_SPECS)
        run = model.parallel.per_device(functools.partial(streamed_pass, taps=taps), takes, gives)
        pools, top, halves, *tapped = run(model, self, table, inputs)
        from_host = halves.astype(jnp.float32) * self.history.half_bytes(model)
        outputs = Outputs._make((*tapped, pass_bytes(model, inputs, view), from_host))
        return replace(self, pools=pools, top=top), outputs

    def commit(
        self, model: Model, table: PageTable, starts: Int[Array, " batch"], counts: Int[Array, " batch"]
    ) -> Self:
        """Copies to the host each chunk that these tokens push out of the tail."""

        def on_device(
            kv: Self, table: PageTable, before: Array, now: Array
        ) -> tuple[History, TopBlocks | None]:
            pinned, were_sealed = kv.pinned(table, before)
            top = kv.top and kv.top.opened(pinned, kv.pinned(table, now)[1] & ~were_sealed)
            return history.seal(
                kv.history, kv.pools, table.pages, Chunks.between(table.host_slots, before, now)
            ), top

        seal = model.parallel.per_device(on_device, (SHARDED, REPLICATED, REPLICATED, REPLICATED), SHARDED)
        on_host, top = seal(self, table, *(self.sealed(table, kept) for kept in (starts, starts + counts)))
        return replace(self, history=on_host, top=top)

    def absent(self, table: PageTable, kept: Int[Array, " batch"]) -> tuple[Int[Array, " batch"], ...]:
        return table.pinned * self.page_size, self.sealed(table, kept) * self.store.chunk

    def sealed(self, table: PageTable, kept: Int[Array, " batch"]) -> Int[Array, " batch"]:
        """Returns how many chunks are on the host. Only kept tokens count, so a rollback never reaches them."""
        return (kept - table.tails).clip(0) // self.store.chunk

    def pinned(
        self, table: PageTable, sealed: Int[Array, " batch"]
    ) -> tuple[Int[Array, "batch entries"], Bool[Array, "batch entries"]]:
        """Returns the start of each row's table, and which of those pages are pinned and have been sealed."""
        pages = table.pages[:, : self.capacity.pages_for(self.capacity.on_device.pinned(self.capacity.context))]
        count = jnp.minimum(table.pinned, sealed * (self.store.chunk // self.page_size))
        return pages, jnp.arange(pages.shape[1])[None] < count[:, None]


def choose_reader(
    model: Model, kv: TieredKV, halves: Halves, rows: Rows, tokens: int, scoring: Scoring | None
) -> Streamer | Restorer | ZeroCopy:
    given, heads = (model.backend, kv.history, halves, rows), model.parallel.heads()[0].size
    if kv.store.zero_copy and (reader := ZeroCopy(*given)).suits(heads, scoring, tokens):
        return reader
    return Restorer(*given) if kv.store.restore else Streamer(*given)


def streamed_pass(model: Model, kv: TieredKV, table: PageTable, inputs: TokenBatch, taps: Taps) -> Any:
    """Runs one device's share of `TieredKV.extend`."""
    backend, rows = model.backend, inputs.rows(table.pages)
    sealed = jnp.where(inputs.counts > 0, kv.sealed(table, inputs.starts), 0)
    tail = skip_pages(rows, sealed * (kv.store.chunk // kv.page_size), kv.page_size)
    halves = Halves.of(kv.history, table.host_slots, sealed)
    top, offers, by_layer = kv.top if taps.scores else None, None, []
    if top is not None:
        pinned, is_open = kv.pinned(table, sealed)
        block = kv.page_size // top.ids.shape[-1]
        by_layer, offers = top.by_layer(pinned), Offers.allocate(kv.history, halves, block)
        places = is_open.sum(1, dtype=jnp.int32) * top.ids.shape[-1]
    sums = None if offers is None else Scoring(jnp.sum, offers.block)
    reader = choose_reader(model, kv, halves, rows, inputs.tokens.size, sums)

    def attend(carry: tuple[Progress, Offers | None], layer: int, new: Projected) -> tuple[Any, Pool, Partial]:
        (progress, offers), start = carry, backend.no_keys(new.q, rows.batch)
        if offers is None or (scoring := taps.scoring(layer)) is None:
            progress, read = reader.attend(progress, layer, new.q, Reading(start, None))
            pool, attended = attend_tail(backend, kv.pools[layer], new.heads, tail, read.running)
            return (progress, offers), pool, attended
        offers = offers.begin(halves, by_layer[layer], places)
        progress, (running, offers) = reader.attend(progress, layer, new.q, Reading(start, offers))
        pool, attended = attend_tail(backend, kv.pools[layer], new.heads, tail, running, sums)
        pool, by_layer[layer], scores = refresh(
            backend, pool, rows, by_layer[layer], places, halves, offers, attended, scoring
        )
        return (progress, offers), pool, attended._replace(scores=scores)

    (progress, _), pools, *outputs = run_pass(model, inputs, attend, (reader.start(), offers), taps)
    top = kv.top if top is None else top.updated(pinned, is_open, by_layer)
    return pools, top, progress.halves_fetched, *outputs


@jax.jit(static_argnames=("backend", "scoring"))
def attend_tail(
    backend: Backend,
    pool: Pool,
    qkv: tuple[Heads, Heads, Heads],
    tail: Rows,
    so_far: Running,
    scoring: Scoring | None = None,
) -> tuple[Pool, Partial]:
    """Writes one layer's new KV and finishes its attention. It is jitted so as to be traced only once."""
    q, k, v = qkv
    pool = backend.write(pool, k, v, tail)
    running, scores = backend.attend_next(so_far, q, pool, tail, scoring)
    return pool, running.attended._replace(scores=scores)
