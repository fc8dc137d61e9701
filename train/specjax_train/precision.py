"""Mixed precision: products in the weights' dtype, both forward and backward, and all else in float32."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from specjax.models.transformer import Heads
from specjax_kernels import Backend, Partial, Prequantized, Quantized, Weight, contract
from specjax_kernels.quantized import dequantize

UNSEEN = -1e30  # Finite, so that a query which sees nothing gives no NaN.


@jax.custom_vjp
def product(
    x: Float[Array, "*batch rows depth"], y: Float[Array, "*batch columns depth"]
) -> Float[Array, "*batch rows columns"]:
    """Multiplies in `y`'s dtype, in the backward pass too, which JAX would run in the result's float32."""
    return contract("...mk,...nk->...mn", x, y)


def forward(x: Array, y: Array) -> tuple[Array, tuple[Array, Array]]:
    return product(x, y), (x.astype(y.dtype), y)


def backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, y = saved
    gradient = gradient.astype(y.dtype)
    of_y = contract("...nm,...mk->...nk", turned(gradient), x)
    return contract("...mn,...nk->...mk", gradient, y), of_y.astype(y.dtype)


product.defvjp(forward, backward)


def turned(x: Float[Array, "*batch rows columns"]) -> Float[Array, "*batch columns rows"]:
    """Transposes. On a CPU it moves bits, or XLA would fold it into a product three times as slow."""
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.platform_dependent(cpu=lambda: lax.bitcast_convert_type(bits.mT, x.dtype), default=lambda: x.mT)


def attend_masked(
    q: Heads,
    tokens: Float[Array, "batch kv_heads keys key_and_value"],
    visible: Bool[Array, "batch 1 width keys"],
) -> Partial:
    """Computes the kernels' `attend_block` with two mixed-precision products. Every key must be finite."""
    (batch, width, _, dim), heads = q.shape, tokens.shape[1]
    grouped = (q * dim**-0.5).reshape(batch, width, heads, -1, dim).transpose(0, 2, 3, 1, 4)
    scores = product(grouped.reshape(batch, heads, -1, dim), tokens[..., :dim]).reshape(*grouped.shape[:-1], -1)
    scores = jnp.where(visible[:, :, None], scores, UNSEEN)
    top = lax.stop_gradient(scores).max(-1, keepdims=True)
    weights = jnp.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    out = product(weights.reshape(batch, heads, -1, tokens.shape[2]), tokens[..., dim:].mT).reshape(
        grouped.shape
    )
    out, logsumexp = (
        each.transpose(0, 3, 1, 2, 4).reshape(*q.shape[:-1], -1) for each in (out / total, top + jnp.log(total))
    )
    return Partial(out, logsumexp[..., 0])


@dataclasses.dataclass(frozen=True)
class Differentiable(Backend):
    """A backend that JAX can differentiate: it uses XLA's matmul, on weights that are not packed."""

    def matmul(
        self, x: Float[Array, "*rows depth"], weight: Weight, live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows columns"]:
        if isinstance(weight, Quantized) and isinstance(kind := weight.quantization, Prequantized):
            weight = dequantize(weight).astype(kind.dtype)
        return product(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], -1)
