"""A model of shapes without values, with which to measure memory before any weights are read."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.models.parallel import TensorParallel
from specjax.models.transformer import Layer, Linear, Model
from specjax_kernels import EXPERT_COLUMNS, Backend


def abstract_model(parallel: TensorParallel, dtype: jnp.dtype, backend: Backend = Backend()) -> Model:
    """Returns a `Model` for `jax.eval_shape`. The `backend` must be one that packs no matrices."""
    config, (queries, keys) = parallel.config, parallel.heads()
    hidden, dim, inner = config.hidden_size, config.head_dim, parallel.mlp().size

    def array(first: int, *rest: int, dtype: DTypeLike = jnp.float32) -> Any:
        """The devices' arrays are joined along the first axis."""
        return jax.ShapeDtypeStruct((first * parallel.devices, *rest), dtype)

    def linear(outputs: int, inputs: int, has_bias: bool = False) -> Linear:
        return Linear(array(outputs, inputs, dtype=dtype), array(outputs) if has_bias else None)

    layer = Layer(
        attention_norm=array(hidden),
        qkv=linear((queries.size + 2 * keys.size) * dim, hidden, config.qkv_bias),
        q_norm=array(dim) if config.qk_norm else None,
        k_norm=array(dim) if config.qk_norm else None,
        output=linear(hidden, queries.size * dim, config.output_bias),
        mlp_norm=array(hidden),
        gate_up=linear(2 * inner, hidden, config.mlp_bias),
        down=linear(hidden, inner, config.mlp_bias),
    )
    layers = [layer] * config.num_layers
    if experts := config.experts:
        own = parallel.expert().size
        wide, out = (experts.count * (size + -size % EXPERT_COLUMNS) for size in (2 * own, hidden))
        router = array(experts.count, hidden, dtype=dtype)
        sparse = replace(layer, gate_up=linear(wide, hidden), down=linear(out, own), router=router)
        layers = [sparse if config.experts_in(index) else layer for index in range(config.num_layers)]
    embedding = linear(parallel.vocabulary().size, hidden)
    head = None if config.tied_head else embedding
    return Model(embedding, tuple(layers), array(hidden), head, parallel, dtype, dtype, backend)
