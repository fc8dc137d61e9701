"""How the GPU and TPU matmuls keep levels in 32-bit words, so that they widen two with each operation.

An output's inputs are cut into steps of 128. A step is four planes of 32 inputs for int4, and two of 64 for
8 bits. Word `i` holds input `2i` of every plane in its low half, and input `2i + 1` in its high half. A shift
and a mask then put two neighbours into the mantissas of two bfloat16s, with no conversion from integers.
Marlin (arXiv:2408.11743) widens to float16 in that way.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float, Int32

from specjax_kernels.quantized import Prequantized, Quantization, Quantized, quantize, scaled
from specjax_kernels.tiles import pad_to

STEP = 128  # inputs
STRIP = 128  # A matrix is padded to a multiple of so many columns.
BASE = 0x43004300  # 128 in both halves, where the last bit of a bfloat16 is worth 1


def shifts(bits: int) -> Int32[Array, "planes 1 2"]:
    """Where in its word a level lies, by its plane and its half."""
    return jnp.arange(0, 32, bits, jnp.int32).reshape(2, 1, -1).T


def quantize_to_words(matrix: Float[Array, "columns depth"], quantization: Quantization) -> Quantized:
    """Rounds a matrix of whole steps. Its levels are `[columns, steps, words]`."""
    weight = quantize(matrix, quantization)
    levels = weight.levels[:, : weight.depth * quantization.bits // 8]
    return in_words(dataclasses.replace(weight, levels=levels))


def in_words(weight: Quantized) -> Quantized:
    """Takes whole steps in the reference layout, as NumPy's arrays or JAX's, to `[columns, steps, words]`."""
    bits = weight.quantization.bits
    steps = weight.levels.reshape(len(weight.levels), -1, STEP * bits // 8)
    planes = steps.reshape(*steps.shape[:2], 16 // bits, -1)

    def placed(plane: int) -> Array:
        own = planes[:, :, plane].astype("int32") & 255
        low, high = (own & 15, own >> 4) if bits == 4 else (own[..., ::2], own[..., 1::2])
        return (low | high << 16) << bits * plane

    return dataclasses.replace(weight, levels=functools.reduce(operator.or_, map(placed, range(16 // bits))))


def dequantize_words(row: Quantized) -> Float[Array, " depth"]:
    """The weights of one output, whose arrays may have any shape that keeps their order."""
    bits, group = row.quantization.bits, row.quantization.group or row.depth
    words = row.levels.reshape(-1, 1, STEP * bits // 32, 1)
    levels = (words >> shifts(bits)[None]).astype(jnp.int8).ravel()
    levels = pad_to(levels[: row.depth] & 15 if bits == 4 else levels[: row.depth], 0, group)
    groups = len(levels) // group
    return scaled(
        levels, row.scales.ravel()[:groups], None if row.zeros is None else row.zeros.ravel()[:groups], row
    )


def widen(
    shifted: Int32[Array, "..."],
    halves: Callable[[Array], BFloat16[Array, "..."]],
    scales: BFloat16[Array, "..."] | None,
    zeros: BFloat16[Array, "..."] | None,
) -> BFloat16[Array, "..."]:
    """Inside a kernel, the weights of words that were shifted down to a plane.

    `halves` reads each word as two bfloat16s. int8 has no `scales` here, since they apply to the result.
    """
    if scales is None:
        # A mantissa has only seven bits. The sign bit turns the 128 that is taken off into 256.
        return halves(shifted & 0x007F007F | BASE) - halves(shifted & 0x00800080 | BASE)
    return (halves(shifted & 0x000F000F | BASE) - (128 + (8 if zeros is None else zeros))) * scales


def widen_exactly(
    shifted: Int32[Array, "..."],
    halves: Callable[[Array], BFloat16[Array, "..."]],
    kind: Prequantized,
    zeros: BFloat16[Array, "..."] | None,
) -> BFloat16[Array, "..."]:
    """As `widen`, but without the scales, which would round the weights. They apply to each group's sum."""
    if kind.bits == 4:
        return halves(shifted & 0x000F000F | BASE) - (128 + (8 if zeros is None else zeros))
    # The exponent's bias goes from 7 to 127. Where it was 0, the second term takes off the leading one.
    normal = halves(((shifted & 0x007F007F) << 4) + 0x3C003C00)
    return jnp.minimum(normal, 2 * normal - 2**-6) * halves((shifted & 0x00800080) << 8 | 0x3F803F80)


def by_terms(
    matmul: Callable[[Array], Array], x: Float[Array, "rows depth"], kind: Quantization
) -> Float[Array, "rows columns"]:
    """Runs a bfloat16 matmul at a `Prequantized` model's precision, on a few terms that add up to each row."""
    count = -(-(jnp.finfo(kind.dtype).nmant + 1) // 8) if isinstance(kind, Prequantized) else 1
    if count == 1:
        return matmul(x)
    terms = []
    for _ in range(count):
        terms.append(lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
        x = x - terms[-1]
    return functools.reduce(jnp.add, jnp.split(matmul(jnp.concatenate(terms)), count))
