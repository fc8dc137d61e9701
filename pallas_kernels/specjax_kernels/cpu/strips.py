"""The layout of weights on a CPU: strips of a few columns, whose depth is dealt to one stream or several."""

import contextlib
import dataclasses
import mmap

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from specjax_kernels.quantized import LEAST_GROUP, Prequantized, Quantization, Quantized, padded, scaled

STRIPS_IN_CACHE = 2
HUGE_PAGE = 2 << 20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Strips:
    """A matrix that is not rounded. A step has a word for each column: one float32, or two bfloat16.

    The array has the matrix's own dtype, so that arithmetic on it is arithmetic on the weights.
    """

    words: Float[Array | np.ndarray, "streams strips steps values"]
    columns: int = dataclasses.field(metadata={"static": True})
    depth: int = dataclasses.field(metadata={"static": True})


def host_memory(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that JAX adopts without a copy, on huge pages where the system has them."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % HUGE_PAGE
    if hasattr(mmap, "MADV_HUGEPAGE") and size >= HUGE_PAGE:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return np.ndarray(shape, dtype, memory, start)


def pack(matrix: Float[Array | np.ndarray, "columns depth"], strip: int, streams: int) -> Strips:
    (columns, depth), per_word = matrix.shape, 4 // matrix.dtype.itemsize
    padding = ((0, -columns % strip), (0, -depth % (streams * per_word)))
    if isinstance(matrix, jax.Array):
        tiles = jnp.pad(matrix, padding).reshape(-(-columns // strip), strip, -1, streams, per_word)
        return Strips(lax.collapse(tiles.transpose(3, 0, 2, 1, 4), 3), columns, depth)
    whole = np.pad(matrix, padding) if np.any(padding) else np.ascontiguousarray(matrix)
    words = whole.view(np.uint32)
    strips = words.reshape(len(words) // strip, strip, -1, streams).transpose(3, 0, 2, 1)
    packed = host_memory(strips.shape, strips.dtype)
    for first in range(0, strips.shape[1], STRIPS_IN_CACHE):
        packed[:, first : first + STRIPS_IN_CACHE] = strips[:, first : first + STRIPS_IN_CACHE]
    return Strips(packed.view(matrix.dtype), columns, depth)


def pack_quantized(weight: Quantized, strip: int, streams: int) -> Quantized:
    """Lays out a `Prequantized` matrix as `quantized_shapes` describes."""
    weight = padded(weight, strip, weight.quantization.group or LEAST_GROUP)
    scales, zeros = jax.tree.map(
        lambda leaf: leaf.reshape(-1, strip, leaf.shape[1]).swapaxes(1, 2).copy(), (weight.scales, weight.zeros)
    )
    levels = pack(weight.levels.view(np.uint32), strip, streams).words
    return dataclasses.replace(weight, levels=levels, scales=scales, zeros=zeros)


def check_layout(weight: Strips | Quantized, strip: int) -> None:
    """The kernels read raw words, so a matrix that was cast after it was packed must not reach them."""
    words = words_of(weight)
    if isinstance(weight, Strips):
        is_readable = words.dtype in (jnp.float32, jnp.bfloat16)
    else:
        scales = jnp.uint16 if has_short_scales(weight.quantization) else jnp.float32
        is_readable = (words.dtype, weight.scales.dtype) == (jnp.uint32, scales)
    if not is_readable or words.shape[-1] * words.dtype.itemsize != 4 * strip:
        raise TypeError("a matrix was cast to another dtype after it was packed; cast it before it is loaded")


def has_short_scales(quantization: Quantization) -> bool:
    """Whether its scales are bfloat16, which are kept as their bits."""
    return quantization.bits == 4 and not isinstance(quantization, Prequantized)


def quantized_shapes(weight: Strips, quantization: Quantization) -> Quantized:
    """Describes a rounded matrix. Its levels lie in words, as any strips' do.

    Its scales and zeros are `[strips, groups, strip]`.
    """
    (streams, strips, _, values), group = weight.words.shape, quantization.group
    strip = values * weight.words.dtype.itemsize // 4
    depth = weight.depth + -weight.depth % (group or LEAST_GROUP)
    words = streams, strips, depth * quantization.bits // (32 * streams), strip
    groups = strips, depth // group if group else 1, strip
    return Quantized(
        jax.ShapeDtypeStruct(words, jnp.uint32),
        jax.ShapeDtypeStruct(groups, jnp.uint16 if group else jnp.float32),  # type: ignore[arg-type]
        jax.ShapeDtypeStruct(groups, jnp.uint8) if quantization.zero_points else None,  # type: ignore[arg-type]
        quantization,
        weight.columns,
        weight.depth,
    )


def words_of(weight: Strips | Quantized) -> Array | np.ndarray:
    return weight.words if isinstance(weight, Strips) else weight.levels


def unpack(
    weight: Strips | Quantized, ids: Int[Array, "*ids"], words: UInt32[Array, "*ids words"]
) -> Float[Array, "*ids depth"]:
    """Returns the weights that the words of the columns `ids` stand for."""
    if isinstance(weight, Strips):
        if weight.words.dtype == jnp.bfloat16:
            words = jnp.stack([words << 16, words >> 16 << 16], axis=-1)
        return lax.bitcast_convert_type(words, jnp.float32).reshape(*ids.shape, -1)[..., : weight.depth]

    strips, within = jnp.divmod(ids, weight.levels.shape[-1])
    scales, zeros = jax.tree.map(lambda each: each[strips, :, within], (weight.scales, weight.zeros))
    if weight.quantization.bits == 8:
        levels = lax.bitcast_convert_type(words, jnp.int8)
    else:
        levels = jnp.stack([words >> shift & 15 for shift in range(0, 32, 4)], axis=-1)
    if has_short_scales(weight.quantization):
        scales = lax.bitcast_convert_type(scales, jnp.bfloat16)
    return scaled(levels.reshape(*ids.shape, -1), scales, zeros, weight)
