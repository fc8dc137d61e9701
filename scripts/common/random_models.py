"""Models with the shapes of published ones and random weights, or none, for checks that need no download."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from specjax.calibration.heads import DRAFT_LAYERS, HEADS
from specjax.calibration.results import Calibration, Retrieval
from specjax.core.costs import Costs
from specjax.core.state import Params
from specjax.engine.plan import Plan, make_plan
from specjax.engine.preset import UNMEASURED
from specjax.engine.presets import PRESETS
from specjax.engine.settings import Settings
from specjax.engine.sizing import token_budget
from specjax.engine.source import as_params
from specjax.models.abstract import abstract_model
from specjax.models.config import Experts, ModelConfig
from specjax.models.parallel import REPLICATED, SHARDED, TensorParallel
from specjax.models.quantize import with_draft_weights
from specjax.models.rope import Rope
from specjax.models.shards import Read, build_model
from specjax.models.transformer import Model
from specjax.models.weights import tensor_shapes
from specjax.networks.configs import DrafterConfig, EagleConfig
from specjax_kernels import INT8, Backend
from specjax_train.recipes import RECIPES

BFLOAT16 = jnp.dtype(jnp.bfloat16)


def shape(
    vocabulary: int, hidden: int, mlp: int, layers: int, heads: int, kv: int, dim: int, **flags: Any
) -> ModelConfig:
    return ModelConfig(vocabulary, hidden, mlp, layers, heads, kv, dim, 2**18, 1e-6, Rope(1e6), **flags)


MODELS = {
    "Qwen3-32B": shape(151936, 5120, 25600, 64, 64, 8, 128, qk_norm=True),
    "Qwen3-30B-A3B": shape(151936, 2048, 6144, 48, 32, 4, 128, qk_norm=True, experts=Experts(128, 8, 768)),
    "Qwen3-8B": shape(151936, 4096, 12288, 36, 32, 8, 128, qk_norm=True),
    "Qwen3-0.6B": shape(151936, 1024, 3072, 28, 16, 8, 128, qk_norm=True, tied_head=True),
    "Qwen2.5-72B": shape(152064, 8192, 29568, 80, 64, 8, 128, qkv_bias=True),
    "Qwen2.5-0.5B": shape(151936, 896, 4864, 24, 14, 2, 64, qkv_bias=True, tied_head=True),
    "Llama-3.1-8B": shape(128256, 4096, 14336, 32, 32, 8, 128),
    "Llama-3.2-3B": shape(128256, 3072, 8192, 28, 24, 8, 128, tied_head=True),
    "Llama-3.2-1B": shape(128256, 2048, 8192, 16, 32, 8, 64, tied_head=True),
    "SmolLM3-3B": shape(128256, 2048, 11008, 36, 16, 4, 128, tied_head=True),
    "SmolLM2-360M": shape(49152, 960, 2560, 32, 15, 5, 64, tied_head=True),
    "SmolLM2-135M": shape(49152, 576, 1536, 30, 9, 3, 64, tied_head=True),
}


def model_config(name: str, layers: int | None) -> ModelConfig:
    """Returns the config of a model at its real widths, with only so many layers if that is given."""
    return dataclasses.replace(MODELS[name], num_layers=layers or MODELS[name].num_layers)


def trained_config(method: str, models: Sequence[Model]) -> DrafterConfig | None:
    """Returns the config that the default recipe would give the drafter, if the method is a trained one."""
    if not PRESETS[method].needs.trained:
        return None
    if method == "eagle3":  # It has no recipe, so this is the shape of the released ones.
        target = models[0].config
        layer = dataclasses.replace(target, num_layers=1, qk_norm=False, qkv_bias=False)
        features = 0, target.num_layers // 2, target.num_layers - 1
        return EagleConfig(layer, min(32000, target.vocab_size), target.hidden_size, features)
    from specjax_train.methods import TASKS  # It needs Flax, unlike all else here.

    return TASKS[method].of(RECIPES[method](model=method), models[-1].config).config


def params_for(method: str, models: Sequence[Model]) -> Params:
    """Adds the rounded copy or the trained drafter that the method needs.

    A trained drafter has constant weights, or none if the models do.
    """
    if PRESETS[method].needs.draft_weights:
        return Params(with_copy(models[0]))
    if (config := trained_config(method, models)) is None:
        return Params(*models)
    from specjax.networks.layers import for_decoding, variables
    from specjax.networks.tensors import abstract_network

    like, (target, *small) = abstract_network(config), models
    shapes = {name: each.get_value().shape for name, each in variables(like)}
    network = for_decoding(like, lambda name: np.full(shapes[name], 0.01, BFLOAT16), target.backend, BFLOAT16)
    if isinstance(target.norm, jax.ShapeDtypeStruct):
        everywhere = cast(jax.NamedSharding, target.norm.sharding).update(spec=REPLICATED)
        network = with_sharding(network, everywhere)
    else:
        network = jax.device_put(network)
    return Params(target, (*small, network) if small else network)


def abstract_params(method: str, models: Sequence[Model]) -> Params:
    if (config := trained_config(method, models)) is None:
        return Params(*models)
    from specjax.networks.tensors import abstract_network

    return as_params(*models, abstract_network(config))


def roomy_plan(method: str, models: Sequence[Model], context: int, **settings: Any) -> Plan:
    """Returns what an engine would compile if memory were no object."""
    budget = token_budget(PRESETS[method].build(Settings(), UNMEASURED), abstract_params(method, models))
    budget = dataclasses.replace(budget, device=2**50, host=2**50)
    plan = make_plan(PRESETS[method], PRESETS[method].settings(**settings), budget, context)
    return with_any_calibration(plan, models[0].config, models[-1].config)


def with_any_calibration(plan: Plan, target_config: ModelConfig, draft_config: ModelConfig) -> Plan:
    # These are as many heads as a calibration gives. With random weights, none is better than another.
    target, draft = (
        tuple(itertools.product(range(config.num_layers)[-layers:], range(HEADS)))
        for config, layers in ((target_config, 1), (draft_config, DRAFT_LAYERS))
    )
    return plan.calibrated(
        Calibration(costs=Costs(), retrieval=Retrieval(target_heads=target, draft_heads=draft))
    )


def reader(config: ModelConfig, fill: Callable[[tuple[int, ...]], np.ndarray]) -> Read:
    shapes = tensor_shapes(config)
    return lambda name, *slices: fill(shapes[name])[slices]


def random_model(config: ModelConfig, backend: Backend, int8: bool = False) -> Model:
    noise = (0.02 * np.random.default_rng(0).standard_normal(1_000_003)).astype(BFLOAT16)

    def fill(size: tuple[int, ...]) -> np.ndarray:
        return np.resize(noise, size) if len(size) > 1 else np.ones(size, BFLOAT16)

    # Copying one layer on the device is far quicker than filling each on the host.
    one_layer = dataclasses.replace(config, num_layers=1)
    model = build_model(
        reader(one_layer, fill), TensorParallel(one_layer), BFLOAT16, backend, INT8 if int8 else None
    )
    layers = tuple(jax.tree.map(jnp.copy, model.layers * config.num_layers))
    return dataclasses.replace(model, layers=layers, parallel=TensorParallel(config))


def abstract_on_mesh(parallel: TensorParallel, backend: Backend, mesh: jax.sharding.Mesh) -> Model:
    """Returns a model of mere shapes for an accelerator's backend, laid out on `mesh`."""
    return with_sharding(abstract_model(parallel, BFLOAT16, backend), jax.NamedSharding(mesh, SHARDED))


def with_sharding(shapes: Any, sharding: jax.sharding.Sharding) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), shapes)


def with_copy(model: Model) -> Model:
    """Adds the rounded copy to a model of arrays or of mere shapes."""
    if not isinstance(model.norm, jax.ShapeDtypeStruct):
        return with_draft_weights(model)
    return with_sharding(jax.eval_shape(with_draft_weights, model), model.norm.sharding)
