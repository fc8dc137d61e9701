"""The one transformer. It knows no cache: its caller supplies attention."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.models.config import ModelConfig
from specjax.models.parallel import REPLICATED, SHARDED, TensorParallel
from specjax.models.rope import rotate, rotation
from specjax.utils.structs import pytree, static
from specjax_kernels import Backend, Weight

Hidden: TypeAlias = Float[Array, "batch width hidden"]
Heads: TypeAlias = Float[Array, "batch width heads dim"]
# The inputs of some layers, side by side. The last layer's output counts as one more.
Features: TypeAlias = Float[Array, "batch width features"]
Live: TypeAlias = Bool[Array, "batch width"]
Carry = TypeVar("Carry")


class TokenBatch(NamedTuple):
    """What one pass runs: each row's first `count` tokens, at positions from `start` on."""

    tokens: Int[Array, "batch width"]
    starts: Int[Array, " batch"]
    counts: Int[Array, " batch"]
    prompt_lengths: Int[Array, " batch"]  # of the rows' requests, for dynamic RoPE

    @property
    def live(self) -> Live:
        return jnp.arange(self.tokens.shape[1])[None] < self.counts[:, None]


class Pass(NamedTuple):
    """How one call of a trained network computes. `live` covers the leading axes of its inputs."""

    backend: Backend
    live: Bool[Array, "*leading"]

    def rows_of(self, x: Float[Array, "*rows size"]) -> Bool[Array, "*rows"]:
        return jnp.broadcast_to(jnp.expand_dims(self.live, range(self.live.ndim, x.ndim - 1)), x.shape[:-1])


@pytree
class Linear:
    weight: Weight
    bias: Float[Array, " columns"] | None = None
    scales: Float[Array, " columns"] | None = None  # of an int8 weight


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

    embedding: Linear
    # Not stacked for a scan, which would copy each layer's weights and KV out of the stack.
    layers: tuple[Layer, ...]
    norm: Float[Array, " hidden"]
    head: Linear | None  # None when tied to the embedding
    parallel: TensorParallel = static()
    dtype: jnp.dtype = static()
    backend: Backend = static()

    @property
    def config(self) -> ModelConfig:
        return self.parallel.config

    @property
    def weight_dtype(self) -> jnp.dtype:
        return self.dtype if self.embedding.scales is None else jnp.dtype(jnp.int8)


def rms_norm(
    backend: Backend, x: Float[Array, "*rows size"], scale: Float[Array, " size"], eps: float
) -> Float[Array, "*rows size"]:
    root = jnp.sqrt(backend.row_sums(x * x) / x.shape[-1] + eps)
    # The maximum keeps XLA from substituting rsqrt, whose rounding depends on the vector width.
    return x * (1 / jnp.maximum(root, 1e-30)) * jnp.broadcast_to(scale, x.shape)


def project(backend: Backend, linear: Linear, x: Float[Array, "..."], live: Live) -> Float[Array, "..."]:
    out = backend.matmul(x, linear.weight, live)
    out = out if linear.scales is None else out * jnp.broadcast_to(linear.scales, out.shape)
    return out if linear.bias is None else out + jnp.broadcast_to(linear.bias, out.shape)


# The two halves of a layer are jitted so that a deep model traces each of them once.
@jax.jit(static_argnums=(0, 1))
def before_attention(
    parallel: TensorParallel, backend: Backend, layer: Layer, x: Hidden, angles: tuple[Array, Array], live: Live
) -> tuple[Heads, Heads, Heads]:
    config, (queries, keys) = parallel.config, parallel.heads()
    qkv = project(backend, layer.qkv, rms_norm(backend, x, layer.attention_norm, config.norm_eps), live)
    heads = qkv.reshape(*live.shape, -1, config.head_dim)
    q, k, v = jnp.split(heads, [queries.size, queries.size + keys.size], axis=2)
    if layer.q_norm is not None and layer.k_norm is not None:
        q = rms_norm(backend, q, layer.q_norm, config.norm_eps)
        k = rms_norm(backend, k, layer.k_norm, config.norm_eps)
    return rotate(q, *angles), rotate(k, *angles), v


@jax.jit(static_argnums=(0, 1))
def after_attention(
    parallel: TensorParallel, backend: Backend, layer: Layer, x: Hidden, attended: Heads, live: Live
) -> Hidden:
    x += parallel.total(project(backend, layer.output, attended.reshape(*live.shape, -1), live))
    gate_up = project(
        backend, layer.gate_up, rms_norm(backend, x, layer.mlp_norm, parallel.config.norm_eps), live
    )
    return x + parallel.total(project(backend, layer.down, backend.swiglu(gate_up, live), live))


def computed_once(compute: Callable[[], Carry], needed: Bool[Array, ""]) -> Carry:
    """XLA would fuse `compute` into every layer. On a CPU it ignores barriers, but not conditionals."""
    return lax.platform_dependent(
        cpu=lambda: lax.cond(needed, compute, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))),
        default=lambda: lax.optimization_barrier(compute()),
    )


def embed(model: Model, tokens: Int[Array, "batch width"]) -> Hidden:
    """An id past the vocabulary, which a partner model with more padding can emit, reads as the last."""
    size = model.parallel.vocabulary().size
    own = tokens.clip(0, model.config.vocab_size - 1) - model.parallel.device() * size
    table, ids = model.embedding, own.clip(0, size - 1)
    rows = model.backend.take(table.weight, ids)
    rows = rows if table.scales is None else rows * table.scales[ids][..., None]
    return model.parallel.total(jnp.where(((own >= 0) & (own < size))[..., None], rows, 0.0))


def forward(
    model: Model,
    block: TokenBatch,
    attend: Callable[[Carry, int, Heads, Heads, Heads], tuple[Carry, Heads]],
    carry: Carry,
    tapped: tuple[int, ...] = (),
) -> tuple[Carry, Hidden, Features | None]:
    """Runs the layers, threading `carry` through `attend(carry, layer index, q, k, v)`.

    Call it inside `model.parallel.per_device`: `attend` is given one device's heads.
    """
    config, parallel, backend = model.config, model.parallel, model.backend
    positions, live = block.starts[:, None] + jnp.arange(block.tokens.shape[1])[None], block.live
    angles = computed_once(
        lambda: rotation(config.rope, config.head_dim, positions, block.prompt_lengths), live.any()
    )
    xs = [embed(model, block.tokens)]
    for index, layer in enumerate(model.layers):
        carry, attended = attend(
            carry, index, *before_attention(parallel, backend, layer, xs[-1], angles, live)
        )
        xs.append(after_attention(parallel, backend, layer, xs[-1], attended, live))
    return carry, xs[-1], jnp.concatenate([xs[index] for index in tapped], axis=-1) if tapped else None


def unembed(model: Model, x: Hidden, live: Live) -> Float[Array, "batch width vocabulary"]:
    def on_device(head: Linear, norm: Array, x: Hidden, live: Live) -> Array:
        own = project(model.backend, head, rms_norm(model.backend, x, norm, model.config.norm_eps), live)
        return model.parallel.joined(own)[..., : model.config.vocab_size]

    head = model.embedding if model.head is None else model.head
    return model.parallel.per_device(on_device, (SHARDED, SHARDED, REPLICATED, REPLICATED), REPLICATED)(
        head, model.norm, x, live
    )
