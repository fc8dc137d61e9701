"""Turns a checkpoint into a `Model`."""

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path

import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.errors import SpecjaxError
from specjax.memory import require_memory
from specjax.models.checkpoint import Checkpoint, open_checkpoint, tensor_shapes
from specjax.models.config import ModelConfig
from specjax.models.shards import build_model
from specjax.models.split import Split, make_mesh
from specjax.models.transformer import Model
from specjax_kernels import PAGE_SIZE, Backend, select_backend


def load_model(
    source: str | Path,
    *,
    dtype: DTypeLike = "bfloat16",
    backend: str = "auto",
    tensor_parallel: int = 1,
    int8: bool = False,
) -> Model:
    """Loads a Hugging Face hub id or a folder.

    Args:
        source: A Llama, Qwen2, Qwen3 or InternLM2 checkpoint in safetensors.
        dtype: How weights and KV are stored, "bfloat16" or "float32".
        backend: The kernels to run on. "auto" takes the best ones for the platform.
        tensor_parallel: How many devices to split it over. A target and its drafter must agree.
        int8: Rounds the matrices to 8 bits. That is lossless for a draft model, and lossy for a target.
    """
    checkpoint = open_checkpoint(source)
    return read_model(
        checkpoint, parse_dtype(dtype), parse_backend(backend, [checkpoint.config]), tensor_parallel, int8
    )


def parse_dtype(dtype: DTypeLike) -> jnp.dtype:
    for known in (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)):
        if dtype in (known.name, known.type, getattr(jnp, known.name)):
            return known
    raise SpecjaxError(f"dtype {dtype!r} is not supported; use bfloat16 or float32")


def parse_backend(name: str, configs: Iterable[ModelConfig] = (), page_size: int = PAGE_SIZE) -> Backend:
    """One backend that serves all of these models."""
    try:
        return select_backend(name, tuple(config.head_dim for config in configs), page_size)
    except ValueError as error:
        raise SpecjaxError(str(error)) from error


def weight_bytes(split: Split, dtype: DTypeLike) -> int:
    """On each device."""
    queries, keys = split.heads()
    own = dataclasses.replace(
        split.config,
        num_heads=queries.size,
        num_kv_heads=keys.size,
        intermediate_size=split.mlp().size,
        vocab_size=split.vocabulary().size,
    )
    return sum(map(math.prod, tensor_shapes(own).values())) * jnp.dtype(dtype).itemsize


def read_model(
    checkpoint: Checkpoint, dtype: jnp.dtype, backend: Backend, devices: int, int8: bool = False
) -> Model:
    split = Split(checkpoint.config, make_mesh(devices))
    require_memory(
        weight_bytes(split, jnp.int8 if int8 else dtype), devices, f"the weights of {checkpoint.name}"
    )
    return build_model(checkpoint.open_weights().read, split, dtype, backend, int8)
