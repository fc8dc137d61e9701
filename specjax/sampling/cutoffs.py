"""Top-k and top-p, each of which keeps the weights from some cutoff up. Weights lie in [0, 1].

Bisection finds any cutoff, in 30 passes over the vocabulary for each filter. On a GPU every pass is several
launches, so there the cutoff is read from a shortlist of the top weights wherever that settles it.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.sampling.settings import RowSampling

Weights: TypeAlias = Float[Array, "batch width vocabulary"]
Positions: TypeAlias = Bool[Array, "#batch #width"]

SHORTLIST = 64
LONGEST_SORTED = 1023  # A longer row's `top_k` is a library call, which may keep a round out of CUDA graphs.
GROUP = LONGEST_SORTED // SHORTLIST


@jax.jit  # Both forms are traced, and only once for each shape.
def truncate(weights: Weights, sampling: RowSampling, needed: Positions) -> Weights:
    """Zeroes the weights that top-k and top-p drop. Where they are not `needed`, more may remain.

    So may those that min-p is going to drop.
    """
    return lax.platform_dependent(
        cuda=lambda: by_shortlist(weights, sampling, needed), default=lambda: by_bisection(weights, sampling)
    )


def by_bisection(weights: Weights, sampling: RowSampling) -> Weights:
    def top_k(weights: Weights) -> Weights:
        k = jnp.where(sampling.top_k > 0, sampling.top_k, weights.shape[-1])
        return keep_top(weights, lambda kept: kept.sum(-1, dtype=jnp.int32) >= k[:, None])

    def top_p(weights: Weights) -> Weights:
        mass = mass_to_keep(weights, sampling)
        return keep_top(weights, lambda kept: jnp.where(kept, weights, 0.0).sum(-1) >= mass)

    weights = lax.cond((sampling.top_k > 0).any(), top_k, lambda same: same, weights)
    return lax.cond((sampling.top_p < 1).any(), top_p, lambda same: same, weights)


def mass_to_keep(weights: Weights, sampling: RowSampling) -> Float[Array, "batch width"]:
    share = sampling.top_p[:, None]
    return jnp.where(share < 1, jnp.maximum(share * weights.sum(-1), 1.0), jnp.inf)


def keep_top(weights: Weights, enough: Callable[[Bool[Array, "..."]], Bool[Array, "batch width"]]) -> Weights:
    """Keeps the fewest top weights that are `enough`, and any that tie with the last.

    Bisects on the threshold's bits, which is far cheaper than sorting a vocabulary.
    """
    bits = lax.bitcast_convert_type(weights, jnp.int32)

    def raise_if_enough(step: Int[Array, ""], threshold: Int[Array, "batch width"]) -> Array:
        higher = threshold | (1 << (29 - step))
        return jnp.where(enough(bits >= higher[..., None]), higher, threshold)

    threshold = lax.fori_loop(0, 30, raise_if_enough, jnp.zeros(weights.shape[:-1], jnp.int32))
    return jnp.where(bits >= threshold[..., None], weights, 0.0)


def by_shortlist(weights: Weights, sampling: RowSampling, needed: Positions) -> Weights:
    """Each position takes one way or the other by its own weights, so no other row can change its rounding."""

    def filtered(weights: Weights) -> Weights:
        cutoff, settled = shortlist_cutoff(weights, sampling)
        rest = needed & ~settled

        def with_rest(weights: Weights) -> Weights:
            return jnp.where(rest[..., None], by_bisection(weights, sampling), at_least(weights, cutoff))

        return lax.cond(rest.any(), with_rest, lambda weights: at_least(weights, cutoff), weights)

    return lax.cond(((sampling.top_k > 0) | (sampling.top_p < 1)).any(), filtered, lambda same: same, weights)


def at_least(weights: Weights, cutoff: Float[Array, "batch width"]) -> Weights:
    return jnp.where(weights < cutoff[..., None], 0.0, weights)


def shortlist_cutoff(
    weights: Weights, sampling: RowSampling
) -> tuple[Float[Array, "batch width"], Bool[Array, "batch width"]]:
    """Returns a cutoff that drops nothing that the filters keep, and whether it is theirs."""
    top, k = largest(weights)[0], sampling.top_k[:, None]
    last, listed = top[..., -1], top.shape[-1]
    by_k = jnp.where(jnp.arange(1, listed + 1)[None, None] == k[..., None], top, 0.0).max(-1)
    k_settled = (k <= listed) | (k >= weights.shape[-1])

    mass = mass_to_keep(at_least(weights, by_k), sampling)
    by_p = jnp.where(top.cumsum(-1) >= mass[..., None], top, 0.0).max(-1)
    # Weights past the shortlist may tie with its last.
    by_p = jnp.maximum(by_p, jnp.where(at_least(weights, last).sum(-1) >= mass, last, 0.0))
    # If top-p reaches past the shortlist, it matters only if the other filters do too.
    p_settled = (by_p > 0) | (mass == jnp.inf) | (last <= jnp.maximum(by_k, sampling.min_p[:, None]))
    return jnp.maximum(by_k, by_p), k_settled & p_settled


def largest(x: Float[Array, "*rows size"]) -> tuple[Float[Array, "*rows listed"], Int[Array, "*rows listed"]]:
    """The shortlist, in descending order, and its indices. It lies in the groups with the largest maxima."""
    *rows, size = x.shape
    if size <= LONGEST_SORTED:
        values, indices = lax.top_k(x, min(SHORTLIST, size))
        return values, indices
    padded = jnp.pad(x, [(0, 0)] * len(rows) + [(0, -size % GROUP)], constant_values=-1)
    table = padded.reshape(*rows, GROUP, -1)
    groups = largest(table.max(-2))[1]
    members = jnp.take_along_axis(table, groups[..., None, :], axis=-1, mode="clip")
    values, places = largest(members.reshape(*rows, -1))
    own_groups = jnp.take_along_axis(groups, places % SHORTLIST, axis=-1, mode="clip")
    return values, places // SHORTLIST * table.shape[-1] + own_groups
