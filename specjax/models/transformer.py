"""The transformer that every model family runs on.

It has no cache of its own: its caller supplies attention.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.models.canary import Canary
from specjax.models.config import ModelConfig
from specjax.models.experts import mixture
from specjax.models.parallel import REPLICATED, SHARDED, TensorParallel
from specjax.models.rope import Angles, LongScaling, rotate, rotation
from specjax.models.token_batch import TokenBatch
from specjax.utils.structs import pytree, static
from specjax_kernels import Backend, Quantization, Quantized, RmsNorm, Weight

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
    router: Weight | None = None  # It is never rounded. With one, the two matrices above hold all the experts'.


@pytree
class DraftWeights:
    """A rounded copy of a model's matrices, with which it drafts for itself. The embedding is not copied."""

    layers: tuple[Layer, ...]
    head: Linear


@pytree
class LikelyHead:
    """The output head's rows for the `first` and the `last` ids of the vocabulary. Only drafts read it."""

    linear: Linear
    first: int = static()
    last: int = static()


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
    kv_dtype: jnp.dtype = static()  # `dtype`, or int8
    backend: Backend = static()
    draft_weights: DraftWeights | None = None
    likely_head: LikelyHead | None = None
    canary: Canary | None = None  # if any matrix is rounded

    @property
    def config(self) -> ModelConfig:
        return self.parallel.config

    @property
    def output_head(self) -> Linear:
        return self.embedding if self.head is None else self.head

    @property
    def weight_dtype(self) -> jnp.dtype | Quantization:
        """How the matrices that a pass reads are stored. A quantized checkpoint may leave some in `dtype`."""
        weight, form = self.output_head.weight, self.config.format
        if isinstance(weight, Quantized):
            return weight.quantization
        return form.in_memory(self.dtype) if form else self.dtype

    def for_drafts(self) -> "Model":
        """Returns the model at its fastest: with its `draft_weights`, if any, and kernels that round more."""
        if (own := self.draft_weights) is not None:
            return replace(self, layers=own.layers, head=own.head, draft_weights=None).for_drafts()
        return replace(self, backend=self.backend.for_drafts())


def project(
    backend: Backend, linear: Linear, x: Float[Array, "..."], live: Live, **fused: Any
) -> Float[Array, "..."]:
    return backend.linear(x, linear.weight, live, bias=linear.bias, **fused)


# The two halves of a layer are jitted so that a deep model traces each of them once.
@jax.jit(static_argnums=(0, 1))
def before_attention(
    parallel: TensorParallel, backend: Backend, layer: Layer, x: Hidden, angles: Angles, live: Live
) -> tuple[Heads, Heads, Heads]:
    config, (queries, keys) = parallel.config, parallel.heads()
    qkv = project(backend, layer.qkv, x, live, norm=RmsNorm(layer.attention_norm, config.norm_eps))
    heads = qkv.reshape(*live.shape, -1, config.head_dim)
    q, k, v = jnp.split(heads, [queries.size, queries.size + keys.size], axis=-2)
    if layer.q_norm is not None and layer.k_norm is not None:
        q = backend.rms_norm(q, RmsNorm(layer.q_norm, config.norm_eps))
        k = backend.rms_norm(k, RmsNorm(layer.k_norm, config.norm_eps))
    return rotate(q, *angles), rotate(k, *angles), v


@jax.jit(static_argnums=(0, 1))
def after_attention(
    parallel: TensorParallel, backend: Backend, layer: Layer, x: Hidden, attended: Heads, live: Live
) -> Hidden:
    def added(x: Hidden, linear: Linear, inputs: Array, gated: bool = False) -> Hidden:
        if parallel.devices == 1:
            return project(backend, linear, inputs, live, gated=gated, residual=x)
        if linear.bias is not None:  # The devices' results are summed, so only the first adds it.
            linear = replace(linear, bias=jnp.where(parallel.device() == 0, linear.bias, 0))
        return x + parallel.total(project(backend, linear, inputs, live, gated=gated))

    attended = parallel.without_padding(attended, lambda device: parallel.heads(device)[0], axis=-2)
    x = added(x, layer.output, attended.reshape(*live.shape, -1))
    norm = RmsNorm(layer.mlp_norm, parallel.config.norm_eps)
    if layer.router is not None:
        inputs, weights = (
            backend.rms_norm(x, norm).reshape(live.size, -1),
            (layer.gate_up.weight, layer.down.weight),
        )
        return x + parallel.total(
            mixture(parallel, backend, layer.router, *weights, inputs, live.ravel())
        ).reshape(x.shape)
    gate_up = project(backend, layer.gate_up, x, live, norm=norm)
    halves = parallel.without_padding(gate_up.reshape(*live.shape, 2, -1), parallel.mlp, axis=-1)
    return added(x, layer.down, halves.reshape(gate_up.shape), gated=True)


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
    `attend` also gets the angles by which that layer has rotated its queries and keys.

    Returns:
        The last carry, what `attend` gave at each layer, and each layer's input followed by the last's output.
    """
    config, parallel, backend = model.config, model.parallel, model.backend
    angles = computed_once(
        lambda: rotation(config.rope, config.head_dim, positions, prompt_lengths), live.any()
    )

    @transform
    def one_layer(layer: Layer, carry: Carry, own: In, x: Hidden, angles: Angles) -> tuple[Carry, Out, Hidden]:
        projected = Projected(x, *before_attention(parallel, backend, layer, x, angles, live))
        carry, out, attended = attend(carry, own, projected, angles)
        return carry, out, after_attention(parallel, backend, layer, x, attended, live)

    # A layer without RoPE turns by an angle of 0, which is exact, so that all layers share one trace.
    unrotated = jnp.ones_like(angles[0]), jnp.zeros_like(angles[1])
    outs, states = [], [x]
    for at, (layer, own) in enumerate(zip(model.layers, each, strict=True)):
        carry, out, x = one_layer(layer, carry, own, x, unrotated if at in config.no_rope_layers else angles)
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
    lengths = inputs.prompt_lengths
    if isinstance(model.config.rope.scaling, LongScaling) and inputs.final_lengths is not None:
        lengths = inputs.final_lengths
    return run_layers(
        model,
        embed(model, inputs.tokens),
        inputs.positions,
        inputs.pack(lengths[:, None]),
        inputs.live,
        lambda carry, layer, projected, _: attend(carry, layer, projected),
        carry,
        range(len(model.layers)),
    )


def unembed(model: Model, x: Hidden, live: Live) -> Float[Array, "*tokens vocabulary"]:
    def on_device(head: Linear, norm: Array, x: Hidden, live: Live) -> Array:
        own = project(model.backend, head, x, live, norm=RmsNorm(norm, model.config.norm_eps))
        return model.parallel.joined(own)[..., : model.config.vocab_size]

    return model.parallel.per_device(on_device, (SHARDED, SHARDED, REPLICATED, REPLICATED), REPLICATED)(
        model.output_head, model.norm, x, live
    )
