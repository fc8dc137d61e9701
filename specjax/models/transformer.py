"""The transformer that every model family runs on.

It has no cache of its own: its caller supplies attention.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.models.config import ModelConfig
from specjax.models.parallel import REPLICATED, SHARDED, TensorParallel
from specjax.models.rope import Angles, rotate, rotation
from specjax.models.token_batch import TokenBatch
from specjax.utils.structs import pytree, static
from specjax_kernels import Backend, Weight

# The leading axes are a flat run of tokens when decoding, and rows of one width in trained networks.
Hidden: TypeAlias = Float[Array, "*tokens hidden"]
Heads: TypeAlias = Float[Array, "*tokens heads dim"]
Live: TypeAlias = Bool[Array, "*tokens"]
Carry = TypeVar("Carry")
In = TypeVar("In")
Out = TypeVar("Out")


class Projected(NamedTuple):
    """A layer's input, and one device's queries, keys and values for it."""

    x: Hidden
    q: Heads
    k: Heads
    v: Heads

    @property
    def heads(self) -> tuple[Heads, Heads, Heads]:
        return self.q, self.k, self.v


class Pass(NamedTuple):
    """The backend and the mask of real tokens for one call of a trained network.

    `live` covers the leading axes of the inputs.
    """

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
    parallel: TensorParallel, backend: Backend, layer: Layer, x: Hidden, angles: Angles, live: Live
) -> tuple[Heads, Heads, Heads]:
    config, (queries, keys) = parallel.config, parallel.heads()
    qkv = project(backend, layer.qkv, rms_norm(backend, x, layer.attention_norm, config.norm_eps), live)
    heads = qkv.reshape(*live.shape, -1, config.head_dim)
    q, k, v = jnp.split(heads, [queries.size, queries.size + keys.size], axis=-2)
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
    """Calls `compute` in a way that keeps XLA from repeating it inside every layer.

    On a CPU, XLA ignores optimization barriers, so a conditional is used there.
    """
    return lax.platform_dependent(
        cpu=lambda: lax.cond(needed, compute, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute))),
        default=lambda: lax.optimization_barrier(compute()),
    )


def embed(model: Model, tokens: Int[Array, "*tokens"]) -> Hidden:
    """Looks up the tokens' embeddings.

    An id past the vocabulary, which a paired model with more padding can emit, reads as the last id.
    """
    size = model.parallel.vocabulary().size
    own = tokens.clip(0, model.config.vocab_size - 1) - model.parallel.device() * size
    table, ids = model.embedding, own.clip(0, size - 1)
    rows = model.backend.take(table.weight, ids)
    rows = rows if table.scales is None else rows * table.scales[ids][..., None]
    return model.parallel.total(jnp.where(((own >= 0) & (own < size))[..., None], rows, 0.0))


def run_layers(
    model: Model,
    x: Hidden,
    positions: Int[Array, "*tokens"],
    prompt_lengths: Int[Array, "*#tokens"],
    live: Live,
    attend: Callable[[Carry, In, Projected, Angles], tuple[Carry, Out, Heads]],
    carry: Carry,
    each: Iterable[In],
    transform: Callable[[Any], Any] = lambda function: function,
) -> tuple[Carry, list[Out], list[Hidden]]:
    """Runs the model's layers, like an unrolled `lax.scan` of `attend` over `each`.

    Call it inside `model.parallel.per_device`. `transform`, such as `jax.checkpoint`, wraps one layer.

    Returns:
        The last carry, what `attend` gave at each layer, and each layer's input followed by the last's output.
    """
    config, parallel, backend = model.config, model.parallel, model.backend
    angles = computed_once(
        lambda: rotation(config.rope, config.head_dim, positions, prompt_lengths), live.any()
    )

    @transform
    def one_layer(layer: Layer, carry: Carry, own: In, x: Hidden) -> tuple[Carry, Out, Hidden]:
        projected = Projected(x, *before_attention(parallel, backend, layer, x, angles, live))
        carry, out, attended = attend(carry, own, projected, angles)
        return carry, out, after_attention(parallel, backend, layer, x, attended, live)

    outs, states = [], [x]
    for layer, own in zip(model.layers, each, strict=True):
        carry, out, x = one_layer(layer, carry, own, x)
        outs.append(out)
        states.append(x)
    return carry, outs, states


def forward(
    model: Model,
    inputs: TokenBatch,
    attend: Callable[[Carry, int, Projected], tuple[Carry, Out, Heads]],
    carry: Carry,
) -> tuple[Carry, list[Out], list[Hidden]]:
    """Embeds the tokens and calls `run_layers`, giving `attend` each layer's index."""
    return run_layers(
        model,
        embed(model, inputs.tokens),
        inputs.positions,
        inputs.pack(inputs.prompt_lengths[:, None]),
        inputs.live,
        lambda carry, layer, projected, _: attend(carry, layer, projected),
        carry,
        range(len(model.layers)),
    )


def unembed(model: Model, x: Hidden, live: Live) -> Float[Array, "*tokens vocabulary"]:
    def on_device(head: Linear, norm: Array, x: Hidden, live: Live) -> Array:
        own = project(model.backend, head, rms_norm(model.backend, x, norm, model.config.norm_eps), live)
        return model.parallel.joined(own)[..., : model.config.vocab_size]

    head = model.embedding if model.head is None else model.head
    return model.parallel.per_device(on_device, (SHARDED, SHARDED, REPLICATED, REPLICATED), REPLICATED)(
        head, model.norm, x, live
    )
