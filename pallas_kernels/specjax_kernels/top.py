"""Finds each row's highest scores with no sort, in plain XLA. The GPU's kernel shares the first half.

Floats that are not negative have the same order as their bits, so the lowest score to keep is found one bit at
a time, by counting. A cumulative sum then gives each kept position its place in the result.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

HALVINGS = 3  # of the context, each of which is compiled
LEAST_WIDTH = 512


def ordered_bits(scores: Float[Array, "..."], live: Bool[Array, "..."]) -> Int[Array, "..."]:
    """Integers in the order of the scores, and -1 where they are not live. NaN ranks highest."""
    return jnp.where(live, lax.bitcast_convert_type(scores.astype(jnp.float32), jnp.int32) & 0x7FFFFFFF, -1)


class Threshold(NamedTuple):
    """A row keeps the scores above `bits`, and the first `ties` of those that equal it."""

    bits: Int[Array, "..."]
    ties: Int[Array, "..."]

    @classmethod
    def find(cls, count_above: Callable[[Array], Array], counts: Int[Array, "..."]) -> "Threshold":
        def try_bit(index: Int[Array, ""], bits: Array) -> Array:
            higher = bits | (1 << 30) >> index
            return jnp.where(count_above(higher - 1) >= counts, higher, bits)

        bits = lax.fori_loop(0, 31, try_bit, jnp.zeros_like(counts))
        return cls(bits, counts - count_above(bits))

    def keeps(self, bits: Int[Array, "... context"]) -> Bool[Array, "... context"]:
        tied = bits == self.bits
        return (bits > self.bits) | tied & (jnp.cumsum(tied.astype(jnp.int32), bits.ndim - 1) <= self.ties)


def flat_rows(
    scores: Float[Array, "*rows context"],
    lengths: Int[Array, "*#rows"],
    counts: Int[Array, "*#rows"],
    size: int,
) -> tuple[Float[Array, "flat context"], Int[Array, " flat"], Int[Array, " flat"]]:
    """The arguments of `Backend.top_positions` with one axis of rows. One that keeps nothing gets length 0."""
    lengths, counts = (jnp.broadcast_to(each, scores.shape[:-1]).ravel() for each in (lengths, counts))
    lengths = jnp.where(counts > 0, lengths.clip(0, scores.shape[-1]), 0)
    return scores.reshape(len(lengths), -1), lengths, jnp.minimum(counts.clip(0, size), lengths)


def top_positions(
    scores: Float[Array, "rows context"], lengths: Int[Array, " rows"], counts: Int[Array, " rows"], size: int
) -> Int[Array, "rows size"]:
    """Reads the narrowest of a few halvings of the context that holds the longest row."""

    def within(width: int) -> Array:
        bits = ordered_bits(scores[:, :width], jnp.arange(width)[None] < lengths[:, None])
        threshold = Threshold.find(lambda least: (bits > least).sum(1, keepdims=True), counts[:, None])
        positions = positions_of(threshold.keeps(bits))[:, :size]
        return jnp.pad(positions, ((0, 0), (0, size - positions.shape[1])), constant_values=-1)

    context = scores.shape[1]
    widths = [context, *(context >> n for n in range(1, HALVINGS + 1) if context >> n >= LEAST_WIDTH)]
    narrowest = (lengths.max() <= jnp.array(widths)).sum() - 1
    return lax.switch(narrowest, [functools.partial(within, width) for width in widths])


def positions_of(kept: Bool[Array, "rows context"]) -> Int[Array, "rows context"]:
    """The kept positions in order, and then -1, with no scatter or gather, which a TPU does one at a time.

    Each must move left by the number of gaps before it. If all of them move by one bit of that distance at a
    time, from the lowest, no two ever meet.
    """

    def move(bit: Int[Array, ""], distances: Array) -> Array:
        leaves = (distances >= 0) & (distances >> bit & 1 == 1)
        arriving = jnp.roll(jnp.where(leaves, distances, -1), -(1 << bit), axis=1)
        return jnp.maximum(arriving, jnp.where(leaves, -1, distances))

    context, distances = kept.shape[1], jnp.where(kept, jnp.cumsum(~kept, 1), -1)
    distances = lax.fori_loop(0, (context - 1).bit_length(), move, distances)
    return jnp.where(distances >= 0, jnp.arange(context)[None] + distances, -1)
