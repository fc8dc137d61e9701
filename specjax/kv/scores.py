"""How much attention each token drew from saved queries. Scoring reads keys, and no values."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.attention.heads import HeadIds, layers_of
from specjax.attention.queries import LayerQueries, Queries
from specjax.kv.sizes import key_bytes
from specjax.kv.tables import PageTable
from specjax.models.parallel import BY_HEAD, BY_KV_HEAD, REPLICATED, SHARDED
from specjax.models.transformer import Model
from specjax_kernels import Pool, Rows, select_heads
from specjax_kernels.reference import Reduce


class Reach(NamedTuple):
    """Says which keys some queries read: each row's first `counts` queries read its first `lengths` tokens."""

    table: PageTable
    lengths: Int[Array, " batch"]
    counts: Int[Array, " batch"]

    def rows(self, width: int) -> Rows:
        return Rows(self.table.pages, self.lengths, self.lengths - 1, self.counts, width)

    @property
    def keys(self) -> Int[Array, " batch"]:
        return jnp.where(self.counts > 0, self.lengths, 0)


def layer_scores(
    model: Model, pool: Pool, queries: LayerQueries, reach: Reach, reduce: Reduce
) -> Float[Array, "batch kv_heads context"]:
    """Returns one layer's attention probabilities, reduced over the queries and each GQA group."""

    def on_device(pool: Pool, queries: LayerQueries, reach: Reach) -> Array:
        q, logsumexp = (each.reshape(-1, *each.shape[2:]) for each in queries)
        return model.backend.token_scores(q, pool, reach.rows(queries.q.shape[1]), logsumexp, reduce)

    return model.parallel.per_device(on_device, (SHARDED, BY_HEAD, REPLICATED), BY_KV_HEAD)(
        pool, queries, reach
    )


def each_heads_scores(
    model: Model, pool: Pool, queries: LayerQueries, reach: Reach, heads: Sequence[int]
) -> Float[Array, "batch heads context"]:
    """Scores some query heads of one layer, reading no other head's keys.

    Each head's scores are scaled to sum to 1 in rows that have queries.

    That scaling also makes up for a logsumexp that was taken over only some of the keys.
    """
    parallel = model.parallel
    shares = [parallel.heads(device)[0] for device in range(parallel.devices)]
    own = np.array(
        [[head - start if start <= head < stop else -1 for head in heads] for start, stop, _ in shares]
    )

    def on_device(pool: Pool, queries: LayerQueries, reach: Reach) -> Array:
        here, (batch, width, count, _) = jnp.asarray(own, jnp.int32)[parallel.device()], queries.q.shape
        pool, rows = select_heads(pool, reach.rows(width), here.clip(0) // (count // pool.kv_heads))
        rows = replace(rows, counts=jnp.where(jnp.tile(here, batch) >= 0, rows.counts, 0))
        q, logsumexp = (
            each[:, :, here.clip(0)].swapaxes(1, 2).reshape(-1, 1, *each.shape[3:]) for each in queries
        )
        scores = model.backend.token_scores(q, pool, rows, logsumexp, jnp.sum).clip(max=1e30)
        return parallel.total(
            (scores / model.backend.row_sums(scores).clip(1e-30)).reshape(batch, len(heads), -1)
        )

    return parallel.per_device(on_device, (SHARDED, BY_HEAD, REPLICATED), REPLICATED)(pool, queries, reach)


def head_scores(
    model: Model, pools: Sequence[Pool], queries: Queries, reach: Reach, heads: HeadIds
) -> tuple[Float[Array, "batch context"], Float[Array, " batch"]]:
    """Returns attention summed over a few heads, and the bytes read for it."""
    by_layer = [
        each_heads_scores(
            model, pools[layer], queries[layer], reach, [head for at, head in heads if at == layer]
        )
        for layer in layers_of(heads)
    ]
    per_token = len(heads) * key_bytes(model.config.head_dim, model.kv_dtype)
    # Not a reduction, which XLA's CPU runtime hands to threads that must wait for the kernels' own.
    total = functools.reduce(jnp.add, jnp.unstack(jnp.concatenate(by_layer, axis=1), axis=1))
    return total, reach.keys.astype(jnp.float32) * per_token
