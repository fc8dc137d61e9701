"""Attention over some of the keys, in a form that merges with attention over the rest."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax_kernels.rows import Rows


class Scoring(NamedTuple):
    """Asks attention for scores: the probabilities that each token drew.

    They are reduced over a row's queries and the GQA group, and then summed over each `block` tokens.
    """

    reduce: Callable[..., Array]  # `jnp.sum` or `jnp.max`
    block: int = 1

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block)

    def pooled(self, scores: Float[Array, "*rows tokens"]) -> Float[Array, "*rows blocks"]:
        *rows, tokens = scores.shape
        padded = jnp.pad(scores, [(0, 0)] * len(rows) + [(0, -tokens % self.block)])
        return padded.reshape(*rows, -1, self.block).sum(-1)


class Partial(NamedTuple):
    """The result of attention. A query that saw no key has `out` 0 and `logsumexp` -inf.

    `scores` is there only if `attend` was asked for it. See `Scoring`.
    """

    out: Float[Array, "*queries dim"]
    logsumexp: Float[Array, "*queries"]
    scores: Float[Array, "batch kv_heads blocks"] | None = None


class Running(NamedTuple):
    """Attention over keys that come in several calls. See `Backend.attend_next`."""

    attended: Partial  # of the rows that had queries in the last call
    keys: Int[Array, " batch"]  # how many each row has had
    sums: Float[Array, "tokens heads size"] | None = None  # a kernel's own, before they are normalised


def empty_partial(shape: tuple[int, ...]) -> Partial:
    return Partial(jnp.zeros(shape, jnp.float32), jnp.full(shape[:-1], -jnp.inf, jnp.float32))


def pack_partial(partial: Partial, rows: Rows, tokens: int) -> Partial:
    """Lays the result for rectangular queries out as the rows' flat run of tokens."""
    return Partial(rows.pack(partial.out, tokens), rows.pack(partial.logsumexp, tokens, fill=-jnp.inf))


def merge(*parts: Partial) -> Partial:
    """Attention over the union of disjoint sets of keys. The parts' scores are dropped.

    It adds the parts one by one, and not with a reduction, so that XLA makes it one fusion.
    """
    top = functools.reduce(jnp.maximum, (part.logsumexp for part in parts))
    weights = [jnp.exp(part.logsumexp - jnp.where(top == -jnp.inf, 0.0, top)) for part in parts]
    total = jnp.maximum(functools.reduce(jnp.add, weights), 1.0)  # The top part alone weighs 1.
    weighted = (weight[..., None] * part.out for weight, part in zip(weights, parts, strict=True))
    return Partial(functools.reduce(jnp.add, weighted) / total[..., None], top + jnp.log(total))


def after(earlier: Partial | None, partial: Partial) -> Partial:
    return partial if earlier is None else merge(earlier, partial)
