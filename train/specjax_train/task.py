"""What the training loop asks of a method."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.models.config import ModelConfig
from specjax.models.transformer import Model
from specjax.models.weights import Weights
from specjax_kernels import Backend
from specjax_train.examples import Example


class Batch(NamedTuple):
    """Training sequences, and the anchors drawn from each.

    A length of 0 is padding, and so is an anchor at 0.
    """

    tokens: Int[Array, "*sequences length"]
    lengths: Int[Array, "*sequences"]
    anchors: Int[Array, "*sequences anchors"]


class Sums(NamedTuple):
    """A batch's figures as totals, so that they add up over micro-batches and devices."""

    loss: Float[Array, ""]
    rows: Float[Array, ""]  # that the loss covers
    accepted: Float[Array, ""]
    rounds: Float[Array, ""]

    @classmethod
    def none(cls) -> "Sums":
        return cls(*(jnp.zeros((), jnp.float32) for _ in cls._fields))

    def plus(self, other: "Sums") -> "Sums":
        return jax.tree.map(jnp.add, self, other)


class Task:
    """Defines one method's network and loss for the training loop.

    Subclasses are frozen dataclasses, static under `jit`, and `of` makes one from a recipe.
    """

    config: Any  # of the network
    anchors: int  # drawn from each sequence

    @classmethod
    def of(cls, recipe: Any, model: ModelConfig) -> "Task":
        raise NotImplementedError

    def backend(self, decoding: Backend) -> Backend:
        """Chooses the frozen model's kernels. On whole sequences, XLA's CPU matmul is faster than ours."""
        return Backend() if decoding.name == "cpu" else decoding

    def sequences(self, examples: Sequence[Example], length: int) -> list[Example]:
        return list(examples)

    def copied(self, model: Weights, examples: Sequence[Example]) -> dict[str, np.ndarray]:
        """Returns the first values of the variables that do not start at random, by name."""
        raise NotImplementedError

    def is_trained(self, path: tuple[Any, ...], variable: nnx.Variable) -> bool:
        return True

    def measure(self, network: Any, model: Model, batch: Batch) -> Sums:
        raise NotImplementedError
