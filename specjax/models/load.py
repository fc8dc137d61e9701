"""Turns a checkpoint, or arrays in memory, into a `Model`."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from specjax.models.checkpoint import Checkpoint, open_checkpoint
from specjax.models.config import ModelConfig
from specjax.models.from_arrays import model_from_arrays
from specjax.models.in_memory import Arrays
from specjax.models.parallel import TensorParallel, chosen_devices, make_mesh
from specjax.models.shards import build_model
from specjax.models.sizes import weight_bytes
from specjax.models.transformer import Model
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.free_memory import require_memory
from specjax_kernels import INT4, INT8, PAGE_SIZE, Backend, Quantization, select_backend

KV_DTYPES = ("auto", "int8")


def load_model(
    source: str | Path,
    *,
    weights: Any = None,
    dtype: DTypeLike = "auto",
    backend: str = "auto",
    tensor_parallel: int = 1,
    mesh: Mesh | None = None,
    int4: bool = False,
    int8: bool = False,
    kv_dtype: str = "auto",
) -> Model:
    """Loads a Hugging Face hub id or a folder.

    Args:
        source: A Llama, Mistral, Phi-3/4, Qwen2/3, Qwen3-MoE, SmolLM3 or InternLM2 checkpoint in safetensors.
            Matrices that it stores in FP8 or in 4 bits stay so.
        weights: NumPy or JAX arrays under Transformers' names, flat or nested, to take in the place of the
            checkpoint's. They are copied, and may be sharded or traced. Only the source's config is then read.
        dtype: How weights and KV are stored: "bfloat16", "float16" or "float32". "auto" takes the
            smallest that loses none of the checkpoint's bits.
        backend: The kernels to run on. "auto" takes the best ones for the platform.
        tensor_parallel: How many devices to split it over. A target and its drafter must agree.
        mesh: Your own mesh, in place of `tensor_parallel`. The model is split over the axis named "model", if
            there is one, and copied along the others.
        int4: Rounds the matrices to 4 bits. That is lossless for a draft model, and lossy for a target.
        int8: The same, to 8 bits.
        kv_dtype: "int8" rounds the model's keys and values as they are cached, which is lossy for a target.
            "auto" keeps them in `dtype`.
    """
    if int4 and int8:
        raise SpecjaxError("int4 and int8 both round the same weights; give only one")
    quantization = INT4 if int4 else INT8 if int8 else None
    check_dtype(dtype)
    devices = chosen_devices(tensor_parallel, mesh)
    checkpoint = open_checkpoint(source)
    check_kv_dtype(kv_dtype, checkpoint.config)
    kernels = parse_backend(backend, [checkpoint.config])
    if weights is not None:
        arrays = Arrays(weights, dataclasses.replace(checkpoint.config, format=None))
        parallel = TensorParallel(arrays.config, make_mesh(devices))
        chosen = _holding(arrays.matrix_dtypes, dtype, arrays.config, kernels)
        if not arrays.are_traced:
            _require_room(checkpoint.name, parallel, quantization or chosen)
        return with_kv_dtype(model_from_arrays(arrays, parallel, chosen, kernels, quantization), kv_dtype)
    # A model that cannot fit is refused before its weights are downloaded.
    least = parse_dtype(jnp.bfloat16 if is_auto(dtype) else dtype)
    _require_room(checkpoint.name, TensorParallel(checkpoint.config, make_mesh(devices)), quantization or least)
    model = read_model(checkpoint, resolve_dtype(dtype, checkpoint, kernels), kernels, devices, quantization)
    return with_kv_dtype(model, kv_dtype)


def check_kv_dtype(kv_dtype: str, config: ModelConfig) -> None:
    if not (isinstance(kv_dtype, str) and kv_dtype in KV_DTYPES):
        raise SpecjaxError(f'kv_dtype can be "auto" or "int8", not {quoted(kv_dtype)}')
    if kv_dtype == "int8" and config.head_dim % 4:  # The CPU's kernels read four channels at a time.
        raise SpecjaxError(f"kv_dtype int8 needs a head size that 4 divides, not {config.head_dim}; use auto")


def with_kv_dtype(model: Model, kv_dtype: str) -> Model:
    """Returns the model with one of `KV_DTYPES` for its KV. The two share their weights."""
    return dataclasses.replace(model, kv_dtype=model.dtype if kv_dtype == "auto" else jnp.dtype(kv_dtype))


def is_auto(dtype: DTypeLike) -> bool:
    return isinstance(dtype, str) and dtype == "auto"


def check_dtype(dtype: DTypeLike) -> None:
    if not is_auto(dtype):
        parse_dtype(dtype)


def parse_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Reads any dtype but "auto"."""
    if isinstance(dtype, str | type | jnp.dtype):
        for known in map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32)):
            if dtype in (known.name, known.type, getattr(jnp, known.name)):
                return known
    raise SpecjaxError(f"dtype {quoted(dtype)} is not supported; use auto, bfloat16, float16 or float32")


def resolve_dtype(dtype: DTypeLike, checkpoint: Checkpoint, backend: Backend | None = None) -> jnp.dtype:
    """Returns the named dtype, or for "auto" the backend's smallest that holds every matrix exactly.

    "auto" downloads the weights, since config.json often misstates their dtype. Norms and biases have no
    say, being kept in float32.
    """
    stored = checkpoint.open_weights().matrix_dtypes if is_auto(dtype) else set()
    return _holding(stored, dtype, checkpoint.config, backend)


def _holding(
    stored: set[jnp.dtype], dtype: DTypeLike, config: ModelConfig, backend: Backend | None
) -> jnp.dtype:
    wanted = stored if is_auto(dtype) else {parse_dtype(dtype)}
    chosen = wanted.pop() if len(wanted) == 1 else jnp.dtype(jnp.float32)
    if chosen != jnp.float16:
        return chosen
    backend = backend or parse_backend("auto", [config])
    if backend.supports(chosen):
        return chosen
    if not is_auto(dtype):
        raise SpecjaxError(
            f"the {backend.name} backend has no float16 here; use dtype auto, float32 or bfloat16"
        )
    return jnp.dtype(jnp.float32)


def parse_backend(name: str, configs: Iterable[ModelConfig] = (), page_size: int = PAGE_SIZE) -> Backend:
    """Returns one backend that can run all of these models."""
    try:
        return select_backend(name, tuple(config.head_dim for config in configs), page_size)
    except ValueError as error:
        raise SpecjaxError(str(error)) from error


def read_model(
    checkpoint: Checkpoint,
    dtype: jnp.dtype,
    backend: Backend,
    devices: int | Mesh,
    quantization: Quantization | None = None,
) -> Model:
    weights = checkpoint.open_weights()
    parallel = TensorParallel(weights.config, make_mesh(devices))
    _require_room(checkpoint.name, parallel, quantization or dtype)
    return build_model(
        weights.read,
        parallel,
        resolve_dtype(dtype, checkpoint, backend),
        backend,
        quantization,
        weights.read_quantized,
    )


def _require_room(name: str, parallel: TensorParallel, dtype: jnp.dtype | Quantization) -> None:
    remedy = "use a smaller model or more devices"
    if dtype.name == "float32":
        remedy = f"halve them with --dtype bfloat16, which rounds them, or {remedy}"
    devices = 1 if parallel.mesh is None else parallel.mesh.size
    require_memory(weight_bytes(parallel, dtype), devices, f"the weights of {name}", remedy)
