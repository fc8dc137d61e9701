"""Builds a `Model` from a trainer's arrays, where they lie: on the host, on devices, or under `jit`."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from specjax.models.in_memory import Arrays, Tensor, replicated
from specjax.models.layouts import stored_name
from specjax.models.parallel import REPLICATED, SHARDED, TensorParallel
from specjax.models.shards import Make, Shard, build_model, join_pieces
from specjax.models.transformer import Model
from specjax_kernels import Backend, Quantization

TENSORS_IN_USE = 32  # about those of the layers that are being built at once


def model_from_arrays(
    arrays: Arrays,
    parallel: TensorParallel,
    dtype: jnp.dtype,
    backend: Backend,
    quantization: Quantization | None = None,
) -> Model:
    """The model shares no memory with the arrays, and has finished reading them when this returns."""
    if arrays.are_on_host:  # NumPy then does the work, so nothing compiles.
        # Each device reads a share, so a sharded array is put together only once for all of them.
        whole = functools.lru_cache(TENSORS_IN_USE)(arrays.on_host)

        def read(name: str, *slices: slice) -> np.ndarray:
            return np.array(whole(name)[slices], order="C")

        return build_model(read, parallel, dtype, backend, quantization)

    def on_devices(make: Make, which: str | int) -> Any:
        if isinstance(which, str):
            name = stored_name(arrays.config, which)
            tensors = {name: arrays.tensors[name]}
        else:  # A layer goes under the names of the first of its kind, so that they share one program.
            kinds = [arrays.config.experts_in(layer) for layer in range(which + 1)]
            prefix, which = f"model.layers.{which}.", kinds.index(kinds[-1])
            own = {name: each for name, each in arrays.tensors.items() if name.startswith(prefix)}
            tensors = {name.replace(prefix, f"model.layers.{which}."): each for name, each in own.items()}
        if not is_traced:  # Under `jit`, the compiler moves them.
            tensors = jax.tree.map(functools.partial(brought_to, parallel), tensors)
        return lay_out(make, which, parallel, dtype, backend, tensors)

    is_traced, trainers_mesh = arrays.are_traced, jax.sharding.get_abstract_mesh()
    if is_traced and not trainers_mesh.empty:
        parallel.check_mesh(trainers_mesh)
    with contextlib.nullcontext() if is_traced or trainers_mesh.empty else jax.set_mesh(None):
        return join_pieces(on_devices, parallel, dtype, backend, quantization)


def brought_to(parallel: TensorParallel, array: Any) -> Any:
    """Copies an array whole to each of the model's devices, directly from those that hold it."""
    if isinstance(array, np.ndarray):
        return array
    if not array.is_fully_replicated:  # `device_put` would put the shards together on the host.
        array = jax.jit(unchanged, out_shardings=jax.NamedSharding(array.sharding.mesh, REPLICATED))(array)
    if parallel.mesh is not None:
        return jax.device_put(array, jax.NamedSharding(parallel.mesh, REPLICATED))
    default_device = jax.device_put(0).device
    return jax.device_put(array.addressable_data(0), default_device) if array.committed else array


def unchanged(array: Array) -> Array:
    return array


@jax.jit(static_argnums=range(5))
def lay_out(
    make: Make,
    which: str | int,
    parallel: TensorParallel,
    dtype: jnp.dtype,
    backend: Backend,
    tensors: dict[str, Tensor],
) -> Any:
    """Makes one piece of a model from whole tensors. Each device cuts out and packs only its own share."""

    def share(device: int, tensors: dict[str, Tensor]) -> Any:
        def read(name: str, *slices: slice) -> Array:
            return tensors[stored_name(parallel.config, name)].part(parallel.config, name)[slices]

        return make(Shard(read, parallel, dtype, backend, device, jnp), which)

    def own_share(tensors: dict[str, Tensor]) -> Any:
        shares = [functools.partial(share, device) for device in range(parallel.devices)]
        return lax.switch(parallel.device(), shares, tensors)

    return parallel.per_device(own_share, (REPLICATED,), SHARDED)(replicated(tensors))
