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
from jaxtyping import Array, BFloat16, Bool, Float, Int

from specjax_kernels.experts import Tiles
from specjax_kernels.quantized import Prequantized, Quantization, Quantized, in_blocks, padded
from specjax_kernels.softmax import dot
from specjax_kernels.tiles import pad_to
from specjax_kernels.tpu.kernels import Ref
from specjax_kernels.words import (
    STEP,
    STRIP,
    dequantize_words,
    in_words,
    quantize_to_words,
    widen,
    widen_exactly,
)

# A program then takes 5 MiB of vector memory for its buffers, and 2 MiB for the widened block.
MOST_ROWS, MOST_COLUMNS, MOST_DEPTH = 256, 512, 2048


def equal_blocks(size: int, most: int, multiple: int) -> int:
    """The size of the fewest equal blocks that cover `size`, rounded up to a multiple."""
    return multiple * pl.cdiv(size, pl.cdiv(size, most) * multiple)


def transposed(weight: Quantized, blocks: int) -> Quantized:
    def move(leaf: Array) -> Array:
        own = 1 if math.prod(leaf.shape[1:]) == 1 else blocks  # int8 has one scale for them all.
        return leaf.reshape(len(leaf), own, -1).transpose(1, 2, 0)

    return jax.tree.map(move, weight)


def pack(weight: Quantized) -> Quantized:
    block = equal_blocks(weight.depth, MOST_DEPTH, STEP)
    return transposed(in_words(padded(weight, STRIP, block)), pl.cdiv(weight.depth, block))


def quantize(matrix: Float[Array, "columns depth"], quantization: Quantization) -> Quantized:
    block = equal_blocks(matrix.shape[1], MOST_DEPTH, math.lcm(STEP, quantization.group or 1))

    def laid_out(columns: Float[Array, "some depth"]) -> Quantized:
        return transposed(
            quantize_to_words(pad_to(columns, 1, block), quantization), pl.cdiv(matrix.shape[1], block)
        )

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
    depth, is_int8 = words * 32 // bits, weight.quantization.name == "int8"
    x = pad_to(pad_to(x.astype(jnp.bfloat16), 0, tile), 1, depth)
    given = dataclasses.replace(weight, scales=None) if is_int8 else weight  # type: ignore[arg-type]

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
    return (out * weight.scales[0] if is_int8 else out)[:rows, : weight.columns]


def grouped(
    x: Float[Array, "tiles size depth"],
    weight: Quantized,
    tiles: Tiles,
    count: int,
    interpret: pltpu.InterpretParams | bool,
) -> Float[Array, "tiles size columns"]:
    """As `matmul`, with each tile's own expert. `x` may hold the tiles several times over."""
    blocks, words, all_columns = weight.levels.shape
    columns, depth = all_columns // count, words * 32 // weight.quantization.bits
    width = max(each for each in range(STRIP, MOST_COLUMNS + 1, STRIP) if columns % each == 0)
    is_int8, tile_of = weight.quantization.name == "int8", jnp.arange(len(x)) % len(tiles.owners)
    given = dataclasses.replace(weight, scales=None) if is_int8 else weight  # type: ignore[arg-type]

    def experts_block(
        column: Array, tile: Array, block: Array, owners: Ref, used: Ref
    ) -> tuple[Array, int, Array]:
        """An unused tile asks for the block that is already there."""
        return jnp.where(used[tile] > 0, block, blocks - 1), 0, owners[tile] * (columns // width) + column

    def if_used(owners: Ref, used: Ref, x: Ref, weight: Quantized, out: Ref) -> None:
        pl.when(used[pl.program_id(1)] > 0)(functools.partial(add_block, x, weight, out, pl.program_id(2) == 0))

    spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(columns // width, len(x), blocks),
        in_specs=[
            pl.BlockSpec((None, tiles.size, depth), lambda column, tile, block, *_: (tile, 0, block)),
            jax.tree.map(lambda leaf: pl.BlockSpec((None, leaf.shape[1], width), experts_block), given),
        ],
        out_specs=pl.BlockSpec((None, tiles.size, width), lambda column, tile, *_: (tile, 0, column)),
    )
    out = pl.pallas_call(
        if_used,
        out_shape=jax.ShapeDtypeStruct((*x.shape[:2], columns), jnp.float32),
        grid_spec=spec,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary", "arbitrary")),
        interpret=interpret,
        name="specjax_experts",
    )(
        tiles.owners[tile_of],
        (tile_of < tiles.used).astype(jnp.int32),
        pad_to(x.astype(jnp.bfloat16), 2, depth),
        given,
    )
    return out * weight.scales.reshape(count, 1, -1)[tiles.owners] if is_int8 else out


def kernel(x: Ref, weight: Quantized, out: Ref) -> None:
    add_block(x, weight, out, pl.program_id(2) == 0)


def add_block(x: Ref, weight: Quantized, out: Ref, is_first: Bool[Array, ""]) -> None:
    bits, depth, width = weight.quantization.bits, x.shape[1], out.shape[1]

    def of_inputs(groups: Array) -> BFloat16[Array, "depth width"]:
        """Repeats each group's row in float32, whose rows are not packed in pairs."""
        rows = groups.astype(jnp.float32)[:, None]
        repeated = jnp.broadcast_to(rows, (len(groups), depth // len(groups), width))
        return repeated.reshape(depth, width).astype(jnp.bfloat16)

    @pl.when(is_first)
    def start() -> None:
        out[...] = jnp.zeros_like(out)

    words = weight.levels[...].reshape(depth // STEP, -1, width)
    shifted = jnp.concatenate([words >> shift for shift in range(0, 16, bits)], axis=1).reshape(-1, width)
    zeros = None if weight.zeros is None else of_inputs(weight.zeros[...].astype(jnp.int32))
    halves = functools.partial(pltpu.bitcast, ty=jnp.bfloat16)
    if isinstance(kind := weight.quantization, Prequantized):
        levels, total = widen_exactly(shifted, halves, kind, zeros), out[...]
        for index in range(depth // kind.group):
            inputs = slice(index * kind.group, (index + 1) * kind.group)
            total += dot(x[:, inputs], levels[inputs], 0) * weight.scales[index : index + 1]
        out[...] = total
    else:
        scales = None if weight.scales is None else of_inputs(weight.scales[...])
        out[...] += dot(x[...], widen(shifted, halves, scales, zeros), 0)
