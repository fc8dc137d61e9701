"""The Pallas Triton matmul for rounded weights. A program takes a tile of rows and a strip of columns.

Its levels are `[strips, steps, 128, words]`, so each step is one contiguous read. Its scales and zeros are
`[strips, groups, 128]`. The weights are the dot's left operand, which tensor cores take from registers, so they
are never stored once widened. Few rows then pad to 16, rather than to the 64 of that operand.
"""

import dataclasses
import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, BFloat16, Float, Int, Int32

from specjax_kernels.experts import Tiles
from specjax_kernels.gpu.kernels import Ref
from specjax_kernels.quantized import Prequantized, Quantization, Quantized, in_blocks, padded
from specjax_kernels.softmax import dot
from specjax_kernels.tiles import pad_to
from specjax_kernels.words import (
    STEP,
    STRIP,
    dequantize_words,
    in_words,
    quantize_to_words,
    widen,
    widen_exactly,
)

Index: TypeAlias = Int[Array, ""] | int

LEAST_STEPS = 4  # of a split, so that its partial result is small beside the weights that it reads


class Plan(NamedTuple):
    """The static sizes of one launch, on a grid of (tiles, strips, splits)."""

    rows: int
    tile: int  # rows
    splits: int  # of the depth
    warps: int
    stages: int

    @classmethod
    def of(
        cls, rows: int, weight: Quantized, cores: int, roomy: bool, tiles: int = 1, count: int = 1
    ) -> "Plan":
        """Splits the depth until every core has as many programs as it can hold at once.

        One program widens and multiplies in turn, so it takes several to keep a core's loads in flight.
        With `count` experts, each of so many `tiles` has these rows.
        """
        strips, steps = tiles * len(weight.levels) // count, weight.levels.shape[1]
        tile = min(max(16, pl.next_power_of_2(rows)), 128 if roomy else 64)
        on_a_core, warps, shared_kib = (1, 8, 160) if tile > 64 else (4 if tile == 16 else 2, 4, 96)
        splits = min(on_a_core * cores // (pl.cdiv(rows, tile) * strips), steps // LEAST_STEPS)
        step_bytes = STEP * (2 * tile + STRIP * weight.quantization.itemsize)
        return cls(tiles * rows, tile, max(1, splits), warps, min(4, int(shared_kib * 1024 // step_bytes)))


def in_strips(weight: Quantized) -> Quantized:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, STRIP, *leaf.shape[1:]).swapaxes(1, 2), weight)


def pack(weight: Quantized) -> Quantized:
    return in_strips(in_words(padded(weight, STRIP, STEP)))


def quantize(matrix: Float[Array, "columns depth"], quantization: Quantization) -> Quantized:
    def laid_out(block: Float[Array, "block depth"]) -> Quantized:
        return in_strips(quantize_to_words(pad_to(block, 1, STEP), quantization))

    return in_blocks(laid_out, matrix, multiple=STRIP)


def take(weight: Quantized, ids: Int[Array, " ids"]) -> Float[Array, "ids depth"]:
    rows = jax.tree.map(lambda leaf: leaf[ids // STRIP, :, ids % STRIP], weight)
    return jax.vmap(dequantize_words)(rows)


def matmul(
    plan: Plan, x: Float[Array, "rows depth"], weight: Quantized, interpret: bool
) -> Float[Array, "rows columns"]:
    """Each split writes its own result and XLA adds them, since atomic adds would come in any order."""
    x = pad_to(x.astype(jnp.bfloat16), 1, STEP)
    strips, is_int8 = len(weight.levels), weight.quantization.name == "int8"
    given = dataclasses.replace(weight, scales=None) if is_int8 else weight  # type: ignore[arg-type]

    def own_strip(leaf: Array) -> pl.BlockSpec:
        return pl.BlockSpec((1, *leaf.shape[1:]), lambda t, strip, s: (strip, *(0,) * (leaf.ndim - 1)))

    partials = pl.pallas_call(
        functools.partial(kernel, plan),
        out_shape=jax.ShapeDtypeStruct((plan.splits, len(x), strips * STRIP), jnp.float32),
        grid=(pl.cdiv(len(x), plan.tile), strips, plan.splits),
        in_specs=[pl.BlockSpec(), jax.tree.map(own_strip, given)],
        out_specs=pl.BlockSpec((None, plan.tile, STRIP), lambda tile, strip, split: (split, tile, strip)),
        compiler_params=triton.CompilerParams(num_warps=plan.warps, num_stages=plan.stages),
        interpret=interpret,
        name="specjax_matmul",
    )(x, given)
    out = partials.sum(0)
    return (out * weight.scales.reshape(1, -1) if is_int8 else out)[:, : weight.columns]


def grouped(
    plan: Plan,
    x: Float[Array, "tiles size depth"],
    weight: Quantized,
    tiles: Tiles,
    count: int,
    interpret: bool,
) -> Float[Array, "tiles size columns"]:
    """As `matmul`, with each tile's own expert. `x` may hold the tiles several times over."""
    rows, strips = pad_to(x.astype(jnp.bfloat16).reshape(plan.rows, -1), 1, STEP), len(weight.levels) // count
    is_int8 = weight.quantization.name == "int8"
    given = dataclasses.replace(weight, scales=None) if is_int8 else weight  # type: ignore[arg-type]
    tile_of = jnp.arange(plan.rows // plan.tile) * plan.tile // tiles.size % len(tiles.owners)
    owners = jnp.where(tile_of < tiles.used, tiles.owners[tile_of], -1)

    def own_expert(x: Ref, owners: Ref, weight: Quantized, out: Ref) -> None:
        owner = owners[pl.program_id(0)]
        strip = jnp.maximum(owner, 0) * strips + pl.program_id(1)
        kernel(plan, x, weight, out, strip, (owner >= 0).astype(jnp.int32))

    partials = pl.pallas_call(
        own_expert,
        out_shape=jax.ShapeDtypeStruct((plan.splits, plan.rows, strips * STRIP), jnp.float32),
        grid=(len(owners), strips, plan.splits),
        out_specs=pl.BlockSpec((None, plan.tile, STRIP), lambda tile, strip, split: (split, tile, strip)),
        compiler_params=triton.CompilerParams(num_warps=plan.warps, num_stages=plan.stages),
        interpret=interpret,
        name="specjax_experts",
    )(rows, owners, given)
    out = partials.sum(0).reshape(*x.shape[:2], -1)
    return out * weight.scales.reshape(count, 1, -1)[tiles.owners] if is_int8 else out


def halves(words: Int32[Array, "strip planes words"]) -> BFloat16[Array, "strip planes inputs"]:
    """Triton cannot bitcast to another width. This compiles to nothing, as a pair shares a register."""
    pairs = jnp.concatenate([half.astype(jnp.int16)[..., None] for half in (words, words >> 16)], axis=-1)
    return lax.bitcast_convert_type(pairs, jnp.bfloat16).reshape(*words.shape[:2], -1)


def group_product(
    x: Ref, rows: Int[Array, " tile"], weight: Quantized, strip: Index, step: Index, first: int
) -> Float[Array, "strip tile"]:
    """Multiplies by the group that begins at input `first` of a step. It is several planes, or part of one."""
    kind = weight.quantization
    assert isinstance(kind, Prequantized)
    plane, index = STEP * kind.bits // 16, step * (STEP // kind.group) + first // kind.group
    words = weight.levels[strip, step, :, pl.ds(first % plane // 2, min(kind.group, plane) // 2)]
    planes = first // plane + jnp.arange(max(1, kind.group // plane))
    zeros = None if weight.zeros is None else weight.zeros[strip, index].astype(jnp.bfloat16)[:, None, None]
    levels = widen_exactly(words[:, None] >> kind.bits * planes[None, :, None], halves, kind, zeros)
    inputs = x[rows, pl.ds(step * STEP + first, kind.group)]
    return dot(levels.reshape(STRIP, kind.group), inputs, 1) * weight.scales[strip, index][:, None]


def kernel(plan: Plan, x: Ref, weight: Quantized, out: Ref, strip: Index = 0, is_used: Index = 1) -> None:
    bits, group, steps = weight.quantization.bits, weight.quantization.group, weight.levels.shape[1]
    planes, own = jnp.arange(16 // bits), pl.program_id(0) * plan.tile + jnp.arange(plan.tile)
    rows = jnp.minimum(own, plan.rows - 1)  # Padding `x` to whole tiles would take a launch.

    def of_planes(ref: Ref | None, step: Int[Array, ""]) -> BFloat16[Array, "strip planes 1"] | None:
        if ref is None or group is None:
            return None
        groups = lax.div(step * STEP + planes * (STEP // len(planes)), jnp.int32(group))
        return ref[strip, groups, :].T.astype(jnp.bfloat16)[..., None]

    def add_step(step: Int[Array, ""], total: Float[Array, "strip tile"]) -> Array:
        if isinstance(weight.quantization, Prequantized):
            return sum(
                (group_product(x, rows, weight, strip, step, first) for first in range(0, STEP, group or STEP)),
                total,
            )
        shifted = weight.levels[strip, step][:, None] >> bits * planes[None, :, None]
        weights = widen(shifted, halves, of_planes(weight.scales, step), of_planes(weight.zeros, step))
        return total + dot(weights.reshape(STRIP, STEP), x[rows, pl.ds(step * STEP, STEP)], 1)

    first, end = (lax.div((pl.program_id(2) + each) * steps, jnp.int32(plan.splits)) for each in (0, 1))
    total = lax.fori_loop(first, end * is_used, add_step, jnp.zeros((STRIP, plan.tile), jnp.float32))
    triton.store(out, total.T, mask=own[:, None] < plan.rows)
