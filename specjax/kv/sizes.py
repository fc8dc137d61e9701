"""The bytes that KV takes."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from specjax.models.config import ModelConfig
from specjax.models.parallel import TensorParallel
from specjax.models.transformer import Model

SCALE_BYTES = 4  # An int8 key or value comes with a float32.


def key_bytes(head_dim: int, kv_dtype: jnp.dtype) -> int:
    """Returns the bytes of one token's key in one head. Its value takes as many."""
    return head_dim * kv_dtype.itemsize + (SCALE_BYTES if kv_dtype == jnp.int8 else 0)


def bytes_per_token(parallel: TensorParallel, kv_dtype: jnp.dtype) -> int:
    """Returns the bytes that one token's keys and values take on each device, over all layers."""
    config, kv_heads = parallel.config, parallel.heads()[1].size
    return config.num_layers * kv_heads * 2 * key_bytes(config.head_dim, kv_dtype)


def keys_read(
    config: ModelConfig, lengths: Real[Array, " batch"], queries: Real[Array, " batch"] | int = 1
) -> Float[Array, " batch"]:
    """Returns the keys that each row's last `queries` see between them, on average over the layers."""
    keys = lengths.astype(jnp.float32)
    if (window := config.window) is None:
        return keys
    unseen = (keys - jnp.asarray(window.size + queries - 1, jnp.float32)).clip(0)
    return keys - unseen * (len(window.layers) / config.num_layers)


def bytes_read(model: Model, tokens: Real[Array, " batch"]) -> Float[Array, " batch"]:
    """Returns the bytes that attention over this many tokens reads, on all devices together."""
    return tokens.astype(jnp.float32) * (
        bytes_per_token(model.parallel, model.kv_dtype) * model.parallel.devices
    )


def page_shape(model: Model, page_size: int) -> tuple[int, int, int]:
    """Returns the shape of one layer's page on each device."""
    return model.parallel.heads()[1].size, page_size, 2 * model.config.head_dim
