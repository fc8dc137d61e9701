"""Turns a checkpoint into a `Model`, one layer at a time so that loading needs little extra memory."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from specjax.errors import SpecjaxError
from specjax.memory import require_memory
from specjax.models.checkpoint import Checkpoint, open_checkpoint, tensor_shapes
from specjax.models.config import ModelConfig
from specjax.models.transformer import Layer, Linear, Model
from specjax_kernels import Backend, Weight, select_backend

LOADING_THREADS = 2


def load_model(source: str | Path, *, dtype: DTypeLike = "bfloat16", backend: str = "auto") -> Model:
    """Loads a Hugging Face hub id or a folder.

    Args:
        source: A Llama, Qwen2 or Qwen3 checkpoint in safetensors.
        dtype: How weights and KV are stored, "bfloat16" or "float32".
        backend: The kernels to run on. "auto" takes the best ones for the platform.
    """
    return read_model(open_checkpoint(source), dtype, backend)


def parse_dtype(dtype: DTypeLike) -> jnp.dtype:
    for known in (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)):
        if dtype in (known.name, known.type, getattr(jnp, known.name)):
            return known
    raise SpecjaxError(f"dtype {dtype!r} is not supported; use bfloat16 or float32")


def parse_backend(name: str) -> Backend:
    try:
        return select_backend(name)
    except ValueError as error:
        raise SpecjaxError(str(error)) from error


def weight_bytes(config: ModelConfig, dtype: jnp.dtype) -> int:
    return sum(map(math.prod, tensor_shapes(config).values())) * dtype.itemsize


def read_model(checkpoint: Checkpoint, dtype: DTypeLike, backend_name: str) -> Model:
    config, dtype, backend = checkpoint.config, parse_dtype(dtype), parse_backend(backend_name)
    require_memory(weight_bytes(config, dtype), f"the weights of {checkpoint.name}")
    weights, shapes = checkpoint.open_weights(), tensor_shapes(config)

    def joined(names: tuple[str, ...], dtype: DTypeLike) -> np.ndarray:
        pieces = [weights.read(name).astype(dtype, copy=False) for name in names]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def vector(*names: str) -> jax.Array:
        return jax.device_put(joined(names, np.float32))

    def optional_vector(*names: str) -> jax.Array | None:
        return vector(*names) if names[0] in shapes else None

    def matrix(*names: str) -> Weight:
        return jax.device_put(backend.pack(joined(names, dtype)), may_alias=True)

    def linear(*modules: str) -> Linear:
        weight = matrix(*(f"{module}.weight" for module in modules))
        return Linear(weight, optional_vector(*(f"{module}.bias" for module in modules)))

    def layer(index: int) -> Layer:
        prefix = f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        return Layer(
            attention_norm=vector(f"{prefix}.input_layernorm.weight"),
            qkv=linear(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj"),
            q_norm=optional_vector(f"{attention}.q_norm.weight"),
            k_norm=optional_vector(f"{attention}.k_norm.weight"),
            output=linear(f"{attention}.o_proj"),
            mlp_norm=vector(f"{prefix}.post_attention_layernorm.weight"),
            gate_up=linear(f"{mlp}.gate_proj", f"{mlp}.up_proj"),
            down=linear(f"{mlp}.down_proj"),
        )

    # The largest tensors go first, while there is most room for their unpacked copies.
    embedding = matrix("model.embed_tokens.weight")
    head = None if config.tied_head else matrix("lm_head.weight")
    with ThreadPoolExecutor(LOADING_THREADS) as pool:
        layers = tuple(pool.map(layer, range(config.num_layers)))
    return Model(embedding, layers, vector("model.norm.weight"), head, config, dtype, backend)
