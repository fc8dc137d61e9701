"""What the training loop asks of a method."""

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
from specjax_train.batches import Batch, Layout
from specjax_train.corpus import Corpus, Examples


class Sums(NamedTuple):
    """A batch's figures as totals, so that they add up over parts, turns and devices."""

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

    Subclasses are frozen dataclasses, static under `jit`, and `of` makes one from a recipe. For each `Batch`,
    the trainer calls `states`, `context` and `inputs` once, and then `measure` for each part of its anchors.
    """

    config: Any  # of the network

    @classmethod
    def of(cls, recipe: Any, model: ModelConfig, config: Any = None) -> "Task":
        """A `config` is that of the network to start from, and takes the place of the recipe's shapes."""
        raise NotImplementedError

    def backend(self, decoding: Backend) -> Backend:
        """Chooses the frozen model's kernels."""
        return decoding

    def layout(self, recipe: Any, width: int, backend: Backend) -> Layout:
        """Sizes a batch that holds `width` sequences of the recipe's length."""
        raise NotImplementedError

    def sequences(self, examples: Corpus, length: int) -> Examples:
        return examples

    def copied(self, model: Weights, examples: Examples) -> dict[str, np.ndarray]:
        """Returns the first values of the variables that do not start at random, by name."""
        raise NotImplementedError

    def is_trained(self, path: tuple[Any, ...], variable: nnx.Variable) -> bool:
        return True

    def states(self, model: Model, batch: Batch) -> Any:
        """Returns what the frozen model computes for each token, which may be cached."""
        return None

    def context(self, network: Any, batch: Batch, states: Any) -> Any:
        """Returns what all the parts need of the network. The gradient goes through it once."""
        return None

    def inputs(self, model: Model, batch: Batch, states: Any) -> Any:
        """Returns all else that the parts need. Only this and `states` may run a model that is split."""
        raise NotImplementedError

    def measure(
        self, network: Any, context: Any, inputs: Any, batch: Batch, anchors: Int[Array, "groups anchors"]
    ) -> Sums:
        raise NotImplementedError
