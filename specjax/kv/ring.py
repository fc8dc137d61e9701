"""A cache of fixed size, for a model that attends to sinks and a sliding window (arXiv:2309.17453)."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.kv.capacity import Capacity
from specjax.kv.paged import PagedKV
from specjax.models.parallel import REPLICATED, SHARDED
from specjax.models.rope import Angles, DynamicScaling, LongScaling, Rope, rotate, rotation
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Heads, Hidden, Model, Projected, computed_once, forward
from specjax.utils.structs import pytree, static
from specjax_kernels import Backend, Pool, Rows, merge


@pytree
class RingKV:
    """Each row owns equally many pages. The first hold its sinks, and the rest are a ring buffer.

    The model reads a row's text without the `skipped` tokens that follow the sinks, and RoPE does not count
    those. A token's place follows from its position, so rolling back moves nothing.
    """

    pools: tuple[Pool, ...]
    skipped: Int[Array, " batch"]
    sinks: int = static()
    window: int = static()
    context: int = static()

    @staticmethod
    def allocate(model: Model, capacity: Capacity, sinks: int, window: int, spare: int) -> "RingKV":
        """`spare` is the most tokens that a pass writes, or that are rolled back, at once."""
        own = min(
            capacity.pages_for(sinks) + capacity.pages_for(window + spare), capacity.pages_for(capacity.context)
        )
        pools = PagedKV.allocate(model, capacity.batch * own, capacity.page_size).pools
        return RingKV(pools, jnp.zeros(capacity.batch, jnp.int32), sinks, window, capacity.context)

    def table(self, rows: Int[Array, " rows"]) -> Int[Array, "rows table_width"]:
        """Lists the sinks' pages once, and then the ring's over and over."""
        own, size = self.pools[0].num_pages // len(self.skipped), self.pools[0].page_size
        first, entries = -(-self.sinks // size), jnp.arange(-(-self.context // size), dtype=jnp.int32)
        pages = jnp.where(entries < first, entries, first + (entries - first) % max(1, own - first))
        return rows[:, None].astype(jnp.int32) * own + pages[None]

    def extend(
        self, model: Model, rows: Int[Array, " rows"], text: Int[Array, "rows context"], inputs: TokenBatch
    ) -> tuple["RingKV", Hidden]:
        """Runs new tokens and stores their KV.

        To the caller, the sinks lie just before the first token that was not skipped. Their ids come from
        the start of `text`.
        """
        inputs = replace(inputs, starts=inputs.starts - self.skipped[rows])
        positions = inputs.unpack(inputs.positions)
        sinks = inputs.pack(jnp.take_along_axis(text, positions, axis=1, mode="clip"))
        inputs = replace(inputs, tokens=jnp.where(inputs.positions < self.sinks, sinks, inputs.tokens))
        run = model.parallel.per_device(
            functools.partial(run_on_ring, self.sinks, self.window),
            (SHARDED, SHARDED, REPLICATED, REPLICATED),
            (SHARDED, REPLICATED),
        )
        pools, hidden = run(unstretched(model), self.pools, self.table(rows), inputs)
        return replace(self, pools=pools), hidden


def run_on_ring(
    sinks: int,
    window: int,
    model: Model,
    pools: tuple[Pool, ...],
    table: Int[Array, "rows table_width"],
    inputs: TokenBatch,
) -> tuple[tuple[Pool, ...], Hidden]:
    """Runs one device's share of a pass. What a query sees depends only on its position, not on the pass."""
    config, recent = model.config, inputs.rows(table)
    # Moved back by the window, the causal mask shows each query just the sinks that its window has left.
    oldest = replace(
        recent,
        table=table[:, : sinks // pools[0].page_size + 1],
        lengths=(recent.lengths - window).clip(0, sinks),
        starts=recent.starts - window,
    )
    # Queries are turned back for the sinks, so no key is ever farther away than in a text that just fits.
    excess = (inputs.positions - (sinks + window - 1)).clip(0)

    def turned_back() -> Angles:
        cos, sin = rotation(config.rope, config.head_dim, -excess, excess)
        return cos / config.rope.amplitude, sin / config.rope.amplitude

    back = computed_once(turned_back, inputs.live.any())

    def attend(_: None, layer: int, new: Projected) -> tuple[None, Pool, Heads]:
        angles = None if layer in config.no_rope_layers else back
        pool, out = write_and_attend(model.backend, window, pools[layer], new.heads, recent, oldest, angles)
        return None, pool, out

    _, written, states = forward(model, inputs, attend, None)
    return tuple(written), states[-1]


@jax.jit(static_argnums=(0, 1))
def write_and_attend(
    backend: Backend,
    window: int,
    pool: Pool,
    qkv: tuple[Heads, Heads, Heads],
    recent: Rows,
    sinks: Rows,
    back: Angles | None,
) -> tuple[Pool, Heads]:
    """It is jitted so that a deep model traces it once."""
    q, k, v = qkv
    pool = backend.write(pool, k, v, recent)
    to_sinks = backend.attend(q if back is None else rotate(q, *back), pool, sinks)
    return pool, merge(backend.attend(q, pool, recent, window=window), to_sinks).out


def unstretched(model: Model) -> Model:
    """Returns the model as it runs on a ring, whose sinks and window must fit in the context that it gives.

    That context is within the model's own sliding window, and within the original one of any RoPE scaling that
    follows the text's length.
    """
    config, scaling = model.config, model.config.rope.scaling
    if isinstance(scaling, DynamicScaling):
        config = replace(config, rope=Rope(config.rope.theta), context_length=scaling.original_length)
    elif isinstance(scaling, LongScaling):
        rope = replace(config.rope, scaling=replace(scaling, long_factors=scaling.short_factors))
        config = replace(config, rope=rope, context_length=min(config.context_length, scaling.original_length))
    if config.window:
        config = replace(config, context_length=min(config.context_length, config.window.size), window=None)
    return model if config is model.config else replace(model, parallel=replace(model.parallel, config=config))
