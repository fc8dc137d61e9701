"""The bytes that KV takes."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from specjax.models.parallel import TensorParallel
from specjax.models.transformer import Model


def bytes_per_token(parallel: TensorParallel, dtype: jnp.dtype) -> int:
    """Returns the bytes that one token's keys and values take on each device, over all layers."""
    return parallel.config.num_layers * parallel.heads()[1].size * 2 * parallel.config.head_dim * dtype.itemsize


def bytes_read(model: Model, tokens: Real[Array, " batch"]) -> Float[Array, " batch"]:
    """Returns the bytes that attention over this many tokens reads, on all devices together."""
    return tokens.astype(jnp.float32) * (bytes_per_token(model.parallel, model.dtype) * model.parallel.devices)


def page_shape(model: Model, page_size: int) -> tuple[int, int, int]:
    """Returns the shape of one layer's page on each device."""
    return model.parallel.heads()[1].size, page_size, 2 * model.config.head_dim
