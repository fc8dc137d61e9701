"""The arithmetic on one block of keys, which the GPU and TPU kernels share."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

NO_SCORE = -1e30  # finite, so that a row that has seen nothing yet gives no NaN


def dot(a: Float[Array, "m k"], b: Float[Array, "..."], axis: int) -> Float[Array, "m n"]:
    """Contracts with one axis of `b` in its precision, accumulating in float32."""
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else None
    dimensions = (((1,), (axis,)), ((), ()))
    return lax.dot_general(a.astype(b.dtype), b, dimensions, precision, preferred_element_type=jnp.float32)


class Softmax(NamedTuple):
    """Online softmax inside a kernel, over scores in base 2."""

    top: Float[Array, "rows 1"]
    total: Float[Array, "rows 1"]
    values: Float[Array, "rows dim"]

    @staticmethod
    def empty(rows: int, dim: int) -> "Softmax":
        zeros = jnp.zeros((rows, 1), jnp.float32)
        return Softmax(zeros + NO_SCORE, zeros, jnp.zeros((rows, dim), jnp.float32))

    def add(self, scores: Float[Array, "rows keys"], values: Float[Array, "keys dim"]) -> "Softmax":
        top = jnp.maximum(self.top, scores.max(1, keepdims=True))
        keep, weights = jnp.exp2(self.top - top), jnp.exp2(scores - top)
        total = self.total * keep + weights.sum(1, keepdims=True)
        return Softmax(top, total, self.values * keep + dot(weights, values, 0))

    def finish(self) -> tuple[Float[Array, "rows dim"], Float[Array, "rows 1"]]:
        out = self.values / jnp.maximum(self.total, 0.5)  # An empty row's total is 0; any other's is 1 or more.
        return out, self.top * math.log(2) + jnp.log(self.total)


def base_2_scores(
    q: Float[Array, "rows size"], keys: Float[Array, "keys size"], visible: Bool[Array, "rows keys"], dim: int
) -> Float[Array, "rows keys"]:
    return jnp.where(visible, dot(q, keys, 1) * (dim**-0.5 / math.log(2)), -jnp.inf)


def probabilities(
    scores: Float[Array, "rows keys"], logsumexp: Float[Array, "rows 1"]
) -> Float[Array, "rows keys"]:
    """From base-2 scores and the whole context's logsumexp."""
    return jnp.exp2(scores - jnp.maximum(logsumexp, NO_SCORE) / math.log(2))
