"""The Pallas Triton kernel that finds the highest scores. A program takes one row, as far as its own length.

In XLA the same search would be a launch for each bit, and following the length would be a wait on the host.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from specjax_kernels.gpu.kernels import Ref
from specjax_kernels.tiles import ceil_div
from specjax_kernels.top import Threshold, ordered_bits

MOST_SCORES = 2048  # in a block


def top_positions(
    scores: Float[Array, "rows context"],
    lengths: Int[Array, " rows"],
    counts: Int[Array, " rows"],
    size: int,
    interpret: bool,
) -> Int[Array, "rows size"]:
    rows, context = scores.shape

    def own_row(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, width), lambda row: (row, 0))

    return pl.pallas_call(
        functools.partial(kernel, min(MOST_SCORES, pl.next_power_of_2(context))),
        out_shape=jax.ShapeDtypeStruct((rows, size), jnp.int32),
        grid=(rows,),
        in_specs=[own_row(context), pl.BlockSpec(), pl.BlockSpec()],
        out_specs=own_row(size),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="specjax_top",
    )(scores, lengths, counts)


def kernel(block: int, scores: Ref, lengths: Ref, counts: Ref, out: Ref) -> None:
    length, count, (size,) = lengths[pl.program_id(0)], counts[pl.program_id(0)], out.shape
    blocks = ceil_div(length, block)

    def load(index: Int[Array, ""]) -> tuple[Array, Array]:
        positions = index * block + jnp.arange(block)
        live = positions < length
        return positions, ordered_bits(triton.load(scores.at[positions], mask=live, other=0.0), live)

    def count_above(least: Int[Array, ""]) -> Array:
        def add(index: Int[Array, ""], so_far: Array) -> Array:
            return so_far + (load(index)[1] > least).astype(jnp.int32)

        return lax.fori_loop(0, blocks, add, jnp.zeros(block, jnp.int32)).sum()

    def store_kept(index: Int[Array, ""], so_far: tuple[Threshold, Array]) -> tuple[Threshold, Array]:
        (threshold, stored), (positions, bits) = so_far, load(index)
        kept = threshold.keeps(bits)
        places = stored + jnp.cumsum(kept.astype(jnp.int32)) - 1
        triton.store(out.at[jnp.where(kept, places, size)], positions, mask=kept)
        return threshold._replace(ties=threshold.ties - (bits == threshold.bits).sum()), stored + kept.sum()

    lax.fori_loop(0, blocks, store_kept, (Threshold.find(count_above, count), jnp.int32(0)))

    @pl.loop(0, ceil_div(size - count, block))
    def store_padding(index: Int[Array, ""]) -> None:
        places = count + index * block + jnp.arange(block)
        triton.store(out.at[places], jnp.full(block, -1), mask=places < size)
