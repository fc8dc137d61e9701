"""A model's KV in paged pools. Rolling back is a change of length: stale entries are never read."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.models.split import OWN, SHARED, Split
from specjax.models.transformer import Block, Heads, Hidden, Model, forward
from specjax_kernels import Backend, Partial, Pool, Rows, write

Pools: TypeAlias = tuple[Pool, ...]


def bytes_per_token(split: Split, dtype: jnp.dtype) -> int:
    """On each device."""
    return split.config.num_layers * split.heads()[1].size * 2 * split.config.head_dim * dtype.itemsize


def bytes_read(model: Model, tokens: Int[Array, " batch"]) -> Float[Array, " batch"]:
    """What attention over so many tokens reads, on all devices together."""
    return tokens.astype(jnp.float32) * (bytes_per_token(model.split, model.dtype) * model.split.devices)


def page_shape(model: Model, page_size: int) -> tuple[int, int, int]:
    """On each device."""
    return model.split.heads()[1].size, page_size, 2 * model.config.head_dim


def allocate(model: Model, pages: int, page_size: int) -> Pools:
    layers, shape = model.config.num_layers, (pages, *page_shape(model, page_size))
    return model.split.per_device(lambda: model.backend.allocate(layers, shape, model.dtype), (), OWN)()


def extend(
    model: Model, pools: Pools, table: Int[Array, "batch table_width"], block: Block
) -> tuple[Pools, Hidden]:
    """Runs a block of tokens, and stores their KV."""

    def on_device(model: Model, pools: Pools, table: Array, block: Block) -> tuple[Pools, Hidden]:
        rows = Rows(table, block.starts + block.counts, block.starts, block.counts)

        def attend(pools: Pools, layer: int, q: Heads, k: Heads, v: Heads) -> tuple[Pools, Heads]:
            pools, attended = attend_layer(model.backend, pools, layer, q, k, v, rows)
            return pools, attended.out

        return forward(model, block, attend, pools)

    run = model.split.per_device(on_device, (OWN, OWN, SHARED, SHARED), (OWN, SHARED))
    return run(model, pools, table, block)


def attend_layer(
    backend: Backend, pools: Pools, layer: int, q: Heads, k: Heads, v: Heads, rows: Rows
) -> tuple[Pools, Partial]:
    pool, attended = write_and_attend(backend, pools[layer], q, k, v, rows)
    return (*pools[:layer], pool, *pools[layer + 1 :]), attended


@jax.jit(static_argnums=0)
def write_and_attend(
    backend: Backend, pool: Pool, q: Heads, k: Heads, v: Heads, rows: Rows
) -> tuple[Pool, Partial]:
    pool = write(pool, k, v, rows)
    return pool, backend.attend(q, pool, rows)
