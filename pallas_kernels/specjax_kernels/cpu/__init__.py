"""The C++ kernels, called inside the jitted step. A row's result does not depend on the other rows."""

import contextlib
import dataclasses
import mmap
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from specjax_kernels.pages import Pool, Rows
from specjax_kernels.partial import Partial
from specjax_kernels.reference import Backend

PANEL = 16  # kPanel in tile.h
HUGE_PAGE = 2 << 20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Panels:
    """A matrix cut into panels of 16 columns. A word is a float32, or a uint32 holding two bfloat16."""

    words: Shaped[Array | np.ndarray, "panels steps 16"]
    columns: int = dataclasses.field(metadata={"static": True})
    depth: int = dataclasses.field(metadata={"static": True})


def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that JAX adopts without a copy, on huge pages where the system has them."""
    size = int(np.prod(shape)) * dtype.itemsize
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % HUGE_PAGE
    if hasattr(mmap, "MADV_HUGEPAGE") and size >= HUGE_PAGE:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return np.ndarray(shape, dtype, memory, start)


@dataclasses.dataclass(frozen=True)
class CpuBackend(Backend):
    name: ClassVar[str] = "cpu"

    def pack(self, matrix: Float[np.ndarray, "columns depth"]) -> Panels:
        columns, depth = matrix.shape
        padding = ((0, -columns % PANEL), (0, depth % (4 // matrix.itemsize)))
        padded = np.pad(matrix, padding) if np.any(padding) else np.ascontiguousarray(matrix)
        words = padded.view(np.float32 if matrix.dtype == np.float32 else np.uint32)
        panels = words.reshape(-1, PANEL, words.shape[1]).swapaxes(1, 2)
        packed = allocate(panels.shape, panels.dtype)
        packed[...] = panels
        return Panels(packed, columns, depth)

    def take(self, weight: Panels, ids: Int[Array, "*ids"]) -> Float[Array, "*ids depth"]:
        ids = ids.clip(0, weight.columns - 1)
        words = jnp.asarray(weight.words)[ids // PANEL, :, ids % PANEL]
        if words.dtype == jnp.float32:
            return words
        halves = jnp.stack([words << 16, words >> 16 << 16], axis=-1).reshape(*ids.shape, -1)
        return lax.bitcast_convert_type(halves, jnp.float32)[..., : weight.depth]

    def matmul(
        self, x: Float[Array, "*rows depth"], weight: Panels, live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows columns"]:
        if x.shape[-1] != weight.depth or live.shape != x.shape[:-1]:  # The kernel trusts its shapes.
            raise TypeError(f"x {x.shape} and live {live.shape} do not fit a depth of {weight.depth}")
        rows = x.reshape(-1, weight.depth)
        if weight.words.dtype != jnp.float32 and weight.depth % 2:
            rows = jnp.pad(rows, ((0, 0), (0, 1)))
        result = jax.ShapeDtypeStruct((len(rows), len(weight.words) * PANEL), jnp.float32)
        out = jax.ffi.ffi_call("specjax_matmul", result)(rows, weight.words, live.reshape(-1))
        return out[:, : weight.columns].reshape(*x.shape[:-1], -1)

    def attend(self, q: Float[Array, "batch width heads dim"], pool: Pool, rows: Rows) -> Partial:
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (q.shape, q.shape[:-1])]
        return Partial(*jax.ffi.ffi_call("specjax_attention", results)(q, pool, *rows))
