"""A model's tensors as arrays in memory, the way that a trainer holds them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.models.config import ModelConfig
from specjax.models.digest import host_view
from specjax.models.layouts import fused_rows, stored_name
from specjax.models.weights import DERIVED, DTYPES, EMBEDDING, HEAD, WRAPPERS, stored_shapes, summarize
from specjax.utils.arrays import describe
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.structs import pytree, static

_FLAX_WRAPPERS = {"params", "value", "raw_value"}  # Linen's collection, and the array in an NNX variable
_FLAX_WEIGHTS = {"kernel", "embedding", "scale"}


@pytree
class Tensor:
    array: Any
    is_transposed: bool = static()  # Flax's kernels are [inputs, outputs].

    @property
    def values(self) -> Any:
        return self.array.T if self.is_transposed else self.array

    def part(self, config: ModelConfig, name: str) -> Any:
        """Returns the rows that a Llama checkpoint has under `name`: all of them, unless this is fused."""
        rows = fused_rows(config, name)
        return self.values if rows is None else self.values[rows]


class Arrays:
    """A pytree that holds exactly the tensors of a config. It is checked at once, and never written to.

    As with `Weights`, `config` is untied if there is a head that differs from the embedding.
    """

    def __init__(self, weights: Any, config: ModelConfig) -> None:
        head, embedding = stored_name(config, HEAD), stored_name(config, EMBEDDING)
        tensors = _by_name(weights)
        if config.tied_head and head in tensors:
            tensors.setdefault(embedding, tensors[head])
            if _same_values(tensors[head], tensors[embedding]):
                del tensors[head]
            else:
                config = replace(config, tied_head=False)
        _check_shapes(tensors, config)
        self.config, self.tensors = config, tensors

    @property
    def matrix_dtypes(self) -> set[np.dtype]:
        return {each.array.dtype for each in self.tensors.values() if each.array.ndim > 1}

    @property
    def are_traced(self) -> bool:
        return any(isinstance(each.array, jax.core.Tracer) for each in self.tensors.values())

    @property
    def are_on_host(self) -> bool:
        return all(is_on_host(each.array) for each in self.tensors.values())

    def on_host(self, name: str) -> np.ndarray:
        """Returns a tensor by its name in a Llama checkpoint. It may be a view of the trainer's memory."""
        tensor = self.tensors[stored_name(self.config, name)]
        return replace(tensor, array=host_view(tensor.array)).part(self.config, name)


def is_on_host(array: Array | np.ndarray) -> bool:
    """Whether NumPy can read it with no transfer, as it can the arrays of CPU devices."""
    if isinstance(array, np.ndarray):
        return True
    if isinstance(array, jax.core.Tracer) or not array.is_fully_addressable:
        return False
    return all(device.platform == "cpu" for device in array.devices())


def _by_name(weights: Any) -> dict[str, Tensor]:
    """Flattens a pytree under a checkpoint's names, and checks that its leaves are arrays of floats."""
    if isinstance(weights, Mapping) and jax.tree_util.all_leaves([weights]):  # JAX does not know its class.
        weights = dict(weights)
    if jax.tree_util.all_leaves([weights]):
        raise SpecjaxError(f"weights must map Transformers' names to arrays, not be {describe(weights)}")
    tensors: dict[str, Tensor] = {}
    for path, array in jax.tree.leaves_with_path(weights):
        words = re.findall(r"\w+", jax.tree_util.keystr(path, simple=True, separator="."))
        *module, kind = [word for word in words if word not in WRAPPERS | _FLAX_WRAPPERS] or [""]
        name = ".".join([*module, "weight" if kind in _FLAX_WEIGHTS else kind])
        if name.endswith(DERIVED):
            continue
        if name in tensors:
            raise SpecjaxError(f"the weights hold {quoted(name)} twice")
        if not (isinstance(array, jax.Array | np.ndarray) and array.dtype in DTYPES.values()):
            raise SpecjaxError(
                f"{quoted(name)} is {describe(array)}, not a NumPy or JAX array of bfloat16, float16 or float32"
            )
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.is_deleted():
            raise SpecjaxError(f"{quoted(name)} has been donated or deleted; pass the trainer's newest weights")
        tensors[name] = Tensor(array, is_transposed=kind == "kernel")
    return tensors


def _same_values(first: Tensor, second: Tensor) -> bool:
    """Traced arrays count as different unless they are one, since an untied head is right either way."""
    if first.array is second.array and first.is_transposed == second.is_transposed:
        return True
    both = first, second
    if any(isinstance(each.array, jax.core.Tracer) for each in both):
        return False
    if all(is_on_host(each.array) for each in both):
        first, second = jax.tree.map(host_view, both)
        return np.array_equal(first.values, second.values, equal_nan=True)
    return bool(_equal_on_device(first, second))


@jax.jit
def _equal_on_device(first: Tensor, second: Tensor) -> Array:
    ours, theirs = (each.values.astype(jnp.float32) for each in replicated((first, second)))
    return jnp.array_equal(ours, theirs, equal_nan=True)


def replicated(tree: Any) -> Any:
    """Under `jit`, gathers the arrays that are sharded over explicit axes."""

    def gathered(array: Array) -> Array:
        sharding = jax.typeof(array).sharding
        return jax.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array

    return jax.tree.map(gathered, tree)


def _check_shapes(tensors: Mapping[str, Tensor], config: ModelConfig) -> None:
    expected = stored_shapes(config)
    missing, unused = expected.keys() - tensors.keys(), tensors.keys() - expected.keys()
    faults = [
        *([f"lack {summarize(missing)}"] if missing else []),
        *([f"hold {summarize(unused)}, which the model would not use"] if unused else []),
    ]
    if faults:
        raise SpecjaxError(f"the weights {', and '.join(faults)}; give every tensor its name in Transformers")
    for name, tensor in tensors.items():
        if tensor.array.shape != (shape := expected[name][:: -1 if tensor.is_transposed else 1]):
            remedy = "; a weight is [outputs, inputs], and a kernel [inputs, outputs]" * (len(shape) == 2)
            raise SpecjaxError(f"{name} has shape {quoted(tensor.array.shape)}, not {shape}{remedy}")
