"""Weights as mere shapes, to plan and compile with, and random values for them that are made on the device."""

import functools
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from scripts.accelerators.sizes import CONFIGS
from scripts.common.random_models import BFLOAT16, random_model
from specjax import Model
from specjax.engine.settings import Settings
from specjax.engine.source import Source
from specjax.models.abstract import abstract_model
from specjax.models.parallel import TensorParallel
from specjax_kernels import Backend, Quantization

Tree = TypeVar("Tree")
SHARPNESS = 1000.0  # It multiplies the logits, so that no drafter stops early for being unsure.


def shapes_of(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


@functools.cache
def model_shapes(name: str, backend: Backend) -> Model:
    if backend.name == "cpu":  # It packs its matrices, on the host.
        return shapes_of(random_model(CONFIGS[name], backend))
    return abstract_model(TensorParallel(CONFIGS[name]), BFLOAT16, backend)


@jax.jit(static_argnums=(1, 2))
def random_weight(seed: int, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    if not jnp.issubdtype(dtype, jnp.floating):
        return jnp.zeros(shape, dtype)
    return 0.02 * jax.random.normal(jax.random.key(seed), shape, dtype) if shape[1:] else jnp.ones(shape, dtype)


def random_like(shapes: Tree) -> Tree:
    """Gives matrices random values, vectors ones, and integers zeros."""
    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(
        structure, [random_weight(seed, each.shape, each.dtype) for seed, each in enumerate(leaves)]
    )


def confident_model(shapes: Model) -> Model:
    model = random_like(shapes)
    return replace(model, norm=SHARPNESS * model.norm)


class RandomSource(Source):
    """A model for an engine, with no files and no tokenizer."""

    def __init__(self, name: str) -> None:
        self.name, self.config, self._models = name, CONFIGS[name], {}
        stand_ins: Any = SimpleNamespace(name=name, config=self.config, known_config=lambda: self.config), None
        self.checkpoint, self.tokenizer = stand_ins

    def check_weights(self) -> None:
        pass

    def load(
        self,
        settings: Settings,
        backend: Backend,
        quantization: Quantization | None = None,
        copy: Quantization | None = None,
    ) -> Model:
        assert quantization is None and copy is None
        return random_like(model_shapes(self.name, backend))
