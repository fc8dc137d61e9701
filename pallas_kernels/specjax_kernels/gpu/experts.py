"""The Pallas Triton grouped matmul. A program multiplies a tile of rows by a strip of its expert's columns."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from specjax_kernels.experts import Tiles
from specjax_kernels.gpu.kernels import Ref
from specjax_kernels.softmax import dot

STRIP = 64  # columns; narrow, so that the few tiles of a decode step still fill the cores
STEP_BYTES, LEAST_STEP = 256, 16  # of the depth


def can_multiply(weight: Array) -> bool:
    """Triton's blocks are powers of two, and its offsets have 32 bits."""
    return weight.shape[1] % LEAST_STEP == 0 and weight.size < 2**31


def matmul(
    x: Float[Array, "tiles size depth"],
    weight: Float[Array, "all depth"],
    tiles: Tiles,
    count: int,
    interpret: bool,
) -> Float[Array, "tiles size columns"]:
    columns, depth = len(weight) // count, weight.shape[1]
    return pl.pallas_call(
        functools.partial(kernel, columns, math.gcd(depth, STEP_BYTES // weight.dtype.itemsize)),
        out_shape=jax.ShapeDtypeStruct((*x.shape[:2], columns), jnp.float32),
        grid=(columns // STRIP, len(x)),
        in_specs=[*[pl.BlockSpec()] * 3, pl.BlockSpec((None, tiles.size, depth), lambda _, tile: (tile, 0, 0))],
        out_specs=pl.BlockSpec((None, tiles.size, STRIP), lambda strip, tile: (tile, 0, strip)),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=3 if tiles.size <= 64 else 2),
        interpret=interpret,
        name="specjax_experts",
    )(tiles.owners, tiles.used[None], weight, x.astype(weight.dtype))


def kernel(columns: int, step: int, owners: Ref, used: Ref, weight: Ref, x: Ref, out: Ref) -> None:
    tile = pl.program_id(1)
    strip = pl.ds(owners[tile] * columns + pl.program_id(0) * STRIP, STRIP)

    def add_step(index: Int[Array, ""], total: Float[Array, "size strip"]) -> Array:
        inputs = pl.ds(index * step, step)
        return total + dot(x[:, inputs], weight[strip, inputs], 1)

    steps = (tile < used[0]).astype(jnp.int32) * (x.shape[1] // step)
    out[...] = lax.fori_loop(0, steps, add_step, jnp.zeros(out.shape, jnp.float32))
