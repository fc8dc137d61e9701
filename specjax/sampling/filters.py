"""From logits to the distribution that a request asked for. Drafters and the verifier share all of it."""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from specjax.sampling.cutoffs import Positions, truncate
from specjax.sampling.settings import RowSampling

Scores: TypeAlias = Float[Array, "batch width vocabulary"]
DRAW_GROUPS = 256


def probabilities(logits: Scores, sampling: RowSampling, needed: Positions | None = None) -> Scores:
    """Returns the distribution after temperature and the filters.

    It is one-hot for a greedy row, and where the logits are not `well_defined`. At a position that is not
    `needed`, it may be filtered less.
    """
    temperature = sampling.temperature[:, None, None]
    gaps = logits - logits.max(-1, keepdims=True)
    weights = jnp.exp(gaps / jnp.clip(temperature, 1e-30, 1e30))
    is_sampled = (temperature > 0) & well_defined(logits)[..., None]
    weights = truncate(weights, sampling, is_sampled[..., 0] if needed is None else is_sampled[..., 0] & needed)
    weights = jnp.where(weights >= sampling.min_p[:, None, None], weights, 0.0)  # The top weight is 1.
    greedy = jax.nn.one_hot(top_token(logits), logits.shape[-1], dtype=jnp.float32)
    return jnp.where(is_sampled, weights / weights.sum(-1, keepdims=True), greedy)


def top_token(logits: Float[Array, "*rows vocabulary"]) -> Int[Array, "*rows"]:
    """Computes `argmax` a block at a time, because on a CPU only a plain maximum is vectorised."""
    size = math.gcd(logits.shape[-1], 128)
    blocks = logits.reshape(*logits.shape[:-1], -1, size)
    best = blocks.max(-1).argmax(-1)
    within = jnp.take_along_axis(blocks, best[..., None, None], axis=-2)[..., 0, :].argmax(-1)
    return (best * size + within).astype(jnp.int32)


def well_defined(logits: Float[Array, "*rows vocabulary"]) -> Bool[Array, "*rows"]:
    """Whether the logits give a distribution: none is NaN, and the highest is finite.

    On a CPU the vectorised maximum skips NaN, so a sum has to find it.
    """
    highest = jnp.take_along_axis(logits, top_token(logits)[..., None], axis=-1, mode="clip")[..., 0]
    return jnp.isfinite(highest) & ~jnp.isnan(logits.sum(-1))


def draw(keys: Key[Array, " batch"], weights: Float[Array, "batch vocabulary"]) -> Int[Array, " batch"]:
    """Draws a group of tokens and then one of its members, since a random number for each token is slow.

    Both draws are Gumbel's, so that two similar distributions mostly give the same token for the same key. A
    group's ids lie far apart, which keeps the likely tokens in different groups.
    """
    groups = min(DRAW_GROUPS, weights.shape[-1])
    table = jnp.pad(weights, ((0, 0), (0, -weights.shape[-1] % groups))).reshape(len(weights), -1, groups)
    noise = jax.vmap(lambda key: jax.random.gumbel(key, (groups + table.shape[1],), jnp.float32))(keys)
    group = (jnp.log(table.sum(1)) + noise[:, :groups]).argmax(-1)
    members = jnp.take_along_axis(table, group[:, None, None], axis=2)[..., 0]
    return ((jnp.log(members) + noise[:, groups:]).argmax(-1) * groups + group).astype(jnp.int32)


def sample(
    logits: Float[Array, "batch vocabulary"], sampling: RowSampling, keys: Key[Array, " batch"]
) -> tuple[Int[Array, " batch"], Float[Array, "batch vocabulary"]]:
    """Draws a token for each row, and also returns the distribution that it was drawn from."""

    def sampled() -> tuple[Array, Array]:
        probs = probabilities(logits[:, None], sampling)[:, 0]
        return draw(keys, probs), probs

    def greedy() -> tuple[Array, Array]:
        best = top_token(logits)
        return best, jax.nn.one_hot(best, logits.shape[-1], dtype=jnp.float32)

    return lax.cond((sampling.temperature > 0).any(), sampled, greedy)
