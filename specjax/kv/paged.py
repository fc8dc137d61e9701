"""A model's KV in paged pools. Rolling back is a change of length: stale entries are never read."""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Real

from specjax.attention.packing import Packing
from specjax.attention.queries import LayerQueries, Queries
from specjax.attention.views import View
from specjax.models.parallel import BY_HEAD, REPLICATED, SHARDED, TensorParallel
from specjax.models.transformer import Features, Heads, Hidden, Model, TokenBatch, forward
from specjax_kernels import Backend, Partial, Pool, Rows, Selection, write

Pools: TypeAlias = tuple[Pool, ...]


def bytes_per_token(parallel: TensorParallel, dtype: jnp.dtype) -> int:
    """On each device."""
    return parallel.config.num_layers * parallel.heads()[1].size * 2 * parallel.config.head_dim * dtype.itemsize


def bytes_read(model: Model, tokens: Real[Array, " batch"]) -> Float[Array, " batch"]:
    """What attention over so many tokens reads, on all devices together."""
    return tokens.astype(jnp.float32) * (bytes_per_token(model.parallel, model.dtype) * model.parallel.devices)


def page_shape(model: Model, page_size: int) -> tuple[int, int, int]:
    """On each device."""
    return model.parallel.heads()[1].size, page_size, 2 * model.config.head_dim


def allocate(model: Model, pages: int, page_size: int) -> Pools:
    layers, shape = model.config.num_layers, (pages, *page_shape(model, page_size))
    return model.parallel.per_device(lambda: model.backend.allocate(layers, shape, model.dtype), (), SHARDED)()


class Reading(NamedTuple):
    """How a pass attends."""

    view: View = View()
    watched: tuple[int, ...] = ()  # layers whose queries it hands back
    room: int | None = None  # the most live tokens that the block can have, if it should be packed
    tapped: tuple[int, ...] = ()  # layers whose inputs it hands back

    def bytes(self, model: Model, block: TokenBatch) -> Float[Array, " batch"]:
        lengths = jnp.where(block.counts > 0, block.starts + block.counts, 0)
        return bytes_read(model, self.view.tokens_read(lengths, model.config.num_layers))


class Extended(NamedTuple):
    kv: Any
    hidden: Hidden
    queries: Queries
    features: Features | None


def extend(
    model: Model,
    pools: Pools,
    table: Int[Array, "batch table_width"],
    block: TokenBatch,
    reading: Reading = Reading(),
) -> Extended:
    """Runs a block of tokens, and stores their KV."""

    def on_device(model: Model, pools: Pools, table: Array, block: TokenBatch, view: View) -> tuple[Any, ...]:
        rows = Rows(table, block.starts + block.counts, block.starts, block.counts)
        # Always true, but it puts the writes after any scoring for the view: XLA would copy a pool to keep it.
        chosen = view.tokens_read(rows.lengths, 1) >= 0
        rows = rows._replace(counts=jnp.where(chosen, rows.counts, 0))
        keys, packing, queries = view.keys(rows), Packing(block, reading.room), {}

        def attend(pools: Pools, layer: int, *qkv: Heads) -> tuple[Pools, Heads]:
            q, k, v = map(packing.unpack, qkv)
            pools, attended = attend_layer(model.backend, pools, layer, q, k, v, rows, keys(layer))
            if layer in reading.watched:
                queries[layer] = LayerQueries(q, attended.logsumexp)
            return pools, packing.pack(attended.out)

        pools, hidden, features = forward(model, packing.block, attend, pools, reading.tapped)
        return pools, packing.unpack(hidden), queries, jax.tree.map(packing.unpack, features)

    run = model.parallel.per_device(
        on_device,
        (SHARDED, SHARDED, REPLICATED, REPLICATED, reading.view.spec),
        (SHARDED, REPLICATED, BY_HEAD, REPLICATED),
    )
    return Extended(*run(model, pools, table, block, reading.view))


def attend_layer(
    backend: Backend,
    pools: Pools,
    layer: int,
    q: Heads,
    k: Heads,
    v: Heads,
    rows: Rows,
    keys: tuple[Rows, Selection | None] | None = None,
) -> tuple[Pools, Partial]:
    """Writes to `rows`, and attends to `keys`: by default all of those rows."""
    pool, attended = write_and_attend(backend, pools[layer], q, k, v, rows, *(keys or (rows, None)))
    return (*pools[:layer], pool, *pools[layer + 1 :]), attended


@jax.jit(static_argnums=0)
def write_and_attend(
    backend: Backend,
    pool: Pool,
    q: Heads,
    k: Heads,
    v: Heads,
    rows: Rows,
    read: Rows,
    selected: Selection | None,
) -> tuple[Pool, Partial]:
    pool = write(pool, k, v, rows)
    if selected is None:
        return pool, backend.attend(q, pool, read)
    return pool, backend.attend_selected(q, pool, read, selected)
