"""The pure part of training, over a mesh of devices.

Each place on the `data` axis takes a batch of its own. The frozen model is split over the `model` axis, whose
devices then share out that batch's anchors. The network and its optimiser are whole on every device.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.models.parallel import AXIS as MODEL
from specjax.models.transformer import Model
from specjax.networks.layers import Matrix, with_values
from specjax.networks.tensors import make_network
from specjax_kernels import Backend
from specjax_train.batches import Batch, Layout
from specjax_train.optimizers import make_optimizer, schedule
from specjax_train.recipes import Recipe
from specjax_train.task import Sums, Task

DATA = "data"
AXES = DATA, MODEL
EVERYWHERE, BY_RUN, BY_DEVICE = jax.P(), jax.P(DATA), jax.P(AXES)
Carry = TypeVar("Carry")


class Learning(NamedTuple):
    """Everything that a step changes. The weights are float32 whatever the dtype of the arithmetic."""

    weights: nnx.State
    optimizer: optax.OptState


class Fixed(NamedTuple):
    graph: nnx.GraphDef
    rest: nnx.State  # the network's untrained variables
    model: Model


class Totals(NamedTuple):
    """What a step's turns have added up to. The first axis is of devices, which exchange them once a step."""

    gradient: nnx.State
    sums: Sums


class Outcome(NamedTuple):
    loss: Float[Array, ""]
    gradient_norm: Float[Array, ""]  # before clipping
    learning_rate: Float[Array, ""]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Trainer:
    """Its methods take batches and states with a first axis of runs, one for each place on the `data` axis."""

    task: Task
    recipe: Recipe
    steps: int
    mesh: jax.sharding.Mesh
    backend: Backend  # the frozen model's

    @property
    def runs(self) -> int:
        return self.mesh.shape[DATA]

    @property
    def layout(self) -> Layout:
        width = min(self.recipe.micro_batch, math.ceil(self.recipe.batch_size / self.runs))
        return self.task.layout(self.recipe, width, self.backend)

    def start(self, copied: Mapping[str, np.ndarray]) -> tuple[Learning, nnx.GraphDef, nnx.State]:
        def value(name: str, variable: nnx.Variable) -> Array:
            return jnp.asarray(copied.get(name, variable.get_value())).astype(variable.get_value().dtype)

        network = with_values(make_network(self.task.config, self.recipe.seed), value)
        graph = nnx.graphdef(network)
        weights, rest = nnx.state(network, self.task.is_trained, ...)
        return Learning(weights, make_optimizer(self.recipe, self.steps).init(weights)), graph, rest

    def no_totals(self, weights: nnx.State) -> Totals:
        def zeros(like: Array) -> Array:
            sharding = jax.NamedSharding(self.mesh, BY_DEVICE)
            return lax.with_sharding_constraint(jnp.zeros((self.mesh.size, *like.shape), like.dtype), sharding)

        return jax.tree.map(zeros, Totals(weights, Sums.none()))

    def teach(self, model: Model, batch: Batch) -> Any:
        """Returns the frozen model's states. With a cache they are rounded, whether or not they will fit it."""

        def on_device(model: Model, batch: Batch) -> Any:
            states = self.task.states(model, own(batch))
            return shared(optax.tree.cast(states, jnp.bfloat16) if self.recipe.cache_bytes else states)

        return self._per_device(on_device, (model.parallel.spec, BY_RUN), BY_RUN)(model, batch)

    def accumulate(self, totals: Totals, weights: nnx.State, fixed: Fixed, batch: Batch, states: Any) -> Totals:
        def on_device(totals: Totals, weights: nnx.State, fixed: Fixed, batch: Batch, states: Any) -> Totals:
            task, (totals, batch, states) = self.task, own((totals, batch, states))
            context, through = jax.vjp(
                lambda own: task.context(self._network(own, fixed), batch, states), weights
            )
            inputs = task.inputs(fixed.model, batch, states)

            def loss(weights: nnx.State, context: Any, anchors: Array) -> tuple[Array, Sums]:
                sums = task.measure(self._network(weights, fixed), context, inputs, batch, anchors)
                return sums.loss, sums

            def add(anchors: Array, so_far: Any) -> Any:
                return optax.tree.add(so_far, jax.grad(loss, (0, 1), has_aux=True)(weights, context, anchors))

            start = (totals.gradient, optax.tree.zeros_like(context)), totals.sums
            (gradient, of_context), sums = over_parts(batch, add, start)
            return shared(
                Totals(gradient if context is None else optax.tree.add(gradient, *through(of_context)), sums)
            )

        takes = BY_DEVICE, EVERYWHERE, specs(fixed), BY_RUN, BY_RUN
        return self._per_device(on_device, takes, BY_DEVICE)(totals, weights, fixed, batch, states)

    def update(self, learning: Learning, totals: Totals) -> tuple[Learning, Totals, Outcome]:
        """Takes a step, unless its loss or its gradient is not finite. Also returns new totals of 0."""
        gradient, sums = self._per_device(lambda each: lax.psum(own(each), AXES), (BY_DEVICE,), EVERYWHERE)(
            totals
        )
        gradient = optax.tree.scale(1 / jnp.maximum(sums.rows, 1), gradient)
        with jax.numpy_dtype_promotion("standard"):  # Optax relies on it.
            updates, optimizer = make_optimizer(self.recipe, self.steps).update(
                gradient, learning.optimizer, learning.weights
            )
            count = optax.tree.get_all_with_path(learning.optimizer, "count")[0][1]
            rate = schedule(self.recipe, self.steps, self.recipe.learning_rate)(count)
        outcome = Outcome(sums.loss / sums.rows, optax.tree.norm(gradient), jnp.asarray(rate))
        stepped = Learning(optax.apply_updates(learning.weights, updates), optimizer)
        is_finite = jnp.isfinite(outcome.loss + outcome.gradient_norm)
        return optax.tree.where(is_finite, stepped, learning), self.no_totals(learning.weights), outcome

    def evaluate(self, weights: nnx.State, fixed: Fixed, batch: Batch, states: Any) -> Sums:
        def on_device(weights: nnx.State, fixed: Fixed, batch: Batch, states: Any) -> Sums:
            task, network, (batch, states) = self.task, self._network(weights, fixed), own((batch, states))
            given = task.context(network, batch, states), task.inputs(fixed.model, batch, states), batch
            sums = over_parts(
                batch, lambda some, sums: sums.plus(task.measure(network, *given, some)), Sums.none()
            )
            return lax.psum(sums, AXES)

        takes = EVERYWHERE, specs(fixed), BY_RUN, BY_RUN
        return self._per_device(on_device, takes, EVERYWHERE)(weights, fixed, batch, states)

    def _network(self, weights: nnx.State, fixed: Fixed) -> Any:
        def rounded(name: str, variable: nnx.Variable) -> Array:
            value = variable.get_value()
            return value.astype(self.recipe.dtype) if isinstance(variable, Matrix) else value

        return with_values(nnx.merge(fixed.graph, weights, fixed.rest, copy=True), rounded)

    def _per_device(self, function: Any, takes: Any, gives: Any) -> Any:
        return jax.shard_map(function, mesh=self.mesh, in_specs=takes, out_specs=gives, check_vma=False)


def over_parts(
    batch: Batch, add: Callable[[Int[Array, "groups anchors"], Carry], Carry], start: Carry
) -> Carry:
    """Goes through this device's share of the parts that hold anchors. The first part always counts."""
    parts = (batch.anchors > 0).any((1, 2)).sum(dtype=jnp.int32).clip(1)
    device, devices = lax.axis_index(MODEL), lax.axis_size(MODEL)
    turns = (parts - device + devices - 1) // devices
    return lax.fori_loop(
        0, turns, lambda turn, carry: add(batch.anchors[device + turn * devices], carry), start
    )


def own(tree: Any) -> Any:
    """Drops the first axis, of which a device has one place."""
    return jax.tree.map(lambda leaf: leaf[0], tree)


def shared(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], tree)


def specs(fixed: Fixed) -> Any:
    return Fixed(EVERYWHERE, EVERYWHERE, fixed.model.parallel.spec)  # type: ignore[arg-type]


teach, evaluate, no_totals = jax.jit(Trainer.teach), jax.jit(Trainer.evaluate), jax.jit(Trainer.no_totals)
accumulate = jax.jit(Trainer.accumulate, donate_argnames="totals")
update = jax.jit(Trainer.update, donate_argnames=("learning", "totals"))
