"""The layout of weights on a CPU: strips of a few columns, whose depth is dealt to one stream or several."""

import contextlib
import dataclasses
import mmap

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from specjax_kernels.quantized import LEAST_GROUP, Quantization, Quantized, scaled

STRIPS_IN_CACHE = 2
HUGE_PAGE = 2 << 20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Strips:
    """A matrix that is not rounded. A word is a float32, or a uint32 that holds two bfloat16."""

    words: Shaped[Array | np.ndarray, "streams strips steps strip"]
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


def pack(matrix: Float[np.ndarray, "columns depth"], strip: int, streams: int) -> Strips:
    columns, depth = matrix.shape
    padding = ((0, -columns % strip), (0, -depth % (streams * 4 // matrix.itemsize)))
    padded = np.pad(matrix, padding) if np.any(padding) else np.ascontiguousarray(matrix)
    words = padded.view({4: np.float32, 2: np.uint32}[matrix.itemsize])
    strips = words.reshape(len(words) // strip, strip, -1, streams).transpose(3, 0, 2, 1)
    packed = host_memory(strips.shape, strips.dtype)
    for first in range(0, strips.shape[1], STRIPS_IN_CACHE):
        packed[:, first : first + STRIPS_IN_CACHE] = strips[:, first : first + STRIPS_IN_CACHE]
    return Strips(packed, columns, depth)


def quantized_shapes(weight: Strips, quantization: Quantization) -> Quantized:
    """Describes a rounded matrix. Its levels lie in words, as any strips' do.

    Its scales and zeros are `[strips, groups, strip]`.
    """
    (streams, strips, _, strip), group = weight.words.shape, quantization.group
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


def take(weight: Strips | Quantized, ids: Int[Array, "*ids"]) -> Float[Array, "*ids depth"]:
    words = jnp.asarray(weight.words if isinstance(weight, Strips) else weight.levels)
    strips, within = jnp.divmod(ids.clip(0, weight.columns - 1), words.shape[-1])
    words = words[:, strips, :, within].swapaxes(-1, -2).reshape(*ids.shape, -1)
    if isinstance(weight, Strips):
        if words.dtype == jnp.uint32:
            words = lax.bitcast_convert_type(jnp.stack([words << 16, words >> 16 << 16], axis=-1), jnp.float32)
        return words.reshape(*ids.shape, -1)[..., : weight.depth]

    scales, zeros = jax.tree.map(lambda each: each[strips, :, within], (weight.scales, weight.zeros))
    if weight.quantization.bits == 8:
        levels = lax.bitcast_convert_type(words, jnp.int8)
    else:
        levels = jnp.stack([words >> shift & 15 for shift in range(0, 32, 4)], axis=-1)
        scales = lax.bitcast_convert_type(scales, jnp.bfloat16)
    return scaled(levels.reshape(*ids.shape, -1), scales, zeros, weight)
