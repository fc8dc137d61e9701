"""A model's KV in paged pools. Rolling back is a change of length: stale entries are never read."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.models.split import OWN, SHARED, Split
from specjax.models.transformer import Heads, Hidden, Model, forward
from specjax.structs import part
from specjax_kernels import Backend, Pool, Rows, write

Pools: TypeAlias = tuple[Pool, ...]


@part
class Capacity:
    """The sizes that a decoder's state is compiled for."""

    batch: int
    context: int  # tokens in one row: its prompt and its output
    pages: int  # shared by all rows
    page_size: int

    @property
    def table_width(self) -> int:
        return -(-self.context // self.page_size)


def bytes_per_token(split: Split, dtype: jnp.dtype) -> int:
    """On each device."""
    return split.config.num_layers * split.heads()[1].size * 2 * split.config.head_dim * dtype.itemsize


def bytes_read(model: Model, tokens: Int[Array, " batch"]) -> Float[Array, " batch"]:
    """What attention over so many tokens reads, on all devices together."""
    return tokens.astype(jnp.float32) * (bytes_per_token(model.split, model.dtype) * model.split.devices)


def allocate(model: Model, capacity: Capacity) -> Pools:
    config, split = model.config, model.split
    shape = (capacity.pages, split.heads()[1].size, capacity.page_size, 2 * config.head_dim)
    return split.per_device(lambda: model.backend.allocate(config.num_layers, shape, model.dtype), (), OWN)()


def extend(
    model: Model,
    pools: Pools,
    table: Int[Array, "batch table_width"],
    tokens: Int[Array, "batch width"],
    starts: Int[Array, " batch"],
    counts: Int[Array, " batch"],
) -> tuple[Pools, Hidden]:
    """Runs each row's first `count` tokens at positions from `start` on, and stores their KV."""

    def on_device(model: Model, pools: Pools, tokens: Array, rows: Rows) -> tuple[Pools, Hidden]:
        def attend(pools: Pools, layer: int, q: Heads, k: Heads, v: Heads) -> tuple[Pools, Heads]:
            pool, out = write_and_attend(model.backend, pools[layer], q, k, v, rows)
            return (*pools[:layer], pool, *pools[layer + 1 :]), out

        offsets = jnp.arange(tokens.shape[1])[None]
        return forward(
            model, tokens, rows.starts[:, None] + offsets, offsets < rows.counts[:, None], attend, pools
        )

    run = model.split.per_device(on_device, (OWN, OWN, SHARED, SHARED), (OWN, SHARED))
    return run(model, pools, tokens, Rows(table, lengths=starts + counts, starts=starts, counts=counts))


@jax.jit(static_argnums=0)
def write_and_attend(
    backend: Backend, pool: Pool, q: Heads, k: Heads, v: Heads, rows: Rows
) -> tuple[Pool, Heads]:
    pool = write(pool, k, v, rows)
    return pool, backend.attend(q, pool, rows).out
