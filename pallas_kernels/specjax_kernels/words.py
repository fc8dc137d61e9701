"""How the GPU and TPU matmuls keep levels in 32-bit words, so that they widen two with each operation.

An output's inputs are cut into steps of 128. A step is four planes of 32 inputs for int4, and two of 64 for
int8. Word `i` holds input `2i` of every plane in its low half, and input `2i + 1` in its high half. A shift
and a mask then put two neighbours into the mantissas of two bfloat16s, with no conversion from integers.
Marlin (arXiv:2408.11743) widens to float16 in that way.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float, Int32

from specjax_kernels.quantized import Quantization, Quantized, quantize, scaled
from specjax_kernels.tiles import pad_to

STEP = 128  # inputs
STRIP = 128  # A matrix is padded to a multiple of so many columns.
BASE = 0x43004300  # 128 in both halves, where the last bit of a bfloat16 is worth 1


def shifts(bits: int) -> Int32[Array, "planes 1 2"]:
    """Where in its word a level lies, by its plane and its half."""
    return jnp.arange(0, 32, bits, jnp.int32).reshape(2, 1, -1).T


def quantize_to_words(matrix: Float[Array, "columns depth"], quantization: Quantization) -> Quantized:
    """Rounds a matrix of whole steps. Its levels are `[columns, steps, words]`."""
    weight, bits = quantize(matrix, quantization), quantization.bits
    levels = weight.levels.astype(jnp.int32) & 255
    if bits == 4:
        levels = jnp.stack([levels & 15, levels >> 4], axis=-1).reshape(len(matrix), -1)
    pairs = levels[:, : weight.depth].reshape(len(matrix), weight.depth // STEP, 16 // bits, -1, 2)
    return dataclasses.replace(weight, levels=(pairs << shifts(bits)[None, None]).sum((2, 4), jnp.int32))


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
