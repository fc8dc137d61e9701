"""The smallest modules. An attribute's path is its tensor's name in a checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.models.transformer import Linear, Pass, project
from specjax_kernels import Backend, RmsNorm

Network = TypeVar("Network", bound=nnx.Module)
Tensor = np.ndarray | Array


class Matrix(nnx.Param):
    """A weight of shape `[outputs, inputs]`.

    Unlike other weights it is computed in 16 bits, and packed for decoding.
    """


def ones(*shape: int) -> nnx.Param:
    return nnx.Param(jnp.ones(shape, jnp.float32))


def zeros(*shape: int) -> nnx.Param:
    return nnx.Param(jnp.zeros(shape, jnp.float32))


def spread(vector: nnx.Variable, x: Float[Array, "..."]) -> Float[Array, "..."]:
    return jnp.broadcast_to(vector.get_value(), x.shape)


class Dense(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, bias: bool = False) -> None:
        self.weight = Matrix(0.02 * jax.random.normal(rngs(), (outputs, inputs), jnp.float32))
        self.bias = nnx.data(zeros(outputs) if bias else None)

    def __call__(self, on: Pass, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        linear = Linear(self.weight.get_value(), None if self.bias is None else self.bias.get_value())
        return project(on.backend, linear, x, on.rows_of(x))

    def rows(self, on: Pass, ids: Int[Array, "*ids"]) -> Float[Array, "*ids inputs"]:
        """Looks up rows of the matrix, as in an embedding table."""
        return on.backend.take(self.weight.get_value(), ids)


class Norm(nnx.Module):
    def __init__(self, size: int, eps: float) -> None:
        self.weight, self.eps = ones(size), eps

    def __call__(self, on: Pass, x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
        return on.backend.rms_norm(x, RmsNorm(self.weight.get_value(), self.eps))


def norm_each(on: Pass, norms: Sequence[Norm], x: Float[Array, "*rows size"]) -> Float[Array, "*rows size"]:
    """Cuts the last axis into one equal part for each norm, if there are any, and norms the parts apart."""
    if not len(norms):
        return x
    parts = zip(norms, jnp.split(x, len(norms), axis=-1), strict=True)
    return jnp.concatenate([norm(on, part) for norm, part in parts], axis=-1)


def variables(network: nnx.Module) -> Iterator[tuple[str, nnx.Variable]]:
    for path, variable in nnx.to_flat_state(nnx.state(network)):
        yield ".".join(map(str, path)), variable


def with_values(network: Network, value: Callable[[str, nnx.Variable], Any]) -> Network:
    """Returns a copy of the network, with `value(name, variable)` in each variable."""
    copy = nnx.clone(network)
    for name, variable in variables(copy):
        variable.set_value(value(name, variable))
    return copy


def for_decoding(
    network: Network, read: Callable[[str], Tensor], backend: Backend, dtype: jnp.dtype
) -> Network:
    """Fills a copy of the network with tensors from `read`, on the host, with matrices packed for `backend`."""

    def value(name: str, variable: nnx.Variable) -> Any:
        tensor = np.asarray(read(name))
        if isinstance(variable, Matrix):
            return backend.pack(tensor.astype(dtype))
        return tensor.astype(variable.get_value().dtype)

    return with_values(network, value)
