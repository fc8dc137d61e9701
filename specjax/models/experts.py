"""A mixture of experts in the place of a layer's MLP, as in Qwen3-MoE (arXiv:2505.09388)."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.models.parallel import TensorParallel
from specjax.models.rope import product
from specjax_kernels import Backend, Weight


def route(
    backend: Backend, logits: Float[Array, "tokens experts"], chosen: int, is_normalized: bool
) -> tuple[Int[Array, "tokens chosen"], Float[Array, "tokens chosen"]]:
    """Returns each token's experts and their weights, which are the same in a pass of any width."""
    top, experts = lax.top_k(logits, chosen)
    weights = jnp.exp(top - top[:, :1])
    return experts, weights / backend.row_sums(weights if is_normalized else jnp.exp(logits - top[:, :1]))


def mixture(
    parallel: TensorParallel,
    backend: Backend,
    router: Weight,
    gate_up: Weight,
    down: Weight,
    x: Float[Array, "tokens hidden"],
    live: Bool[Array, " tokens"],
) -> Float[Array, "tokens hidden"]:
    """Returns this device's part of the output. Each device has a share of every expert, so none waits."""
    config = parallel.config.experts
    assert config is not None
    experts, weights = route(backend, backend.matmul(x, router, live), config.chosen, config.is_normalized)
    experts, inner = jnp.where(live[:, None], experts, -1).ravel(), parallel.expert().size
    halves = backend.grouped_linear(x.repeat(config.chosen, axis=0), gate_up, experts, config.count, 2 * inner)
    halves = parallel.without_padding(halves.reshape(-1, 2, inner), parallel.expert, axis=-1)
    outs = backend.grouped_linear(
        halves.reshape(-1, 2 * inner), down, experts, config.count, x.shape[1], gated=True
    )
    weighted = product(outs.reshape(*weights.shape, -1), weights[..., None])
    return functools.reduce(jnp.add, jnp.unstack(weighted, axis=1))  # XLA's own sum has no fixed order.
