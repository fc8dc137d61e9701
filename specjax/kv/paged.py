"""A model's KV in paged pools. Rolling back is a change of length: stale entries are never read."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.models.config import ModelConfig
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


def bytes_per_token(config: ModelConfig, dtype: jnp.dtype) -> int:
    return config.num_layers * config.num_kv_heads * 2 * config.head_dim * dtype.itemsize


def allocate(model: Model, capacity: Capacity) -> Pools:
    config = model.config
    shape = (capacity.pages, config.num_kv_heads, capacity.page_size, 2 * config.head_dim)
    return model.backend.allocate(config.num_layers, shape, model.dtype)


def extend(
    model: Model,
    pools: Pools,
    table: Int[Array, "batch table_width"],
    tokens: Int[Array, "batch width"],
    starts: Int[Array, " batch"],
    counts: Int[Array, " batch"],
) -> tuple[Pools, Hidden]:
    """Runs each row's first `count` tokens at positions from `start` on, and stores their KV."""
    rows = Rows(table, lengths=starts + counts, starts=starts, counts=counts)

    def attend(pools: Pools, layer: int, q: Heads, k: Heads, v: Heads) -> tuple[Pools, Heads]:
        pool, out = write_and_attend(model.backend, pools[layer], q, k, v, rows)
        return (*pools[:layer], pool, *pools[layer + 1 :]), out

    offsets = jnp.arange(tokens.shape[1])[None]
    return forward(model, tokens, starts[:, None] + offsets, offsets < counts[:, None], attend, pools)


@jax.jit(static_argnums=0)
def write_and_attend(
    backend: Backend, pool: Pool, q: Heads, k: Heads, v: Heads, rows: Rows
) -> tuple[Pool, Heads]:
    pool = write(pool, k, v, rows)
    return pool, backend.attend(q, pool, rows).out
