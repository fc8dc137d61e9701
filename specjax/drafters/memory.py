"""A draft model on sinks, an exact window and compressed slots (arXiv:2608.30252)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.attention.queries import Queries
from specjax.core.drafter import PagedCache
from specjax.core.part import Needs
from specjax.core.state import Params, State
from specjax.drafters.model import ModelDrafter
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
from specjax_kernels import Pool, Rows, attend_block, from_stored, merge, write


class Memory(NamedTuple):
    """One layer's cache. An entry's place follows from its position, so rolling back moves nothing."""

    pages: Pool  # the sinks, and then the slots
    rings: Pool  # one page for each row, of its newest tokens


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
        adaptor, model = self.adaptor(params), self.model(params)
        rings = PagedKV.allocate(model, capacity.batch, adaptor.config.ring_size(capacity.drafts))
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
        run = self.model(params).parallel.per_device(
            remember, (SHARDED, REPLICATED, SHARDED, REPLICATED, REPLICATED, REPLICATED), (SHARDED, REPLICATED)
        )
        adaptor, model = self.adaptor(params), self.model(params)
        kv, hidden = run(model, adaptor, state.drafter.kv, state.page_tables.drafter.pages[rows], rows, inputs)
        return kv, inputs.last(inputs.pack(hidden)), {}


def remember(
    model: Model,
    adaptor: Any,
    memories: tuple[Memory, ...],
    table: Int[Array, "rows table_width"],
    rows: Int[Array, " rows"],
    inputs: TokenBatch,
) -> tuple[tuple[Memory, ...], Hidden]:
    """Runs new tokens with their slots. The kernels read the pages; the ring and the new tokens need a mask."""
    config, width, ring = adaptor.config, inputs.width, memories[0].rings.page_size
    starts, ends = inputs.starts, inputs.starts + inputs.counts
    places = Places.of_batch(config, inputs)
    # Entries that rejected tokens overwrote are taken for tokens that have left the window.
    in_ring = starts[:, None] - 1 - (starts[:, None] - 1 - jnp.arange(ring)[None]) % ring
    nearby = Places.of_tokens(jnp.where(in_ring < config.sinks, -1, in_ring)).then(places)
    mask = visible(config, places, nearby)

    held, with_slots = config.compression.entries(starts), places.positions.shape[1]
    # Most passes complete no slot, and must not pay for its query.
    queries = jnp.where(places.positions >= 0, jnp.arange(1, with_slots + 1)[None], 0).max(1)
    earlier = Rows(table, held, held, queries, with_slots)
    new_sinks = Rows(table, ends, starts, (config.sinks - starts).clip(0, inputs.counts), width)
    first_slot = jnp.maximum(held, config.sinks)
    slots = (config.compression.entries(ends) - first_slot).clip(0)
    new_slots = Rows(table, ends, first_slot, slots, with_slots - width)
    # XLA's small bfloat16 products are slow on a CPU.
    dtype = jnp.float32 if jax.default_backend() == "cpu" else model.dtype

    def attend(memory: Memory, q: Heads, k: Heads, v: Heads) -> tuple[Memory, Heads]:
        pages = write(memory.pages, flat(k[:, :width]), flat(v[:, :width]), new_sinks)
        pages = write(pages, flat(k[:, width:]), flat(v[:, width:]), new_slots)
        own = jnp.concatenate([k, v], axis=-1).swapaxes(1, 2).astype(model.dtype)
        tokens = jnp.concatenate(
            [each.astype(dtype) for each in (from_stored(memory.rings.pages[rows]), own)], axis=2
        )
        distant = jax.tree.map(earlier.unpack, model.backend.attend(flat(q), pages, earlier))
        rings = write_ring(memory.rings, rows, k[:, :width], v[:, :width], inputs)
        return Memory(pages, rings), merge(distant, attend_block(q, tokens, mask)).out

    return adaptor(model, inputs, attend, memories)


def write_ring(rings: Pool, rows: Int[Array, " rows"], k: Heads, v: Heads, inputs: TokenBatch) -> Pool:
    """Writes new KV to each row's ring buffer, which is one page that the row's table repeats.

    If there are more tokens than the ring holds, only the last are written.
    """
    ring, skipped = rings.page_size, (inputs.counts - rings.page_size).clip(0)
    if inputs.width > ring:
        kept = (skipped[:, None] + jnp.arange(ring)[None])[..., None, None]
        k, v = (jnp.take_along_axis(each, kept, axis=1, mode="clip") for each in (k, v))
    starts, counts = (inputs.starts + skipped) % ring, inputs.counts - skipped
    twice = rows[:, None].repeat(2, axis=1)
    return write(rings, flat(k), flat(v), Rows(twice, starts + counts, starts, counts, k.shape[1]))


def flat(x: Float[Array, "rows width heads dim"]) -> Float[Array, "tokens heads dim"]:
    return x.reshape(-1, *x.shape[2:])
