"""A draft model on sinks, an exact window and compressed slots (arXiv:2608.30252)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from specjax.attention.queries import Queries
from specjax.core.state import Params, State
from specjax.drafters.model import ModelDrafter
from specjax.kv import paged
from specjax.kv.tables import Capacity, Compression
from specjax.models.parallel import REPLICATED, SHARDED
from specjax.models.transformer import Heads, Hidden, Model, TokenBatch
from specjax.networks.configs import MemoryConfig
from specjax.networks.places import Places, visible
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import part
from specjax_kernels import Pool, Rows, attend_block, from_stored, merge, write


class Memory(NamedTuple):
    """One layer's. Where a token or a slot lies follows from its position, so rolling back moves nothing."""

    pages: Pool  # the sinks, and then the slots
    rings: Shaped[Array, "batch kv_heads ring key_and_value"]  # the newest tokens


@part
class MemoryDrafter(ModelDrafter):
    """`ModelDrafter`, but `params.drafter` is a draft model and its adaptor, as `load_drafter` gives them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads:
            raise SpecjaxError("a compressed memory has no scores for single tokens; leave out heads")

    def model(self, params: Params) -> Model:
        pair = params.drafter if isinstance(params.drafter, tuple) else ()
        if len(pair) != 2 or not isinstance(getattr(pair[1], "config", None), MemoryConfig):
            raise SpecjaxError("this drafter needs a memory adaptor: pass Params(target, load_drafter(...))")
        return pair[0]

    def compression(self, params: Params) -> Compression:
        self.model(params)
        return params.drafter[1].config.compression

    def allocate(self, params: Params, capacity: Capacity) -> tuple[Memory, ...]:
        model, adaptor = params.drafter
        rings = paged.allocate(model, capacity.batch, adaptor.config.ring_size(capacity.drafts))
        return tuple(map(Memory, super().allocate(params, capacity), rings))

    def cached(self, params: Params, state: State) -> Int[Array, " batch"]:
        """None: its pages are of no use without the row's own ring."""
        return jnp.zeros_like(state.cached)

    def tokens_read(self, params: Params, lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
        config = params.drafter[1].config
        return config.compression.held(lengths) + (lengths - config.sinks).clip(0, config.window)

    def extend(
        self,
        params: Params,
        state: State,
        rows: Int[Array, " rows"],
        block: TokenBatch,
        watched: tuple[int, ...] = (),
    ) -> tuple[Any, Hidden, Queries]:
        run = self.model(params).parallel.per_device(
            remember, (SHARDED, REPLICATED, SHARDED, REPLICATED, REPLICATED, REPLICATED), (SHARDED, REPLICATED)
        )
        model, adaptor = params.drafter
        return *run(model, adaptor, state.drafter.kv, state.page_tables.drafter_table[rows], rows, block), {}


def remember(
    model: Model,
    adaptor: Any,
    memories: tuple[Memory, ...],
    table: Int[Array, "rows table_width"],
    rows: Int[Array, " rows"],
    block: TokenBatch,
) -> tuple[tuple[Memory, ...], Hidden]:
    """Runs a block with its slots. The kernels read the pages; the ring and the block need a mask."""
    config, width, ring = adaptor.config, block.tokens.shape[1], memories[0].rings.shape[2]
    starts, ends = block.starts, block.starts + block.counts
    places = Places.of_block(config, block)
    # Entries that rejected tokens overwrote are taken for tokens that have left the window.
    in_ring = starts[:, None] - 1 - (starts[:, None] - 1 - jnp.arange(ring)[None]) % ring
    nearby = Places.of_tokens(jnp.where(in_ring < config.sinks, -1, in_ring)).then(places)
    mask = visible(config, places, nearby)

    held = config.compression.held(starts)
    # Most passes complete no slot, and must not pay for its query.
    queries = jnp.where(places.positions >= 0, jnp.arange(1, places.positions.shape[1] + 1)[None], 0).max(1)
    earlier = Rows(table, held, held, queries)
    new_sinks = Rows(table, ends, starts, (config.sinks - starts).clip(0, block.counts))
    first_slot = jnp.maximum(held, config.sinks)
    new_slots = Rows(table, ends, first_slot, (config.compression.held(ends) - first_slot).clip(0))

    dtype = (
        jnp.float32 if jax.default_backend() == "cpu" else model.dtype
    )  # Its small bfloat16 products are slow.

    def attend(memory: Memory, q: Heads, k: Heads, v: Heads) -> tuple[Memory, Heads]:
        pages = write(memory.pages, k[:, :width], v[:, :width], new_sinks)
        pages = write(pages, k[:, width:], v[:, width:], new_slots)
        own = jnp.concatenate([k, v], axis=-1).swapaxes(1, 2).astype(model.dtype)
        tokens = jnp.concatenate(
            [each.astype(dtype) for each in (from_stored(memory.rings[rows]), own)], axis=2
        )
        attended = merge(model.backend.attend(q, pages, earlier), attend_block(q, tokens, mask))
        return Memory(pages, write_ring(memory.rings, rows, k[:, :width], v[:, :width], block)), attended.out

    return adaptor(model, block, attend, memories)


def write_ring(
    rings: Pool, rows: Int[Array, " rows"], k: Heads, v: Float[Array, "rows width heads dim"], block: TokenBatch
) -> Pool:
    """A ring is one page, which a row's table repeats. Of a block that would lap it, only the end is kept."""
    ring, width = rings.shape[2], k.shape[1]
    skipped = (block.counts - ring).clip(0)
    if width > ring:
        kept = (skipped[:, None] + jnp.arange(ring)[None])[..., None, None]
        k, v = (jnp.take_along_axis(each, kept, axis=1, mode="clip") for each in (k, v))
    starts, counts = (block.starts + skipped) % ring, block.counts - skipped
    return write(rings, k, v, Rows(rows[:, None].repeat(2, axis=1), starts + counts, starts, counts))
