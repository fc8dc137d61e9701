"""The backend for TPUs.

Attention takes rectangular tiles, so XLA unpacks a run of queries that has offsets, and packs the result.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from specjax_kernels import log_weights, top
from specjax_kernels.blockwise import Reduce
from specjax_kernels.dense import RowQueries
from specjax_kernels.experts import Tiles
from specjax_kernels.indices import with_int32_indices
from specjax_kernels.pages import Pool, Selection, clamped_table, locate_selected, selected_ends, take_slots
from specjax_kernels.partial import Partial, Scoring, after, pack_partial
from specjax_kernels.quantized import Quantization, Quantized
from specjax_kernels.reference import Backend, Logsumexp, Queries, Scores, Weight
from specjax_kernels.rows import Rows
from specjax_kernels.softmax import Softmax, compute_dtype
from specjax_kernels.tiles import from_rows, pad_to, to_rows
from specjax_kernels.tpu import experts, matmul
from specjax_kernels.tpu.kernels import (
    Buffers,
    Plan,
    Scalars,
    Source,
    attention_kernel,
    scores_kernel,
    scoring_kernel,
)
from specjax_kernels.tpu.scores import normalise
from specjax_kernels.window import trim_rows, untrim_scores
from specjax_kernels.words import by_terms

# These keep a program inside the 16 MiB of vector memory that every generation allows.
BLOCK_BYTES = 2 << 20
MOST_KEYS = 512
MOST_ROWS = 1024  # in a tile, over all KV heads
SCORED_BLOCKS = 8  # for each program of the scores kernel

Results: TypeAlias = list[tuple[tuple[int, ...], pl.BlockSpec]]  # each one's shape, and a program's part


@dataclasses.dataclass(frozen=True)
class TpuBackend(Backend):
    cores: int = 1  # that share one chip's memory
    interpret: bool = False  # on a CPU, checking for races and out-of-bounds reads

    prefill_chunk: ClassVar[int] = 512
    token_budget: ClassVar[int] = 2048
    packed_prompts: ClassVar[int] = 2  # XLA pads each one's queries to the whole pass.

    @property
    def name(self) -> str:
        return "tpu-interpreted" if self.interpret else "tpu"

    @property
    def _interpreter(self) -> pltpu.InterpretParams | bool:
        return self.interpret and pltpu.InterpretParams(detect_races=True, num_cores_or_threads=self.cores)

    def unsupported(self, head_dim: int, page_size: int) -> str | None:
        if head_dim not in (64, 128):
            return f"head size {head_dim} is not 64 or 128"
        if page_size not in (16, 32, 64, 128, 256):
            return f"page size {page_size} is not a power of two from 16 to 256"
        return None

    def pool_dtype(self, dtype: jnp.dtype) -> jnp.dtype:
        return dtype

    def pack_quantized(self, weight: Quantized) -> Quantized:
        return matmul.pack(weight)

    def quantize(self, weight: Weight, quantization: Quantization) -> Quantized:
        return matmul.quantize(weight, quantization)

    def _take_rounded(self, weight: Quantized, ids: Int[Array, " ids"]) -> Float[Array, "ids depth"]:
        return matmul.take(weight, ids)

    @with_int32_indices
    def _matmul_rounded(self, x: Float[Array, "rows depth"], weight: Quantized) -> Float[Array, "rows columns"]:
        """The weights meet the activations in bfloat16, but see `by_terms`. Sums are float32."""
        return by_terms(lambda x: matmul.matmul(x, weight, self._interpreter), x, weight.quantization)

    @with_int32_indices
    def _matmul_tiles(
        self, x: Float[Array, "tiles size depth"], weight: Weight, tiles: Tiles, count: int
    ) -> Float[Array, "tiles size columns"]:
        if isinstance(weight, Quantized):
            return by_terms(
                lambda x: matmul.grouped(x, weight, tiles, count, self._interpreter), x, weight.quantization
            )
        return experts.matmul(x, weight, tiles, count, self._interpreter)

    @with_int32_indices
    def _attend(
        self, q: Queries, pool: Pool, rows: Rows, selected: Selection | None, window: int | None
    ) -> Partial:
        plan, positions, spec = self.plan(q, pool, rows, window), None, None
        if selected is None:
            scalars = scalars_of(pool, trim_rows(rows, window, pool.page_size))
        else:
            pool, scalars, positions = gather_selected(plan, pool, rows, selected)
            spec = pl.BlockSpec((None, *positions.shape[1:]), lambda s, b, t, _: (b, 0, 0, 0))
        (results, scratch), by_row = attention_buffers(plan, pool, rows), rows.unpack(q)
        splits = self._launch(
            attention_kernel, plan, scalars, by_row, pool, (positions, spec), results, scratch
        )
        return pack_partial(merged(by_row, *splits), rows, len(q))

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
        plan = self.plan(q, pool, rows, window)._replace(summed=log_weights.keys_per_weight(scoring, pool))
        if not log_weights.smaller_than_keys(plan.tiles * plan.tile, plan.summed, pool):
            return super()._attend_and_score(q, pool, rows, window, scoring, earlier)
        trimmed, by_row = trim_rows(rows, window, pool.page_size), rows.unpack(q)
        context, columns = trimmed.table.shape[1] * pool.page_size, plan.block // plan.summed
        lanes = max(128, columns)
        packs = pl.cdiv(pool.kv_heads * columns, lanes)
        shape = pl.cdiv(context, plan.block), rows.batch, packs, plan.tiles * plan.tile, lanes
        results, scratch = attention_buffers(plan, pool, rows)
        results += [(shape, pl.BlockSpec(memory_space=pl.ANY))]
        scratch += [pltpu.VMEM((2, packs, plan.tile, lanes), jnp.float32), pltpu.SemaphoreType.DMA((2,))]
        out, logsumexp, weights = self._launch(
            scoring_kernel, plan, scalars_of(pool, trimmed), by_row, pool, (None, None), results, scratch
        )
        partial = after(earlier, pack_partial(merged(by_row, out, logsumexp), rows, len(q)))
        totals = to_rows(rows.unpack(partial.logsumexp)[..., None], pool.kv_heads, plan.tile)[..., 0]
        scores = normalise(plan, scoring.reduce, weights, totals, trimmed)[..., : context // plan.summed]
        scores = untrim_scores(scores, rows, window, pool.page_size, plan.summed)
        return partial._replace(scores=log_weights.pooled(scores, plan.summed, scoring))

    @with_int32_indices
    def _token_scores(
        self, q: Queries, pool: Pool, rows: Rows, logsumexp: Logsumexp, reduce: Reduce, window: int | None
    ) -> Scores:
        trimmed, plan = trim_rows(rows, window, pool.page_size), self.plan(q, pool, rows, window)
        kv_heads, context = pool.kv_heads, trimmed.table.shape[1] * pool.page_size
        plan = plan._replace(splits=pl.cdiv(context, SCORED_BLOCKS * plan.block))
        totals = to_rows(rows.unpack(logsumexp)[..., None], kv_heads, plan.tile), query_spec(plan, kv_heads, 1)
        spec = pl.BlockSpec(
            (None, None, kv_heads, SCORED_BLOCKS, plan.block), lambda s, b, t, _: (t, b, 0, s, 0)
        )
        result = (plan.tiles, rows.batch, kv_heads, plan.splits * SCORED_BLOCKS, plan.block), spec
        kernel, scratch = functools.partial(scores_kernel, reduce), [buffers(plan, pool, plan.lanes)]
        scalars = scalars_of(pool, trimmed)
        (scores,) = self._launch(
            kernel, plan, scalars, rows.unpack(q), pool, totals, [result], scratch, "specjax_token_scores"
        )
        scores = reduce(scores, 0).reshape(rows.batch, kv_heads, -1)[..., :context]
        return untrim_scores(scores, rows, window, pool.page_size)

    @with_int32_indices
    def top_positions(
        self,
        scores: Float[Array, "*rows context"],
        lengths: Int[Array, "*#rows"],
        counts: Int[Array, "*#rows"],
        size: int,
    ) -> Int[Array, "*rows size"]:
        found = top.top_positions(*top.flat_rows(scores, lengths, counts, size), size)
        return found.reshape(*scores.shape[:-1], size)

    def plan(self, q: Queries, pool: Pool, rows: Rows, window: int | None) -> Plan:
        kv_heads, dim, group = pool.kv_heads, pool.head_dim, q.shape[1] // pool.kv_heads
        tile = 16 * max(1, min(pl.cdiv(rows.width * group, 16), min(256, MOST_ROWS // kv_heads) // 16))
        fitting = BLOCK_BYTES // (kv_heads * 2 * dim * pool.pages.dtype.itemsize)
        block = max(128, pool.page_size, min(MOST_KEYS, pl.next_power_of_2(fitting + 1) // 2))
        tiles = pl.cdiv(rows.width * group, tile)
        return Plan(dim, group, window, tile, tiles, block, self.cores if tiles == 1 else 1)

    def _launch(
        self,
        kernel: Callable[..., None],
        plan: Plan,
        scalars: Scalars,
        q: RowQueries,
        pool: Pool,
        extra: tuple[Array | None, pl.BlockSpec | None],
        results: Results,
        scratch: Sequence[Any],
        name: str = "specjax_attention",
    ) -> Sequence[Array]:
        """Calls `kernel(plan, scalars, q, source, extra, *results, *scratch)`."""
        kv_heads, source = pool.kv_heads, Source(pool.pages, scales_by_block(plan, pool, scalars))
        tiles = pad_to(to_rows(q.astype(compute_dtype(pool.pages.dtype)), kv_heads, plan.tile), 3, plan.lanes)
        return pl.pallas_call(
            functools.partial(kernel, plan),
            out_shape=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape, _ in results],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(plan.splits, len(q), plan.tiles),
                in_specs=[
                    query_spec(plan, kv_heads, plan.lanes),
                    jax.tree.map(lambda _: pl.BlockSpec(memory_space=pl.ANY), source),
                    extra[1],
                ],
                out_specs=[spec for _, spec in results],
                scratch_shapes=scratch,
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3),
            interpret=self._interpreter,
            name=name,
        )(scalars, tiles, source, extra[0])


def attention_buffers(plan: Plan, pool: Pool, rows: Rows) -> tuple[Results, list[Any]]:
    """The results and the scratch of `attention_kernel`."""

    def result(size: int) -> tuple[tuple[int, ...], pl.BlockSpec]:
        spec = pl.BlockSpec((None, None, pool.kv_heads, plan.tile, size), lambda s, b, t, _: (s, b, 0, t, 0))
        return (plan.splits, rows.batch, pool.kv_heads, plan.tiles * plan.tile, size), spec

    running: Any = (pltpu.VMEM((pool.kv_heads, plan.tile, size), jnp.float32) for size in (1, 1, plan.lanes))
    return [result(plan.lanes), result(1)], [buffers(plan, pool, 2 * plan.dim), Softmax(*running)]


def merged(q: RowQueries, out: Array, logsumexp: Array) -> Partial:
    return from_rows(out[..., -q.shape[-1] :], logsumexp[..., 0], q.shape)


def scalars_of(pool: Pool, rows: Rows) -> Scalars:
    return Scalars(clamped_table(pool, rows).ravel(), rows.lengths, rows.starts, rows.counts, rows.lengths)


def gather_selected(
    plan: Plan, pool: Pool, rows: Rows, selected: Selection
) -> tuple[Pool, Scalars, Int[Array, "batch kv_heads blocks block"]]:
    """Copies the selected tokens into pages of their own, since a DMA cannot address one bfloat16 token.

    It also returns the positions that they came from.
    """
    slots, positions = locate_selected(pool, rows, pad_to(selected, 2, plan.block, -1), plan.window)
    by_page = slots.reshape(rows.batch, pool.kv_heads, -1, pool.page_size).swapaxes(1, 2)
    gathered = take_slots(pool, by_page.reshape(-1, pool.kv_heads, pool.page_size))
    table = jnp.arange(gathered.num_pages)
    scalars = Scalars(table, rows.lengths, rows.starts, rows.counts, selected_ends(positions))
    return gathered, scalars, positions.reshape(rows.batch, pool.kv_heads, -1, plan.block)


def scales_by_block(
    plan: Plan, pool: Pool, scalars: Scalars
) -> Float[Array, "batch blocks kv_heads 2 block"] | None:
    """Gathers each row's scales with the tokens last, since a kernel would pad a last axis of 2 to 128."""
    if pool.scales is None:
        return None
    batch, pages = len(scalars.lengths), plan.block // pool.page_size
    table = pad_to(scalars.table.reshape(batch, -1), 1, pages).reshape(batch, -1, pages)
    scales = jnp.take(pool.scales, table, axis=0, mode="clip").transpose(0, 1, 3, 5, 2, 4)
    return scales.reshape(*scales.shape[:4], plan.block)


def query_spec(plan: Plan, kv_heads: int, size: int) -> pl.BlockSpec:
    return pl.BlockSpec(
        (None, kv_heads, plan.tile, size), lambda split, request, tile, _: (request, 0, tile, 0)
    )


def buffers(plan: Plan, pool: Pool, lanes: int) -> Buffers:
    """Room for two blocks that hold the first `lanes` channels of each token."""
    tokens = pltpu.VMEM((2, pool.kv_heads, plan.block, lanes), pool.pages.dtype)
    scales = None if pool.scales is None else pltpu.VMEM((2, pool.kv_heads, 2, plan.block), jnp.float32)
    return Buffers(tokens, scales, pltpu.SemaphoreType.DMA((2,)))
