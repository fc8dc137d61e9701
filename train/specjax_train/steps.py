"""The pure part of training: one optimiser step, and one evaluation, over a mesh of devices."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from specjax.models.transformer import Model
from specjax.networks.layers import Matrix, with_values
from specjax.networks.tensors import make_network
from specjax_train.batches import Layout
from specjax_train.recipes import Recipe
from specjax_train.task import Batch, Sums, Task

AXIS = "data"
EVERYWHERE, BY_SEQUENCE = jax.P(), jax.P(None, AXIS)
FINAL_RATE = 0.02  # of the peak


class Learning(NamedTuple):
    """Everything that a step changes. The weights are float32 whatever the dtype of the arithmetic."""

    weights: nnx.State
    optimizer: optax.OptState


class Fixed(NamedTuple):
    graph: nnx.GraphDef
    rest: nnx.State  # the network's untrained variables
    model: Model


def is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Trainer:
    task: Task
    recipe: Recipe
    steps: int
    mesh: jax.sharding.Mesh

    @property
    def layout(self) -> Layout:
        recipe, devices = self.recipe, self.mesh.size
        width = devices * min(recipe.micro_batch, math.ceil(recipe.batch_size / devices))
        return Layout(math.ceil(recipe.batch_size / width), width, recipe.length, self.task.anchors)

    def learning_rate(self, step: int | Array) -> Float[Array, ""]:
        peak, warmup = self.recipe.learning_rate, int(self.recipe.warmup * (self.steps - 1))
        return optax.warmup_cosine_decay_schedule(
            peak / (warmup + 1), peak, warmup, self.steps, FINAL_RATE * peak
        )(step)

    @property
    def optimizer(self) -> optax.GradientTransformation:
        def matrices(weights: nnx.State) -> Any:
            return jax.tree.map(
                lambda each: each.replace(isinstance(each, Matrix)), weights, is_leaf=is_variable
            )

        adam = optax.adamw(self.learning_rate, b2=0.95, weight_decay=self.recipe.weight_decay, mask=matrices)
        return optax.chain(optax.clip_by_global_norm(self.recipe.clip), adam)

    def start(self, copied: Mapping[str, np.ndarray]) -> tuple[Learning, nnx.GraphDef, nnx.State]:
        def value(name: str, variable: nnx.Variable) -> Array:
            return jnp.asarray(copied.get(name, variable.get_value())).astype(variable.get_value().dtype)

        network = with_values(make_network(self.task.config, self.recipe.seed), value)
        graph = nnx.graphdef(network)
        weights, rest = nnx.state(network, self.task.is_trained, ...)
        return Learning(weights, self.optimizer.init(weights)), graph, rest

    def step(
        self, learning: Learning, fixed: Fixed, batch: Batch
    ) -> tuple[Learning, Sums, Float[Array, ""], Float[Array, ""]]:
        """Returns the new state, the batch's sums, the unclipped gradient's norm and the learning rate."""

        def on_device(weights: nnx.State, fixed: Fixed, batch: Batch) -> tuple[nnx.State, Sums]:
            def loss(weights: nnx.State, turn: Batch) -> tuple[Array, Sums]:
                sums = self._measure(weights, fixed, turn)
                return sums.loss, sums

            def add(totals: Any, turn: Batch) -> tuple[Any, None]:
                return jax.tree.map(jnp.add, totals, jax.grad(loss, has_aux=True)(weights, turn)), None

            return lax.psum(lax.scan(add, (optax.tree.zeros_like(weights), Sums.none()), batch)[0], AXIS)

        gradient, sums = self._per_device(on_device)(learning.weights, fixed, batch)
        gradient = optax.tree.scale(1 / jnp.maximum(sums.rows, 1), gradient)
        with jax.numpy_dtype_promotion("standard"):  # Optax relies on it.
            updates, optimizer = self.optimizer.update(gradient, learning.optimizer, learning.weights)
            rate = self.learning_rate(optax.tree.get_all_with_path(learning.optimizer, "count")[0][1])
        return (
            Learning(optax.apply_updates(learning.weights, updates), optimizer),
            sums,
            optax.tree.norm(gradient),
            rate,
        )

    def evaluate(self, weights: nnx.State, fixed: Fixed, batch: Batch) -> Sums:
        """Measures the loss and the accepted length on a batch of one turn."""

        def on_device(weights: nnx.State, fixed: Fixed, batch: Batch) -> Sums:
            return lax.psum(self._measure(weights, fixed, Batch(*(each[0] for each in batch))), AXIS)

        return self._per_device(on_device)(weights, fixed, batch)

    def _measure(self, weights: nnx.State, fixed: Fixed, batch: Batch) -> Sums:
        def rounded(name: str, variable: nnx.Variable) -> Array:
            value = variable.get_value()
            return value.astype(self.recipe.dtype) if isinstance(variable, Matrix) else value

        network = with_values(nnx.merge(fixed.graph, weights, fixed.rest, copy=True), rounded)
        return self.task.measure(network, fixed.model, batch)

    def _per_device(self, function: Any) -> Any:
        takes = EVERYWHERE, EVERYWHERE, BY_SEQUENCE
        return jax.shard_map(function, mesh=self.mesh, in_specs=takes, out_specs=EVERYWHERE, check_vma=False)


train_step = jax.jit(Trainer.step, donate_argnames="learning")
evaluate = jax.jit(Trainer.evaluate)
