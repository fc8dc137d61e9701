"""How much attention each token drew from saved queries. Scoring reads keys, and no values."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.attention.queries import LayerQueries, Queries
from specjax.kv.paged import Pools, bytes_read
from specjax.models.config import ModelConfig
from specjax.models.parallel import BY_HEAD, REPLICATED, SHARDED
from specjax.models.transformer import Model
from specjax.utils.errors import SpecjaxError, quoted
from specjax_kernels import Pool, Rows, select_heads
from specjax_kernels.reference import Reduce

HeadIds: TypeAlias = tuple[tuple[int, int], ...]  # (layer, query head), both from 0


class Reach(NamedTuple):
    """Each row's first `count` queries score its first `length` tokens, all of which they saw."""

    table: Int[Array, "batch table_width"]
    lengths: Int[Array, " batch"]
    counts: Int[Array, " batch"]

    @property
    def rows(self) -> Rows:
        return Rows(self.table, self.lengths, self.lengths - 1, self.counts)

    @property
    def keys(self) -> Int[Array, " batch"]:
        return jnp.where(self.counts > 0, self.lengths, 0)


def layer_scores(
    model: Model, pools: Pools, queries: Queries, reach: Reach, reduce: Reduce
) -> tuple[Float[Array, "layers batch kv_heads context"], Float[Array, " batch"]]:
    """Probabilities reduced over the queries and each GQA group, and the bytes read for them."""

    def on_device(pools: Pools, queries: Queries, reach: Reach) -> Array:
        score = jax.jit(model.backend.token_scores, static_argnums=4)
        layers = sorted(queries.items())
        return jnp.stack([score(q, pools[layer], reach.rows, total, reduce) for layer, (q, total) in layers])

    scores = model.parallel.per_device(on_device, (SHARDED, BY_HEAD, REPLICATED), BY_HEAD)(
        pools, queries, reach
    )
    return scores, bytes_read(model, reach.keys) * (len(queries) / model.config.num_layers / 2)


def each_heads_scores(
    model: Model, pool: Pool, queries: LayerQueries, reach: Reach, heads: Sequence[int]
) -> Float[Array, "batch heads context"]:
    """For some query heads of one layer, reading no other head's keys. A row with queries sums to 1.

    That scaling also makes up for a logsumexp that was taken over only some of the keys.
    """
    parallel = model.parallel
    shares = [parallel.heads(device)[0] for device in range(parallel.devices)]
    own = np.array(
        [[head - start if start <= head < stop else -1 for head in heads] for start, stop, _ in shares]
    )

    def on_device(pool: Pool, queries: LayerQueries, reach: Reach) -> Array:
        here, (batch, width, count, _) = jnp.asarray(own, jnp.int32)[parallel.device()], queries.q.shape
        pool, rows = select_heads(pool, reach.rows, here.clip(0) // (count // pool.shape[1]))
        rows = rows._replace(counts=jnp.where(jnp.tile(here, batch) >= 0, rows.counts, 0))
        q, logsumexp = (
            each[:, :, here.clip(0)].swapaxes(1, 2).reshape(-1, width, 1, *each.shape[3:]) for each in queries
        )
        scores = model.backend.token_scores(q, pool, rows, logsumexp, jnp.sum).clip(max=1e30)
        return parallel.total(
            (scores / model.backend.row_sums(scores).clip(1e-30)).reshape(batch, len(heads), -1)
        )

    return parallel.per_device(on_device, (SHARDED, BY_HEAD, REPLICATED), REPLICATED)(pool, queries, reach)


def head_scores(
    model: Model, pools: Pools, queries: Queries, reach: Reach, heads: HeadIds
) -> tuple[Float[Array, "batch context"], Float[Array, " batch"]]:
    """Attention summed over a few heads, and the bytes read for it."""
    by_layer = [
        each_heads_scores(
            model, pools[layer], queries[layer], reach, [head for at, head in heads if at == layer]
        )
        for layer in layers_of(heads)
    ]
    key_bytes = len(heads) * model.config.head_dim * model.dtype.itemsize
    # Not a reduction, which XLA's CPU runtime hands to threads that must wait for the kernels' own.
    return functools.reduce(jnp.add, jnp.unstack(jnp.concatenate(by_layer, axis=1), axis=1)), reach.keys.astype(
        jnp.float32
    ) * key_bytes


def layers_of(heads: HeadIds) -> tuple[int, ...]:
    return tuple(sorted({layer for layer, _ in heads}))


def as_head_ids(pairs: object) -> HeadIds:
    """From any sequence of pairs, such as JSON's lists."""
    try:
        heads = np.array(pairs)
    except ValueError:
        heads = np.array(None)
    if heads.shape != (0,) and (heads.shape[1:] != (2,) or heads.dtype.kind not in "iu" or (heads < 0).any()):
        raise SpecjaxError(f"heads must be pairs of (layer, head), each from 0, not {quoted(pairs)}")
    return tuple((layer, head) for layer, head in heads.tolist())


def check_heads(heads: HeadIds, config: ModelConfig) -> None:
    for layer, head in heads:
        if layer >= config.num_layers or head >= config.num_heads:
            raise SpecjaxError(
                f"there is no head {head} in layer {layer} of a model with {config.num_layers} layers of "
                f"{config.num_heads} heads; calibrate for these models"
            )
