"""The arithmetic on one block of keys, which the GPU and TPU kernels share."""

import math
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Real

NO_SCORE = -1e30  # finite, so that a row that has seen nothing yet gives no NaN

# The factors of a block's int8 keys or values. They multiply the scores or the weights.
Scales: TypeAlias = Float[Array, "1 keys"] | None


def compute_dtype(stored: jnp.dtype) -> jnp.dtype:
    """The dtype in which the kernels multiply pages of this dtype. Every int8 is exact in bfloat16."""
    return jnp.dtype(jnp.bfloat16 if stored == jnp.int8 else stored)


def dot(a: Float[Array, "m k"], b: Real[Array, "..."], axis: int) -> Float[Array, "m n"]:
    """Contracts with one axis of `b` in its precision, accumulating in float32."""
    if b.dtype == jnp.int8:
        b = b.astype(compute_dtype(b.dtype))
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else None
    dimensions = (((1,), (axis,)), ((), ()))
    return lax.dot_general(a.astype(b.dtype), b, dimensions, precision, preferred_element_type=jnp.float32)


def scaled(x: Float[Array, "rows keys"], scales: Scales) -> Float[Array, "rows keys"]:
    return x if scales is None else x * scales


class Softmax(NamedTuple):
    """Online softmax inside a kernel, over scores in base 2."""

    top: Float[Array, "rows 1"]
    total: Float[Array, "rows 1"]
    values: Float[Array, "rows dim"]

    @staticmethod
    def empty(rows: int, dim: int) -> "Softmax":
        zeros = jnp.zeros((rows, 1), jnp.float32)
        return Softmax(zeros + NO_SCORE, zeros, jnp.zeros((rows, dim), jnp.float32))

    def add(
        self, scores: Float[Array, "rows keys"], values: Real[Array, "keys dim"], scales: Scales
    ) -> "Softmax":
        top = jnp.maximum(self.top, scores.max(1, keepdims=True))
        keep, weights = jnp.exp2(self.top - top), jnp.exp2(scores - top)
        total = self.total * keep + weights.sum(1, keepdims=True)
        return Softmax(top, total, self.values * keep + dot(scaled(weights, scales), values, 0))

    def only(self, rows: Bool[Array, "rows 1"]) -> "Softmax":
        """Empties the other rows, whatever they hold."""
        top, total, values = self
        return Softmax(
            jnp.where(rows, top, NO_SCORE), jnp.where(rows, total, 0.0), jnp.where(rows, values, 0.0)
        )

    def finish(self) -> tuple[Float[Array, "rows dim"], Float[Array, "rows 1"]]:
        out = self.values / jnp.maximum(self.total, 0.5)  # An empty row's total is 0; any other's is 1 or more.
        return out, self.top * math.log(2) + jnp.log(self.total)


def base_2_scores(
    q: Float[Array, "rows size"],
    keys: Real[Array, "keys size"],
    scales: Scales,
    visible: Bool[Array, "rows keys"] | None,
    dim: int,
) -> Float[Array, "rows keys"]:
    scores = scaled(dot(q, keys, 1), scales) * (dim**-0.5 / math.log(2))
    return scores if visible is None else jnp.where(visible, scores, -jnp.inf)


def probabilities(
    scores: Float[Array, "rows keys"], logsumexp: Float[Array, "rows 1"]
) -> Float[Array, "rows keys"]:
    """The attention probabilities, from base-2 scores and the whole context's logsumexp."""
    return jnp.exp2(scores - jnp.maximum(logsumexp, NO_SCORE) / math.log(2))
