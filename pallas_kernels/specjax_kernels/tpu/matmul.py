"""The Pallas TPU matmul for rounded weights. It widens one block at a time, in vector memory.

The depth is cut into equal blocks. Levels are `[blocks, words, columns]`, and scales and zeros are
`[blocks, groups, columns]`. With the columns along the lanes, a group's scale is one row to broadcast.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, BFloat16, Float, Int

from specjax_kernels.quantized import Quantization, Quantized, in_blocks
from specjax_kernels.softmax import dot
from specjax_kernels.tiles import pad_to
from specjax_kernels.tpu.kernels import Ref
from specjax_kernels.words import STEP, STRIP, dequantize_words, quantize_to_words, widen

# A program then takes 5 MiB of vector memory for its buffers, and 2 MiB for the widened block.
MOST_ROWS, MOST_COLUMNS, MOST_DEPTH = 256, 512, 2048


def equal_blocks(size: int, most: int, multiple: int) -> int:
    """The size of the fewest equal blocks that cover `size`, rounded up to a multiple."""
    return multiple * pl.cdiv(size, pl.cdiv(size, most) * multiple)


def quantize(matrix: Float[Array, "columns depth"], quantization: Quantization) -> Quantized:
    block = equal_blocks(matrix.shape[1], MOST_DEPTH, math.lcm(STEP, quantization.group or 1))

    def transposed(leaf: Array) -> Array:
        blocks = 1 if leaf[0].size == 1 else pl.cdiv(matrix.shape[1], block)  # int8 has one scale for them all.
        return leaf.reshape(len(leaf), blocks, -1).transpose(1, 2, 0)

    def laid_out(columns: Float[Array, "some depth"]) -> Quantized:
        return jax.tree.map(transposed, quantize_to_words(pad_to(columns, 1, block), quantization))

    return in_blocks(laid_out, matrix, multiple=STRIP, axis=2)


def take(weight: Quantized, ids: Int[Array, " ids"]) -> Float[Array, "ids depth"]:
    """Reads a whole strip for each id, since XLA may transpose all of an array to gather along its lanes."""

    def column(index: Int[Array, ""], leaf: Array) -> Array:
        strip = lax.dynamic_slice_in_dim(leaf, index // STRIP * STRIP, STRIP, axis=2)
        return jnp.where(jnp.arange(STRIP)[None, None] == index % STRIP, strip, 0).sum(2)

    rows = lax.map(lambda index: jax.tree.map(functools.partial(column, index), weight), ids)
    return jax.vmap(dequantize_words)(rows)


def matmul(
    x: Float[Array, "rows depth"], weight: Quantized, interpret: pltpu.InterpretParams | bool
) -> Float[Array, "rows columns"]:
    (blocks, words, columns), rows, bits = weight.levels.shape, len(x), weight.quantization.bits
    tile, width = equal_blocks(rows, MOST_ROWS, 16), equal_blocks(columns, MOST_COLUMNS, STRIP)
    depth = words * 32 // bits
    x = pad_to(pad_to(x.astype(jnp.bfloat16), 0, tile), 1, depth)
    given = dataclasses.replace(weight, scales=None) if bits == 8 else weight  # type: ignore[arg-type]

    def own_block(leaf: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, leaf.shape[1], width), lambda column, row, block: (block, 0, column))

    out = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((len(x), columns), jnp.float32),
        grid=(pl.cdiv(columns, width), len(x) // tile, blocks),
        in_specs=[
            pl.BlockSpec((tile, depth), lambda column, row, block: (row, block)),
            jax.tree.map(own_block, given),
        ],
        out_specs=pl.BlockSpec((tile, width), lambda column, row, block: (row, column)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name="specjax_matmul",
    )(x, given)
    return (out * weight.scales[0] if bits == 8 else out)[:rows, : weight.columns]


def kernel(x: Ref, weight: Quantized, out: Ref) -> None:
    bits, depth, width = weight.quantization.bits, x.shape[1], out.shape[1]

    def of_inputs(groups: Array) -> BFloat16[Array, "depth width"]:
        """Repeats each group's row in float32, whose rows are not packed in pairs."""
        rows = groups.astype(jnp.float32)[:, None]
        repeated = jnp.broadcast_to(rows, (len(groups), depth // len(groups), width))
        return repeated.reshape(depth, width).astype(jnp.bfloat16)

    @pl.when(pl.program_id(2) == 0)
    def start() -> None:
        out[...] = jnp.zeros_like(out)

    words = weight.levels[...].reshape(depth // STEP, -1, width)
    shifted = jnp.concatenate([words >> shift for shift in range(0, 16, bits)], axis=1).reshape(-1, width)
    scales = None if weight.scales is None else of_inputs(weight.scales[...])
    zeros = None if weight.zeros is None else of_inputs(weight.zeros[...].astype(jnp.int32))
    out[...] += dot(x[...], widen(shifted, lambda pairs: pltpu.bitcast(pairs, jnp.bfloat16), scales, zeros), 0)
