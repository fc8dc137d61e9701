"""Matrices rounded to 4 or 8 bits: the value that holds one, and the rounding in plain XLA."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt8

LEAST_GROUP, MOST_GROUP = 32, 128  # The second holds only for `Prequantized`.
FLOAT32 = np.dtype(np.float32)
BLOCK_WEIGHTS = 2**22  # that are rounded at a time
# An int4 group tries these multiples of the scale that just covers it, and keeps the one with the least error.
SCALE_FACTORS = (1.0, 0.97, 0.94, 0.91, 1.03, 1.07, 1.12)


@dataclasses.dataclass(frozen=True)
class Quantization:
    """How a matrix is rounded. A weight stands for `scale * (level - zero)`.

    int8 has levels from -127 to 127, a zero of 0, and a float32 scale for each output. int4 has levels from 0
    to 15, and a bfloat16 scale for each `group` of an output's inputs. Its zero is 8, unless each group has
    its own.
    """

    bits: int
    group: int | None = None
    zero_points: bool = False

    def __post_init__(self) -> None:
        is_int8 = (self.bits, self.group, self.zero_points) == (8, None, False)
        if not (is_int8 or (self.bits == 4 and self.group and self.group > 0 and not self.group % LEAST_GROUP)):
            raise ValueError(f"{self} is neither plain int8, nor int4 in groups of a multiple of {LEAST_GROUP}")

    # These two let it stand where a dtype would.
    @property
    def name(self) -> str:
        return f"int{self.bits}"

    @property
    def itemsize(self) -> float:
        """The bytes for each weight, with its share of its group's scale and zero."""
        return self.bits / 8 + ((2 + self.zero_points) / self.group if self.group else 0)


@dataclasses.dataclass(frozen=True)
class Prequantized(Quantization):
    """A matrix that a checkpoint stores quantized, and that the kernels multiply by exactly.

    Its scales are float32, which holds those of every format. Levels of 8 bits are FP8 (E4M3), and also come in
    groups. Activations keep at least the precision of the model's `dtype`.
    """

    group: int = MOST_GROUP
    dtype: np.dtype = FLOAT32

    def __post_init__(self) -> None:
        has_levels = self.bits == 4 or (self.bits == 8 and not self.zero_points)
        if not has_levels or self.group % LEAST_GROUP or MOST_GROUP % self.group:
            raise ValueError(f"{self} is not int4 or FP8 in groups of 32, 64 or 128")

    @property
    def name(self) -> str:
        return "fp8" if self.bits == 8 else "int4"

    @property
    def itemsize(self) -> float:
        return self.bits / 8 + (4 + self.zero_points) / self.group


INT8, INT4 = Quantization(8), Quantization(4, LEAST_GROUP)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A rounded `[columns, depth]` matrix. The backend that made it chose the layout of its arrays.

    In the reference layout, `levels` is `[columns, depth]` for int8. For int4 it has two levels in each byte,
    the earlier in the low half, and is padded to whole groups. FP8 has its bits in uint8, padded likewise. The
    others are `[columns, groups]`.
    """

    levels: Any
    scales: Float[Array, "..."]
    zeros: UInt8[Array, "..."] | None
    quantization: Quantization = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})
    depth: int = dataclasses.field(metadata={"static": True})


def padded(weight: Quantized, columns: int, depth: int) -> Quantized:
    """Pads the arrays of a `Prequantized` matrix in the reference layout to multiples of these sizes.

    NumPy's arrays stay on the host.
    """
    kind, xp = weight.quantization, jnp if isinstance(weight.levels, jax.Array) else np
    assert isinstance(kind, Prequantized)
    groups = weight.scales.shape[1]

    def pad(leaf: Any) -> Any:
        padding = (0, -len(leaf) % columns), (0, -groups % (depth // kind.group) * (leaf.shape[1] // groups))
        return xp.pad(leaf, padding) if np.any(padding) else leaf

    return jax.tree.map(pad, weight)


def quantize(matrix: Float[Array, "columns depth"], quantization: Quantization) -> Quantized:
    """Rounds a matrix, into the reference layout. A weight that is not finite gives its group a NaN scale."""
    (columns, depth), group = matrix.shape, quantization.group or matrix.shape[1]
    groups = jnp.pad(matrix, ((0, 0), (0, -depth % group))).reshape(columns, -1, group).astype(jnp.float32)
    poison = (groups - groups).sum(-1, keepdims=True)
    if quantization.bits == 8:
        scales = abs(groups).max(-1, keepdims=True).clip(1e-30) / 127 + poison
        levels = jnp.round(groups / scales).astype(jnp.int8)
        return Quantized(levels[:, 0], scales[..., 0], None, quantization, columns, depth)

    low, high = groups.min(-1, keepdims=True).clip(max=0), groups.max(-1, keepdims=True).clip(0)
    # Without zero points the levels reach further below the zero, so the largest weight is put there.
    covering = (high - low) / 15 if quantization.zero_points else jnp.where(high > -low, high, low) / -8
    covering = jnp.where(abs(covering) < 1e-30, 1e-30, covering) + poison

    def rounded(factor: Float[Array, "..."] | float) -> tuple[Array, Array, Array]:
        scales = lax.reduce_precision(covering * factor, exponent_bits=8, mantissa_bits=7)
        zeros = jnp.round(-low / scales).clip(0, 15) if quantization.zero_points else jnp.full_like(scales, 8)
        return (jnp.round(groups / scales) + zeros).clip(0, 15), scales, zeros

    errors = [
        jnp.square(scales * (levels - zeros) - groups).sum(-1, keepdims=True)
        for levels, scales, zeros in map(rounded, SCALE_FACTORS)
    ]
    levels, scales, zeros = rounded(jnp.array(SCALE_FACTORS, jnp.float32)[jnp.stack(errors).argmin(0)])
    pairs = levels.astype(jnp.uint8).reshape(columns, -1, 2)
    return Quantized(
        pairs[..., 0] | pairs[..., 1] << 4,
        scales[..., 0].astype(jnp.bfloat16),
        zeros[..., 0].astype(jnp.uint8) if quantization.zero_points else None,
        quantization,
        columns,
        depth,
    )


def in_blocks(
    round_block: Callable[[Float[Array, "block depth"]], Quantized],
    matrix: Float[Array, "columns depth"],
    multiple: int = 1,
    axis: int = 0,
) -> Quantized:
    """Rounds a block of columns at a time, so that the float32 temporaries stay small.

    The columns are padded to a `multiple`, and the blocks' arrays are joined along `axis`.
    """
    columns, depth = matrix.shape
    total = columns + -columns % multiple
    block = min(total, multiple * max(1, BLOCK_WEIGHTS // (multiple * depth)))

    def add_block(index: Int[Array, ""], whole: Quantized) -> Quantized:
        start = jnp.minimum(index * block, total - block)  # The last block may overlap the one before.
        part = round_block(jnp.take(matrix, start + jnp.arange(block), axis=0, mode="clip"))

        def put(leaf: Array, own: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(leaf, own, start // (block // own.shape[axis]), axis)

        return jax.tree.map(put, whole, dataclasses.replace(part, columns=total))

    like = jax.eval_shape(round_block, jax.ShapeDtypeStruct((total, depth), matrix.dtype))
    whole = lax.fori_loop(0, -(-total // block), add_block, jax.tree.map(jnp.zeros_like, like))
    return dataclasses.replace(whole, columns=columns, depth=depth)


def scaled(
    levels: Int[Array, "*rows padded_depth"],
    scales: Float[Array, "*rows groups"],
    zeros: UInt8[Array, "*rows groups"] | None,
    like: Quantized,
) -> Float[Array, "*rows depth"]:
    """The weights that some rows of unpacked levels stand for."""
    if like.quantization.name == "fp8":
        levels = lax.bitcast_convert_type(levels, jnp.float8_e4m3fn)
    groups = levels.astype(jnp.float32).reshape(*scales.shape, -1)
    groups -= (
        (8 if like.quantization.bits == 4 else 0) if zeros is None else zeros[..., None].astype(jnp.float32)
    )
    return (groups * scales.astype(jnp.float32)[..., None]).reshape(levels.shape)[..., : like.depth]


def dequantize(weight: Quantized) -> Float[Array, "*rows depth"]:
    """The weights of a matrix in the reference layout. Its rows may have been gathered into any shape."""
    levels = weight.levels
    if weight.quantization.bits == 4:
        levels = jnp.stack([levels & 15, levels >> 4], axis=-1).reshape(*levels.shape[:-1], -1)
    return scaled(levels, weight.scales, weight.zeros, weight)
