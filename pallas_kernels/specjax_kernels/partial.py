"""Attention over some of the keys, in a form that merges with attention over the rest."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class Partial(NamedTuple):
    """A query that saw no key has `out` 0 and `logsumexp` -inf."""

    out: Float[Array, "*queries dim"]
    logsumexp: Float[Array, "*queries"]


def empty_partial(shape: tuple[int, ...]) -> Partial:
    return Partial(jnp.zeros(shape, jnp.float32), jnp.full(shape[:-1], -jnp.inf, jnp.float32))


def softmax_parts(scores: Float[Array, "..."], axis: int) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """Softmax and logsumexp, giving 0 and -inf where every score is -inf."""
    top = scores.max(axis, keepdims=True)
    weights = jnp.exp(scores - jnp.where(top == -jnp.inf, 0.0, top))
    total = jnp.maximum(weights.sum(axis, keepdims=True), 1.0)  # The top score alone weighs 1.
    return weights / total, (top + jnp.log(total)).squeeze(axis)


def merge_stacked(parts: Partial) -> Partial:
    """Merges partials over disjoint keys, stacked along the first axis."""
    shares, logsumexp = softmax_parts(parts.logsumexp, axis=0)
    return Partial((shares[..., None] * parts.out).sum(0), logsumexp)


def merge(*parts: Partial) -> Partial:
    """Attention over the union of disjoint sets of keys."""
    return merge_stacked(Partial(*map(jnp.stack, zip(*parts, strict=True))))
