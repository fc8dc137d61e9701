"""The C++ kernels, called inside the jitted step. A row's result does not depend on the other rows."""

import contextlib
import dataclasses
import mmap
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from specjax_kernels.blockwise import Reduce
from specjax_kernels.indices import with_int32_indices
from specjax_kernels.pages import Pool, Selection
from specjax_kernels.partial import Partial
from specjax_kernels.reference import Backend, Logsumexp, Queries, Scores
from specjax_kernels.rows import Rows

STREAMS = 4  # kStreams in matmul.h
STRIPS_IN_CACHE = 2
HUGE_PAGE = 2 << 20
# A word of weights holds one float32, two bfloat16 or four int8. Its dtype tells the kernel which.
WORDS = {1: np.dtype(np.float32), 2: np.dtype(np.uint32), 4: np.dtype(np.int32)}
PER_WORD = {word: count for count, word in WORDS.items()}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Strips:
    """A matrix cut into strips of a few columns."""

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


@dataclasses.dataclass(frozen=True)
class CpuBackend(Backend):
    strip: int  # columns, as suits the instruction set

    skips_dead_rows: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "cpu"

    def pack(self, matrix: Float[np.ndarray, "columns depth"]) -> Strips:
        columns, depth = matrix.shape
        padding = ((0, -columns % self.strip), (0, -depth % (STREAMS * 4 // matrix.itemsize)))
        padded = np.pad(matrix, padding) if np.any(padding) else np.ascontiguousarray(matrix)
        words = padded.view(WORDS[4 // matrix.itemsize])
        strips = words.reshape(len(words) // self.strip, self.strip, -1, STREAMS).transpose(3, 0, 2, 1)
        packed = host_memory(strips.shape, strips.dtype)
        for first in range(0, strips.shape[1], STRIPS_IN_CACHE):
            packed[:, first : first + STRIPS_IN_CACHE] = strips[:, first : first + STRIPS_IN_CACHE]
        return Strips(packed, columns, depth)

    def take(self, weight: Strips, ids: Int[Array, "*ids"]) -> Float[Array, "*ids depth"]:
        ids = ids.clip(0, weight.columns - 1)
        words = jnp.asarray(weight.words)[:, ids // self.strip, :, ids % self.strip].swapaxes(-1, -2)
        if words.dtype == jnp.uint32:
            words = lax.bitcast_convert_type(jnp.stack([words << 16, words >> 16 << 16], axis=-1), jnp.float32)
        if words.dtype == jnp.int32:
            words = lax.bitcast_convert_type(words, jnp.int8).astype(jnp.float32)
        return words.reshape(*ids.shape, -1)[..., : weight.depth]

    def matmul(
        self, x: Float[Array, "*rows depth"], weight: Strips, live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows columns"]:
        if x.shape[-1] != weight.depth or live.shape != x.shape[:-1]:  # The kernel trusts its shapes.
            raise TypeError(f"x {x.shape} and live {live.shape} do not fit a depth of {weight.depth}")
        _, strips, steps, _ = weight.words.shape
        depth = STREAMS * steps * PER_WORD[weight.words.dtype]
        rows = jnp.pad(x.reshape(-1, weight.depth), ((0, 0), (0, depth - weight.depth)))
        result = jax.ShapeDtypeStruct((len(rows), strips * self.strip), jnp.float32)
        out = kernel("matmul", result)(rows, weight.words, live.reshape(-1))
        return out[:, : weight.columns].reshape(*x.shape[:-1], -1)

    def swiglu(
        self, gate_up: Float[Array, "*rows both"], live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows size"]:
        result = jax.ShapeDtypeStruct((live.size, gate_up.shape[-1] // 2), jnp.float32)
        rows = gate_up.reshape(live.size, 2 * result.shape[1])
        return kernel("swiglu", result)(rows, live.reshape(-1)).reshape(*live.shape, -1)

    def row_sums(self, x: Float[Array, "*rows depth"]) -> Float[Array, "*rows 1"]:
        """Sums with the matmul kernel, since XLA orders a sum differently for different numbers of rows."""
        ones = jnp.ones((STREAMS, 1, -(-x.shape[-1] // STREAMS), self.strip), jnp.float32)
        return self.matmul(x, Strips(ones, 1, x.shape[-1]), jnp.ones(x.shape[:-1], jnp.bool_))

    def uninitialized(self, count: int, shape: tuple[int, ...], dtype: jnp.dtype) -> tuple[Array, ...]:
        return tuple(kernel("allocate", [jax.ShapeDtypeStruct(shape, dtype)] * count)())

    @with_int32_indices
    def _attend(
        self, q: Queries, pool: Pool, rows: Rows, selected: Selection | None, window: int | None
    ) -> Partial:
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (q.shape, q.shape[:-1])]
        lists = np.zeros((0, 0, 0), np.int32) if selected is None else selected
        return Partial(*over_rows(kernel("attention", results), q, pool, rows, window, lists))

    @with_int32_indices
    def _token_scores(
        self, q: Queries, pool: Pool, rows: Rows, logsumexp: Logsumexp, reduce: Reduce, window: int | None
    ) -> Scores:
        shape = rows.batch, pool.kv_heads, rows.table.shape[1] * pool.page_size
        call = kernel("scores", jax.ShapeDtypeStruct(shape, jnp.float32))
        return over_rows(call, q, pool, rows, window, logsumexp, largest=reduce is jnp.max)

    @with_int32_indices
    def top_positions(
        self,
        scores: Float[Array, "*rows context"],
        lengths: Int[Array, "*#rows"],
        counts: Int[Array, "*#rows"],
        size: int,
    ) -> Int[Array, "*rows size"]:
        flat, rows = scores.reshape(-1, scores.shape[-1]), scores.shape[:-1]
        call = kernel("top", jax.ShapeDtypeStruct((len(flat), size), jnp.int32))
        return call(flat, *(jnp.broadcast_to(each, rows).ravel() for each in (lengths, counts))).reshape(
            *rows, size
        )


def kernel(name: str, results: Any) -> Callable[..., Any]:
    """One of the handlers in handlers.cc. Under `vmap` it is called once for each element."""
    return jax.ffi.ffi_call(f"specjax_{name}", results, vmap_method="sequential")


def over_rows(
    call: Callable[..., Any], q: Queries, pool: Pool, rows: Rows, window: int | None, last: Any, **options: Any
) -> Any:
    """Calls a kernel with the arguments that attention and scoring share, and then its own `last` one.

    An empty array stands for one that is absent, and a window of 0 for none.
    """
    if pool.head_dim * pool.pages.dtype.itemsize % 4:
        raise ValueError(f"a head of {pool.head_dim} {pool.pages.dtype} is not a multiple of 4 bytes")
    scales = np.zeros(0, np.float32) if pool.scales is None else pool.scales
    offsets = np.zeros(0, np.int32) if rows.offsets is None else rows.offsets
    arrays = q, pool.pages, scales, rows.table, rows.lengths, rows.starts, rows.counts, offsets, last
    return call(*arrays, width=np.int64(rows.width), window=np.int64(window or 0), **options)
