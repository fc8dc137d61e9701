"""Rotary position embeddings, and the scalings that stretch them over a longer context."""

import math
from dataclasses import dataclass
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

Angles: TypeAlias = tuple[Float32[Array, "*tokens pairs"], Float32[Array, "*tokens pairs"]]  # cosines and sines


@dataclass(frozen=True)
class LinearScaling:
    """Slows every pair of channels by `factor`."""

    factor: float
    original_length: int

    def slowed_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        return np.ones_like(frequencies)


@dataclass(frozen=True)
class Llama3Scaling:
    """Slows the pairs that turn few times over the original context, blending by number of turns."""

    factor: float
    original_length: int
    low_freq_factor: float
    high_freq_factor: float

    def slowed_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = self.original_length * frequencies / math.tau
        return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1.0, 0.0])


@dataclass(frozen=True)
class YarnScaling:
    """Slows the pairs that turn few times over the original context, blending by pair index."""

    factor: float
    original_length: int
    attention_factor: float
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True

    def slowed_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_length / (turns * math.tau), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        # The upper bound counts channels rather than pairs, because the models were trained that way.
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0.0, 1.0)


@dataclass(frozen=True)
class DynamicScaling:
    """Dynamic NTK scaling, which raises RoPE's base the more that the text exceeds the original context.

    As in Transformers' `generate`, a prompt's tokens take the prompt's length, and a later token the length
    that it brings the text to. So a token's keys do not depend on how many others share its pass.
    """

    factor: float
    original_length: int

    def at_lengths(
        self, frequencies: Float32[np.ndarray, " pairs"], lengths: Int[Array, "*tokens"]
    ) -> Float32[Array, "*tokens pairs"]:
        excess = (lengths - self.original_length).astype(jnp.float32)[..., None]
        stretch = 1 + product(jnp.maximum(excess, 0), jnp.float32(self.factor / self.original_length))
        # A base of theta * stretch ** (dim / (dim - 2)) keeps the first pair and slows the last by `stretch`.
        powers = np.linspace(0, -1, len(frequencies), dtype=np.float32)
        frequencies, powers = (
            np.expand_dims(each, tuple(range(lengths.ndim))) for each in (frequencies, powers)
        )
        return frequencies * jnp.where(excess > 0, stretch**powers, 1.0)


@dataclass(frozen=True)
class LongScaling:
    """LongRoPE (arXiv:2402.13753), which slows each pair of channels by a factor of its own.

    All the tokens of a text take the long factors once it is past the original context. So the keys of a text
    that grows past it have to be computed again.
    """

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_length: int
    attention_factor: float

    def at_lengths(
        self, frequencies: Float32[np.ndarray, " pairs"], lengths: Int[Array, "*tokens"]
    ) -> Float32[Array, "*tokens pairs"]:
        short, long = (
            np.expand_dims(frequencies / np.array(factors, np.float32), tuple(range(lengths.ndim)))
            for factors in (self.short_factors, self.long_factors)
        )
        return jnp.where(lengths[..., None] > self.original_length, long, short)


FixedScaling = LinearScaling | Llama3Scaling | YarnScaling
ScalingByLength = DynamicScaling | LongScaling
Scaling = FixedScaling | ScalingByLength


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: Scaling | None = None
    rotated_share: float = 1.0  # of each head, from its first channel on

    @property
    def suits_drafters(self) -> bool:
        """Whether a trained drafter can take it over. Their formats have nothing that only Phi-3 has."""
        return self.rotated_share == 1 and not isinstance(self.scaling, LongScaling)

    def channels(self, head_dim: int) -> int:
        return int(head_dim * self.rotated_share)

    def frequencies(self, head_dim: int) -> Float32[np.ndarray, " pairs"]:
        """Returns radians per position, for each pair of channels, before any scaling by the text's length."""
        channels = self.channels(head_dim)
        frequencies = self.theta ** (-np.arange(0, channels, 2) / channels)
        if isinstance(self.scaling, FixedScaling):
            slowed = self.scaling.slowed_share(frequencies, self.theta)
            frequencies = frequencies * (1 - slowed + slowed / self.scaling.factor)
        return frequencies.astype(np.float32)

    @property
    def amplitude(self) -> float:
        """The factor by which rotated channels are scaled, to keep attention as sharp over more tokens."""
        return self.scaling.attention_factor if isinstance(self.scaling, YarnScaling | LongScaling) else 1.0


def rotation(
    rope: Rope, head_dim: int, positions: Int[Array, "*tokens"], prompt_lengths: Int[Array, "*#tokens"]
) -> Angles:
    """Returns the cosines and sines for `rotate`, which all layers share.

    Only a `ScalingByLength` reads `prompt_lengths`.
    """
    frequencies = rope.frequencies(head_dim)
    by_token = (
        rope.scaling.at_lengths(frequencies, jnp.maximum(positions + 1, prompt_lengths))
        if isinstance(rope.scaling, ScalingByLength)
        else jnp.expand_dims(frequencies, range(positions.ndim))
    )
    angles = positions.astype(jnp.float32)[..., None] * by_token
    return rope.amplitude * jnp.cos(angles), rope.amplitude * jnp.sin(angles)


def rotate(
    x: Float[Array, "*tokens heads head_dim"],
    cos: Float32[Array, "*tokens pairs"],
    sin: Float32[Array, "*tokens pairs"],
) -> Float[Array, "*tokens heads head_dim"]:
    """Rotates in float32 and returns `x`'s dtype. Channel `i` pairs with channel `i + pairs`.

    Channels past the last pair stay as they are.
    """
    pairs = cos.shape[-1]
    first, second, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    cos, sin = cos[..., None, :], sin[..., None, :]
    halves = product(first, cos) - product(second, sin), product(second, cos) + product(first, sin)
    return jnp.concatenate([*halves, rest] if rest.size else halves, axis=-1).astype(x.dtype)


def product(a: Float32[Array, "..."], b: Float32[Array, "..."]) -> Float32[Array, "..."]:
    """Multiplies so that the rounding is the same at every width.

    The maximum keeps the product out of a fused multiply-add, which XLA forms differently at different widths.
    """
    return jnp.maximum(a * b, jnp.finfo(jnp.float32).min)
