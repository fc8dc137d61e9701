"""A draft model on sinks, an exact window and compressed slots (arXiv:2608.30252)."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.attention.queries import Queries
from specjax.core.drafter import PagedCache
from specjax.core.part import Needs
from specjax.core.state import Params, State
from specjax.drafters.model import LAZY_PASS_WIDTH, ModelDrafter
from specjax.kv.capacity import Capacity
from specjax.kv.paged import PagedKV
from specjax.kv.sizes import bytes_per_token
from specjax.models.parallel import REPLICATED, SHARDED
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Heads, Hidden, Model
from specjax.networks.configs import MemoryConfig
from specjax.networks.places import Places, visible
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import part
from specjax_kernels import Backend, Partial, Pool, Rows, attend_block, merge, write
from specjax_kernels.pages import dequantize, locate_selected, take_slots


class Memory(NamedTuple):
    """One layer's cache. An entry's place follows from its position, so rolling back moves nothing."""

    pages: Pool  # the sinks, and then the slots
    rings: Pool  # equally many pages for each row, which hold its newest tokens


# Writes a pass's tokens to the ring, and attends to the window and to the pass's own sinks and slots.
Nearby: TypeAlias = Callable[[Memory, Heads, Heads, Heads], tuple[Pool, list[Partial]]]


@part
class MemoryDrafter(ModelDrafter):
    """Drafts with a draft model whose older context is compressed into slots.

    `params.drafter` holds the model and its adaptor, as `load_drafter` gives them.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads:
            raise SpecjaxError("a compressed memory has no scores for single tokens; leave out heads")
        if self.window:
            raise SpecjaxError("a compressed memory has its adaptor's own window; leave out window")

    def adaptor(self, params: Params) -> Any:
        if (adaptor := params.find(lambda each: isinstance(each.config, MemoryConfig))) is None:
            raise SpecjaxError("this drafter needs a memory adaptor: pass Params(target, load_drafter(...))")
        return adaptor

    @property
    def needs(self) -> Needs:
        return super().needs | Needs(trained="memory")

    def paged_cache(self, params: Params) -> PagedCache:
        model = self.model(params)
        return PagedCache(
            bytes_per_token(model.parallel, model.kv_dtype), self.adaptor(params).config.compression
        )

    def allocate(self, params: Params, capacity: Capacity) -> tuple[Memory, ...]:
        # A ring also has room for the tokens that a pass writes ahead, or that a rejection takes back.
        own = capacity.pages_for(self.adaptor(params).config.window + capacity.drafts + LAZY_PASS_WIDTH)
        rings = PagedKV.allocate(self.model(params), capacity.batch * own, capacity.page_size)
        return tuple(map(Memory, super().allocate(params, capacity).pools, rings.pools))

    def cached(self, params: Params, state: State) -> Int[Array, " batch"]:
        """Returns zeros: no other request can reuse these pages, which need the row's own ring."""
        return jnp.zeros_like(state.cached)

    def tokens_read(self, params: Params, lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
        config = self.adaptor(params).config
        return config.compression.entries(lengths) + (lengths - config.sinks).clip(0, config.window)

    def extend(
        self,
        params: Params,
        state: State,
        rows: Int[Array, " rows"],
        inputs: TokenBatch,
        query_layers: tuple[int, ...] = (),
    ) -> tuple[Any, Float[Array, "rows hidden"], Queries]:
        adaptor, model, kv = self.adaptor(params), self.model(params), state.drafter.kv
        own, entries = kv[0].rings.num_pages // len(state.tokens), state.page_tables.drafter.pages[rows]
        rings = rows[:, None] * own + jnp.arange(-(-state.tokens.shape[1] // kv[0].rings.page_size))[None] % own
        run = model.parallel.per_device(
            functools.partial(remember, own),
            (SHARDED, REPLICATED, SHARDED, REPLICATED, REPLICATED, REPLICATED),
            (SHARDED, REPLICATED),
        )
        kv, hidden = run(model, adaptor, kv, entries, rings.astype(jnp.int32), inputs)
        return kv, inputs.last(inputs.pack(hidden)), {}


def remember(
    ring_pages: int,
    model: Model,
    adaptor: Any,
    memories: tuple[Memory, ...],
    table: Int[Array, "rows table_width"],
    ring_table: Int[Array, "rows table_width"],
    inputs: TokenBatch,
) -> tuple[tuple[Memory, ...], Hidden]:
    """Runs new tokens with their slots. All queries share one read of the entries from before the pass."""
    config, backend, width = adaptor.config, model.backend, inputs.width
    starts, ends = inputs.starts, inputs.starts + inputs.counts
    places, held = Places.of_batch(config, inputs), config.compression.entries(starts)
    with_slots = places.positions.shape[1]
    # Most passes complete no slot, and must not pay for its query.
    queries = jnp.where(places.positions >= 0, jnp.arange(1, with_slots + 1)[None], 0).max(1)
    earlier = Rows(table, held, held, queries, with_slots)
    new_sinks = Rows(table, ends, starts, (config.sinks - starts).clip(0, inputs.counts), width)
    first_slot = jnp.maximum(held, config.sinks)
    slots = (config.compression.entries(ends) - first_slot).clip(0)
    new_slots = Rows(table, ends, first_slot, slots, with_slots - width)
    if width <= LAZY_PASS_WIDTH:
        nearby = nearby_in_place(config, backend, inputs, table, ring_table)
    else:
        nearby = nearby_under_a_mask(config, model, inputs, ring_table, ring_pages)

    def attend(memory: Memory, q: Heads, k: Heads, v: Heads) -> tuple[Memory, Heads]:
        pages = backend.write(memory.pages, flat(k[:, :width]), flat(v[:, :width]), new_sinks)
        pages = backend.write(pages, flat(k[:, width:]), flat(v[:, width:]), new_slots)
        rings, parts = nearby(Memory(pages, memory.rings), q, k, v)
        return Memory(pages, rings), merge(backend.attend(flat(q), pages, earlier), *parts).out.reshape(q.shape)

    return adaptor(model, inputs, attend, memories)


def nearby_in_place(
    config: MemoryConfig,
    backend: Backend,
    inputs: TokenBatch,
    table: Int[Array, "rows table_width"],
    ring_table: Int[Array, "rows table_width"],
) -> Nearby:
    """For a draft's few queries. Each is a row of its own to the kernels, so no mask and no copy is needed."""
    places, width = Places.of_batch(config, inputs), inputs.width
    each = functools.partial(jnp.repeat, repeats=places.positions.shape[1], axis=0)
    here, is_slot = places.positions.ravel(), places.is_slot.ravel()
    held, in_ring = each(config.compression.entries(inputs.starts)), here - config.sinks
    # A token does not see the slot that it completes.
    seen = config.compression.entries(here + (is_slot | (in_ring < 0)).astype(jnp.int32))
    new_entries = Rows(each(table), seen, seen, (seen > held).astype(jnp.int32), 1)
    selected = held[:, None, None] + jnp.arange(width, dtype=jnp.int32)[None, None]
    recent = Rows(each(ring_table), (in_ring + 1).clip(0), in_ring, (in_ring >= 0).astype(jnp.int32), 1)
    written = replace(inputs, starts=inputs.starts - config.sinks).rows(ring_table)

    def nearby(memory: Memory, q: Heads, k: Heads, v: Heads) -> tuple[Pool, list[Partial]]:
        rings = backend.write(memory.rings, flat(k[:, :width]), flat(v[:, :width]), written)
        return rings, [
            backend.attend(flat(q), memory.pages, new_entries, selected=selected),
            backend.attend(flat(q), rings, recent, window=config.window),
        ]

    return nearby


def nearby_under_a_mask(
    config: MemoryConfig,
    model: Model,
    inputs: TokenBatch,
    ring_table: Int[Array, "rows table_width"],
    ring_pages: int,
) -> Nearby:
    """For a chunk of a prompt, which may be longer than the ring. Its queries share one copy of the window."""
    places, window = Places.of_batch(config, inputs), config.window
    before = inputs.starts[:, None] - window + jnp.arange(window)[None]
    mask = visible(config, places, Places.of_tokens(jnp.where(before < config.sinks, -1, before)).then(places))
    starts = inputs.starts - config.sinks
    # XLA's small bfloat16 products are slow on a CPU.
    dtype = jnp.float32 if jax.default_backend() == "cpu" else model.dtype

    def nearby(memory: Memory, q: Heads, k: Heads, v: Heads) -> tuple[Pool, list[Partial]]:
        rings, rows = memory.rings, replace(inputs, starts=starts).rows(ring_table)
        slots, _ = locate_selected(rings, rows, (before - config.sinks)[:, None], None)
        own = jnp.concatenate([k, v], axis=-1).swapaxes(1, 2).astype(model.dtype)
        tokens = [each.astype(dtype) for each in (dequantize(take_slots(rings, slots)), own)]
        attended = jax.tree.map(flat, attend_block(q, jnp.concatenate(tokens, axis=2), mask))
        # If there are more tokens than the ring holds, only the last are written.
        most = min(inputs.width, ring_pages * rings.page_size)
        skipped = (inputs.counts - most).clip(0)
        kept = (skipped[:, None] + jnp.arange(most)[None])[..., None, None]
        k, v = (flat(jnp.take_along_axis(each, kept, axis=1, mode="clip")) for each in (k, v))
        rows = replace(rows, starts=starts + skipped, counts=inputs.counts - skipped, width=most)
        return write(rings, k, v, rows), [attended]

    return nearby


def flat(x: Float[Array, "rows width *rest"]) -> Float[Array, "tokens *rest"]:
    return x.reshape(-1, *x.shape[2:])
