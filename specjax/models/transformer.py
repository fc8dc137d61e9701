"""The one transformer. It knows no cache: its caller supplies attention."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.models.config import ModelConfig
from specjax.models.rope import rotate, rotation
from specjax.structs import pytree, static
from specjax_kernels import Backend, Weight

Hidden: TypeAlias = Float[Array, "batch width hidden"]
Heads: TypeAlias = Float[Array, "batch width heads dim"]
Live: TypeAlias = Bool[Array, "batch width"]
Carry = TypeVar("Carry")


@pytree
class Linear:
    weight: Weight
    bias: Float[Array, " columns"] | None = None


@pytree
class Layer:
    attention_norm: Float[Array, " hidden"]
    qkv: Linear
    q_norm: Float[Array, " dim"] | None
    k_norm: Float[Array, " dim"] | None
    output: Linear
    mlp_norm: Float[Array, " hidden"]
    gate_up: Linear
    down: Linear


@pytree
class Model:
    """A frozen model, from `load_model`. Its weights are the leaves; pass it to `jit` as an argument."""

    embedding: Weight
    # Not stacked for a scan, which would copy each layer's weights and KV out of the stack.
    layers: tuple[Layer, ...]
    norm: Float[Array, " hidden"]
    head: Weight | None  # None when tied to the embedding
    config: ModelConfig = static()
    dtype: jnp.dtype = static()
    backend: Backend = static()


def rms_norm(
    backend: Backend, x: Float[Array, "*rows size"], scale: Float[Array, " size"], eps: float
) -> Float[Array, "*rows size"]:
    root = jnp.sqrt(backend.row_sums(x * x) / x.shape[-1] + eps)
    # The maximum keeps XLA from substituting rsqrt, whose rounding depends on the vector width.
    return x * (1 / jnp.maximum(root, 1e-30)) * jnp.broadcast_to(scale, x.shape)


def project(backend: Backend, linear: Linear, x: Float[Array, "..."], live: Live) -> Float[Array, "..."]:
    out = backend.matmul(x, linear.weight, live)
    return out if linear.bias is None else out + jnp.broadcast_to(linear.bias, out.shape)


# The two halves of a layer are jitted so that a deep model traces each of them once.
@jax.jit(static_argnums=(0, 1))
def before_attention(
    config: ModelConfig, backend: Backend, layer: Layer, x: Hidden, angles: tuple[Array, Array], live: Live
) -> tuple[Heads, Heads, Heads]:
    qkv = project(backend, layer.qkv, rms_norm(backend, x, layer.attention_norm, config.norm_eps), live)
    heads = qkv.reshape(*live.shape, -1, config.head_dim)
    q, k, v = jnp.split(heads, [config.num_heads, config.num_heads + config.num_kv_heads], axis=2)
    if layer.q_norm is not None and layer.k_norm is not None:
        q = rms_norm(backend, q, layer.q_norm, config.norm_eps)
        k = rms_norm(backend, k, layer.k_norm, config.norm_eps)
    return rotate(q, *angles), rotate(k, *angles), v


@jax.jit(static_argnums=(0, 1))
def after_attention(
    config: ModelConfig, backend: Backend, layer: Layer, x: Hidden, attended: Heads, live: Live
) -> Hidden:
    x += project(backend, layer.output, attended.reshape(*live.shape, -1), live)
    gate_up = project(backend, layer.gate_up, rms_norm(backend, x, layer.mlp_norm, config.norm_eps), live)
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return x + project(backend, layer.down, jax.nn.silu(gate) * up, live)


def computed_once(compute: Callable[[], Carry], needed: Bool[Array, ""]) -> Carry:
    """XLA would fuse `compute` into every layer. On a CPU it ignores barriers, but not conditionals."""
    return lax.platform_dependent(
        cpu=lambda: lax.cond(needed, compute, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))),
        default=lambda: lax.optimization_barrier(compute()),
    )


def forward(
    model: Model,
    tokens: Int[Array, "batch width"],
    positions: Int[Array, "batch width"],
    live: Live,
    attend: Callable[[Carry, int, Heads, Heads, Heads], tuple[Carry, Heads]],
    carry: Carry,
) -> tuple[Carry, Hidden]:
    """Runs the layers, threading `carry` through `attend(carry, layer index, q, k, v)`."""
    config, backend = model.config, model.backend
    angles = computed_once(lambda: rotation(config.rope, config.head_dim, positions), live.any())
    x = backend.take(model.embedding, tokens)
    for index, layer in enumerate(model.layers):
        carry, attended = attend(carry, index, *before_attention(config, backend, layer, x, angles, live))
        x = after_attention(config, backend, layer, x, attended, live)
    return carry, x


def unembed(model: Model, x: Hidden, live: Live) -> Float[Array, "batch width vocabulary"]:
    head = model.embedding if model.head is None else model.head
    return model.backend.matmul(rms_norm(model.backend, x, model.norm, model.config.norm_eps), head, live)
