"""The C++ kernels, called inside the jitted step. A row's result does not depend on the other rows."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels.blockwise import Reduce
from specjax_kernels.cpu import strips
from specjax_kernels.cpu.strips import Strips
from specjax_kernels.indices import with_int32_indices
from specjax_kernels.pages import Pool, Selection
from specjax_kernels.partial import Partial, Running, Scoring
from specjax_kernels.quantized import SCALE_FACTORS, Quantization, Quantized
from specjax_kernels.reference import Backend, Logsumexp, Queries, RmsNorm, Scores, check_arguments
from specjax_kernels.rows import Rows

POOLED = 8  # the one size of block, besides 1, whose scores the attention kernel sums itself


@dataclasses.dataclass(frozen=True)
class CpuBackend(Backend):
    strip: int  # columns, as suits the instruction set
    streams: int  # that a strip is read in, as suits the processor
    integer_dots: bool = False  # whether inputs are rounded to int8, in groups of 32, to meet rounded weights

    skips_dead_rows: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "cpu"

    def for_drafts(self) -> "CpuBackend":
        return dataclasses.replace(self, integer_dots=True)

    def pack(self, matrix: Float[Array | np.ndarray, "columns depth"]) -> Strips:
        return strips.pack(matrix, self.strip, self.streams)

    def pack_quantized(self, weight: Quantized) -> Quantized:
        return strips.pack_quantized(weight, self.strip, self.streams)

    def quantize(self, weight: Strips, quantization: Quantization) -> Quantized:
        strips.check_layout(weight, self.strip)
        like = strips.quantized_shapes(weight, quantization)
        call = kernel("quantize", [like.levels, like.scales, like.zeros or absent(3, np.uint8)])
        levels, scales, zeros = call(weight.words, np.array(SCALE_FACTORS, np.float32))
        return dataclasses.replace(like, levels=levels, scales=scales, zeros=like.zeros and zeros)

    def take(self, weight: Strips | Quantized, ids: Int[Array, "*ids"]) -> Float[Array, "*ids depth"]:
        strips.check_layout(weight, self.strip)
        ids, words = ids.clip(0, weight.columns - 1).astype(jnp.int32), strips.words_of(weight)
        call = kernel("take", jax.ShapeDtypeStruct((ids.size, self.streams * words.shape[2]), jnp.uint32))
        return strips.unpack(weight, ids, call(words, ids.ravel()).reshape(*ids.shape, -1))

    def matmul(
        self, x: Float[Array, "*rows depth"], weight: Strips | Quantized, live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows columns"]:
        return self.linear(x, weight, live)

    def linear(
        self,
        x: Float[Array, "*rows inputs"],
        weight: Strips | Quantized,
        live: Bool[Array, "*rows"],
        *,
        norm: RmsNorm | None = None,
        gated: bool = False,
        bias: Float[Array, " columns"] | None = None,
        residual: Float[Array, "*rows columns"] | None = None,
    ) -> Float[Array, "*rows columns"]:
        # The kernel trusts its shapes, so each argument is reshaped to the one that it must have.
        strips.check_layout(weight, self.strip)
        rows, columns, depth = live.size, weight.columns, weight.depth
        if x.shape != (*live.shape, depth * (1 + gated)):
            raise TypeError(f"x {x.shape} and live {live.shape} do not fit a depth of {depth}")
        out = kernel("linear", jax.ShapeDtypeStruct((rows, columns), jnp.float32))(
            x.reshape(rows, x.shape[-1]),
            *buffers_of(weight),
            live.reshape(rows),
            absent(1) if norm is None else norm.scale.reshape(depth).astype(np.float32),
            absent(1) if bias is None else bias.reshape(columns).astype(np.float32),
            absent(2) if residual is None else residual.reshape(rows, columns),
            eps=np.float32(0 if norm is None else norm.eps),
            gated=gated,
            integer_dots=self.integer_dots,
            levels=levels_of(weight),
        )
        return out.reshape(*live.shape, columns)

    def grouped_linear(
        self,
        x: Float[Array, "rows inputs"],
        weight: Strips | Quantized,
        experts: Int[Array, " rows"],
        count: int,
        columns: int,
        gated: bool = False,
    ) -> Float[Array, "rows columns"]:
        strips.check_layout(weight, self.strip)
        is_whole = weight.columns % (count * self.strip) == 0 and columns * count <= weight.columns
        if x.shape != (len(experts), weight.depth * (1 + gated)) or not is_whole:
            raise TypeError(f"x {x.shape} does not fit {count} experts in {weight.columns} by {weight.depth}")
        call = kernel("experts", jax.ShapeDtypeStruct((len(x), columns), jnp.float32))
        options = {"count": np.int64(count), "gated": gated, "integer_dots": self.integer_dots}
        return call(x, *buffers_of(weight), experts.astype(jnp.int32), levels=levels_of(weight), **options)

    def row_sums(self, x: Float[Array, "*rows depth"]) -> Float[Array, "*rows 1"]:
        """Sums with the matmul kernel, since XLA orders a sum differently for different numbers of rows."""
        ones = jnp.ones((self.streams, 1, -(-x.shape[-1] // self.streams), self.strip), jnp.float32)
        return self.matmul(x, Strips(ones, 1, x.shape[-1]), jnp.ones(x.shape[:-1], jnp.bool_))

    @with_int32_indices
    def write(
        self,
        pool: Pool,
        keys: Float[Array, "tokens kv_heads dim"],
        values: Float[Array, "tokens kv_heads dim"],
        rows: Rows,
    ) -> Pool:
        check_arguments(keys, pool, rows, None, None)
        shape = len(keys), pool.kv_heads, pool.head_dim
        leaves = jax.tree.leaves(pool)
        call = kernel("write", leaves, input_output_aliases={1 + at: at for at in range(len(leaves))})
        return Pool(*over_rows(call, keys.reshape(shape), pool, rows, None, values.reshape(shape)))

    def zeros(self, live: Bool[Array, " rows"], shape: tuple[int, ...]) -> Float[Array, "rows *shape"]:
        if jax.debug_nans.value:
            return super().zeros(live, shape)
        return kernel("zeros", jax.ShapeDtypeStruct((len(live), *shape), jnp.float32))(live)

    def uninitialized(self, count: int, shape: tuple[int, ...], dtype: jnp.dtype) -> tuple[Array, ...]:
        return tuple(kernel("allocate", [jax.ShapeDtypeStruct(shape, dtype)] * count)())

    @with_int32_indices
    def _attend(
        self, q: Queries, pool: Pool, rows: Rows, selected: Selection | None, window: int | None
    ) -> Partial:
        return attention(q, pool, rows, selected, window, None)[0]

    @with_int32_indices
    def _attend_and_score(
        self,
        q: Queries,
        pool: Pool,
        rows: Rows,
        window: int | None,
        scoring: Scoring,
        earlier: Partial | None = None,
    ) -> Partial:
        assert earlier is None  # `attend_next` carries the kernel's own sums instead.
        return attention(q, pool, rows, None, window, scoring)[0]

    def no_keys(self, q: Queries, batch: int) -> Running:
        # Two sets of sums, with room for the padding of any instruction set. See `Carried` in attention.h.
        size = 2 * (q.shape[-1] + -q.shape[-1] % 64 + 32)
        return super().no_keys(q, batch)._replace(sums=jnp.zeros((*q.shape[:-1], size), jnp.float32))

    @with_int32_indices
    def _attend_next(
        self, so_far: Running, q: Queries, pool: Pool, rows: Rows, scoring: Scoring | None
    ) -> tuple[Partial, Array]:
        """Gives the bits of one call over all the keys, if each earlier call had a multiple of 64 of them."""
        if jax.tree.map(jnp.shape, so_far) != jax.tree.map(jnp.shape, self.no_keys(q, rows.batch)):
            raise TypeError(f"the attention so far is not that of {rows.batch} rows with queries of {q.shape}")
        return attention(q, pool, rows, None, None, scoring, so_far)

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


def attention(
    q: Queries,
    pool: Pool,
    rows: Rows,
    selected: Selection | None,
    window: int | None,
    scoring: Scoring | None,
    so_far: Running | None = None,
) -> tuple[Partial, Array]:
    """Calls the attention kernel. It also returns the sums, which are empty unless it goes on from `so_far`."""
    pooled, tokens = scoring == (jnp.sum, POOLED), rows.table.shape[1] * pool.page_size
    blocks = 0 if scoring is None else scoring.blocks(tokens) if pooled else tokens
    sums: Any
    keys, sums = (absent(1, np.int32), absent(3)) if so_far is None else so_far[1:]
    shapes = q.shape, q.shape[:-1], (rows.batch, pool.kv_heads, blocks), np.shape(sums)
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    call = kernel("attention", results, input_output_aliases={} if so_far is None else {10: 3})
    lists, largest = (
        absent(3, np.int32) if selected is None else selected,
        scoring and scoring.reduce is jnp.max,
    )
    out, logsumexp, scores, sums = over_rows(
        call, q, pool, rows, window, lists, keys, sums, largest=bool(largest), pooled=pooled
    )
    return Partial(out, logsumexp, scoring and (scores if pooled else scoring.pooled(scores))), sums


def buffers_of(weight: Strips | Quantized) -> tuple[Any, Any, Any]:
    """Returns a matrix's words, scales and zeros."""
    if isinstance(weight, Strips):
        return weight.words, absent(3), absent(3, np.uint8)
    return weight.levels, weight.scales, absent(3, np.uint8) if weight.zeros is None else weight.zeros


def levels_of(weight: Strips | Quantized) -> str:
    return "none" if isinstance(weight, Strips) else weight.quantization.name


def kernel(name: str, results: Any, **options: Any) -> Callable[..., Any]:
    """One of the handlers in handlers.cc. Under `vmap` it is called once for each element."""
    return jax.ffi.ffi_call(f"specjax_{name}", results, vmap_method="sequential", **options)


def absent(rank: int, dtype: type = np.float32) -> np.ndarray:
    """An empty array, which a handler takes for an argument that is absent."""
    return np.zeros((0,) * rank, dtype)


def over_rows(
    call: Callable[..., Any], q: Queries, pool: Pool, rows: Rows, window: int | None, *last: Any, **options: Any
) -> Any:
    """Calls a kernel with the arguments that all those over pages share, and then its own `last` ones."""
    if pool.head_dim * pool.pages.dtype.itemsize % 4:
        raise ValueError(f"a head of {pool.head_dim} {pool.pages.dtype} is not a multiple of 4 bytes")
    scales = absent(1) if pool.scales is None else pool.scales
    offsets = absent(1, np.int32) if rows.offsets is None else rows.offsets
    arrays = q, pool.pages, scales, rows.table, rows.lengths, rows.starts, rows.counts, offsets, *last
    return call(*arrays, width=np.int64(rows.width), window=np.int64(window or 0), **options)
