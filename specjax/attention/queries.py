"""Queries saved from a forward pass.

With the cached keys, they give its attention scores without another pass.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.models.parallel import BY_HEAD
from specjax.models.transformer import Model


class LayerQueries(NamedTuple):
    q: Float[Array, "batch width heads dim"]  # after RoPE
    logsumexp: Float[Array, "batch width heads"]


Queries: TypeAlias = dict[int, LayerQueries]  # by layer


def no_queries(model: Model, layers: Iterable[int], batch: int, slots: int) -> Queries:
    shape = batch, slots, model.parallel.heads()[0].size

    def on_device() -> Queries:
        return {
            layer: LayerQueries(
                jnp.zeros((*shape, model.config.head_dim), jnp.float32), jnp.zeros(shape, jnp.float32)
            )
            for layer in layers
        }

    return model.parallel.per_device(on_device, (), BY_HEAD)()


@jax.jit
def save(saved: Queries, rows: Int[Array, " rows"], new: Queries, slots: Int[Array, "rows width"]) -> Queries:
    """Puts each new query in its slot. A negative slot drops it."""

    def put(old: Array, given: Array) -> Array:
        return old.at[rows[:, None], jnp.where(slots < 0, old.shape[1], slots)].set(given, mode="drop")

    return jax.tree.map(put, saved, {layer: new[layer] for layer in saved})
