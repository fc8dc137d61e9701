"""The backend for TPUs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from specjax_kernels.indices import with_int32_indices
from specjax_kernels.pages import Pool, Rows, Selection, locate_selected, selected_ends
from specjax_kernels.partial import Partial
from specjax_kernels.reference import Backend, Queries, Reduce
from specjax_kernels.softmax import Softmax
from specjax_kernels.tiles import from_rows, pad_to, to_rows
from specjax_kernels.tpu.kernels import Plan, Scalars, attention_kernel, scores_kernel

# These keep a program inside the 16 MiB of vector memory that every generation allows.
BLOCK_BYTES = 2 << 20
MOST_KEYS = 512
MOST_ROWS = 1024  # in a tile, over all KV heads
SCORED_BLOCKS = 8  # for each program of the scores kernel


@dataclasses.dataclass(frozen=True)
class TpuBackend(Backend):
    cores: int = 1  # that share one chip's memory
    interpret: bool = False  # on a CPU, checking for races and out-of-bounds reads

    prefill_chunk: ClassVar[int] = 512

    @property
    def name(self) -> str:
        return "tpu-interpreted" if self.interpret else "tpu"

    def unsupported(self, head_dim: int, page_size: int) -> str | None:
        if head_dim not in (64, 128):
            return f"head size {head_dim} is not 64 or 128"
        if page_size not in (16, 32, 64, 128, 256):
            return f"page size {page_size} is not a power of two from 16 to 256"
        return None

    def pool_dtype(self, dtype: jnp.dtype) -> jnp.dtype:
        return dtype

    @with_int32_indices
    def attend(self, q: Queries, pool: Pool, rows: Rows) -> Partial:
        return self._attend(
            self.plan(q, pool), q, pool, Scalars(rows.table.ravel(), *rows[1:], rows.lengths), None
        )

    @with_int32_indices
    def attend_selected(self, q: Queries, pool: Pool, rows: Rows, selected: Selection) -> Partial:
        """A DMA cannot address one bfloat16 token, so XLA gathers the tokens into pages for the kernel."""
        plan, (_, kv_heads, page_size, size) = self.plan(q, pool), pool.shape
        slots, positions = locate_selected(pool, rows, pad_to(selected, 2, plan.block, -1))
        slots = slots.reshape(len(q), kv_heads, -1, page_size).swapaxes(1, 2).reshape(-1, kv_heads, page_size)
        gathered = jnp.take(pool.reshape(-1, size), slots, axis=0, mode="clip")
        scalars = Scalars(jnp.arange(len(gathered)), *rows[1:], selected_ends(positions))
        return self._attend(plan, q, gathered, scalars, positions.reshape(len(q), kv_heads, -1, plan.block))

    @with_int32_indices
    def token_scores(
        self, q: Queries, pool: Pool, rows: Rows, logsumexp: Float[Array, "batch width heads"], reduce: Reduce
    ) -> Float[Array, "batch kv_heads context"]:
        kv_heads, context, plan = pool.shape[1], rows.table.shape[1] * pool.shape[2], self.plan(q, pool)
        plan = plan._replace(splits=pl.cdiv(context, SCORED_BLOCKS * plan.block))
        totals = to_rows(logsumexp[..., None], kv_heads, plan.tile), query_spec(plan, kv_heads, 1)
        spec = pl.BlockSpec(
            (None, None, kv_heads, SCORED_BLOCKS, plan.block), lambda s, b, t, _: (t, b, 0, s, 0)
        )
        result = (plan.tiles, len(q), kv_heads, plan.splits * SCORED_BLOCKS, plan.block), spec
        scalars = Scalars(rows.table.ravel(), *rows[1:], rows.lengths)
        kernel, scratch = functools.partial(scores_kernel, reduce), [buffers(plan, pool, plan.lanes)]
        (scores,) = self._launch(kernel, plan, scalars, q, pool, totals, [result], scratch)
        return reduce(scores, 0).reshape(len(q), kv_heads, -1)[..., :context]

    def plan(self, q: Queries, pool: Pool) -> Plan:
        _, width, heads, dim = q.shape
        _, kv_heads, page_size, size = pool.shape
        rows = width * heads // kv_heads
        tile = 16 * max(1, min(pl.cdiv(rows, 16), min(256, MOST_ROWS // kv_heads) // 16))
        fitting = BLOCK_BYTES // (kv_heads * size * pool.dtype.itemsize)
        block = max(128, page_size, min(MOST_KEYS, pl.next_power_of_2(fitting + 1) // 2))
        tiles = pl.cdiv(rows, tile)
        return Plan(dim, heads // kv_heads, tile, tiles, block, self.cores if tiles == 1 else 1)

    def _attend(
        self, plan: Plan, q: Queries, pool: Pool, scalars: Scalars, positions: Int[Array, "..."] | None
    ) -> Partial:
        kv_heads = pool.shape[1]

        def result(size: int) -> tuple[tuple[int, ...], pl.BlockSpec]:
            spec = pl.BlockSpec((None, None, kv_heads, plan.tile, size), lambda s, b, t, _: (s, b, 0, t, 0))
            return (plan.splits, len(q), kv_heads, plan.tiles * plan.tile, size), spec

        spec = (
            None
            if positions is None
            else pl.BlockSpec((None, *positions.shape[1:]), lambda s, b, t, _: (b, 0, 0, 0))
        )
        running: Any = (pltpu.VMEM((kv_heads, plan.tile, size), jnp.float32) for size in (1, 1, plan.lanes))
        scratch = [buffers(plan, pool, 2 * plan.dim), Softmax(*running)]
        results = [result(plan.lanes), result(1)]
        out, logsumexp = self._launch(
            attention_kernel, plan, scalars, q, pool, (positions, spec), results, scratch
        )
        return from_rows(out[..., -plan.dim :], logsumexp[..., 0], q.shape)

    def _launch(
        self,
        kernel: Callable[..., None],
        plan: Plan,
        scalars: Scalars,
        q: Queries,
        pool: Pool,
        extra: tuple[Array | None, pl.BlockSpec | None],
        results: Sequence[tuple[tuple[int, ...], pl.BlockSpec]],
        scratch: Sequence[Any],
    ) -> Sequence[Array]:
        """Calls `kernel(plan, scalars, q, pool, extra, *results, *scratch)`."""
        kv_heads = pool.shape[1]
        checks = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=self.cores)
        return pl.pallas_call(
            functools.partial(kernel, plan),
            out_shape=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape, _ in results],
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(plan.splits, len(q), plan.tiles),
                in_specs=[
                    query_spec(plan, kv_heads, plan.lanes),
                    pl.BlockSpec(memory_space=pl.ANY),
                    extra[1],
                ],
                out_specs=[spec for _, spec in results],
                scratch_shapes=scratch,
            ),
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3),
            interpret=checks if self.interpret else False,
            name="specjax_attention",
        )(scalars, pad_to(to_rows(q.astype(pool.dtype), kv_heads, plan.tile), 3, plan.lanes), pool, extra[0])


def query_spec(plan: Plan, kv_heads: int, size: int) -> pl.BlockSpec:
    return pl.BlockSpec(
        (None, kv_heads, plan.tile, size), lambda split, request, tile, _: (request, 0, tile, 0)
    )


def buffers(plan: Plan, pool: Pool, lanes: int) -> tuple[Any, Any]:
    """Two blocks of the first `lanes` channels of each token, and a semaphore for each."""
    return pltpu.VMEM((2, pool.shape[1], plan.block, lanes), pool.dtype), pltpu.SemaphoreType.DMA((2,))
