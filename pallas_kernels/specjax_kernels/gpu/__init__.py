"""The backend for NVIDIA GPUs from Ampere on. JAX has deprecated Pallas Triton, so all use of it is in here."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float

from specjax_kernels.gpu.kernels import Plan, paged_kernel, scores_kernel, selected_kernel
from specjax_kernels.pages import Pool, Rows, Selection, locate_selected, selected_ends
from specjax_kernels.partial import Partial
from specjax_kernels.reference import Backend, Queries, Reduce
from specjax_kernels.tiles import from_rows, pad_to, tile_limit, to_rows

# Our users can do nothing about it, and the supported range of JAX still has the backend.
warnings.filterwarnings("ignore", message="The Pallas Triton backend is deprecated")

BLOCK_BYTES = 32 * 1024  # of KV; two stages fit the 99 KiB of shared memory on the smallest supported cards
PROGRAMS_PER_CORE = 2


@dataclasses.dataclass(frozen=True)
class GpuBackend(Backend):
    cores: int = 132  # streaming multiprocessors
    interpret: bool = False

    prefill_chunk: ClassVar[int] = 512

    @property
    def name(self) -> str:
        return "gpu-interpreted" if self.interpret else "gpu"

    def unsupported(self, head_dim: int, page_size: int) -> str | None:
        return None if head_dim in (16, 32, 64, 128) else f"head size {head_dim} is not 16, 32, 64 or 128"

    def pool_dtype(self, dtype: jnp.dtype) -> jnp.dtype:
        return dtype

    def attend(self, q: Queries, pool: Pool, rows: Rows) -> Partial:
        plan = self.plan(q, pool, keys=rows.table.shape[1] * pool.shape[2])
        return self._attend(paged_kernel, plan, q, pool, rows, [per_request(rows.table)])

    def attend_selected(self, q: Queries, pool: Pool, rows: Rows, selected: Selection) -> Partial:
        plan = self.plan(q, pool, keys=selected.shape[2])
        slots, positions = locate_selected(pool, rows, pad_to(selected, 2, plan.block, -1))
        inputs = [per_head(slots), per_head(positions), (selected_ends(positions), pl.BlockSpec())]
        return self._attend(selected_kernel, plan, q, pool, rows, inputs)

    def token_scores(
        self, q: Queries, pool: Pool, rows: Rows, logsumexp: Float[Array, "batch width heads"], reduce: Reduce
    ) -> Float[Array, "batch kv_heads context"]:
        context = rows.table.shape[1] * pool.shape[2]
        plan = self.plan(q, pool, keys=context)
        padded = context + -context % plan.block
        totals = to_rows(logsumexp[..., None], plan.kv_heads, plan.tile)[..., 0]
        totals_spec = pl.BlockSpec((None, None, plan.tile), lambda p, h, b: (b, h, plan.tile_and_split(p)[0]))
        spec = pl.BlockSpec((None, None, None, padded), lambda p, h, b: (plan.tile_and_split(p)[0], b, h, 0))
        result = (plan.tiles, len(q), plan.kv_heads, padded), spec
        inputs = [per_request(rows.table), (totals, totals_spec)]
        (scores,) = self._launch(functools.partial(scores_kernel, reduce), plan, q, pool, rows, inputs, [result])
        tiles, *row = jnp.broadcast_arrays(jnp.arange(plan.tiles)[:, None], *(each[None] for each in rows[1:]))
        written = jnp.arange(context)[None, None, None] < tile_limit(tiles, plan.tile, plan.group, *row)[..., None, None]
        return reduce(jnp.where(written, scores[..., :context], 0.0), 0)

    def plan(self, q: Queries, pool: Pool, keys: int) -> Plan:
        batch, width, heads, _ = q.shape
        _, kv_heads, page_size, size = pool.shape
        rows = width * heads // kv_heads
        tile = min(max(16, pl.next_power_of_2(rows)), 128 if pool.dtype.itemsize == 2 else 32)
        tiles, block = pl.cdiv(rows, tile), min(64, BLOCK_BYTES // (size * pool.dtype.itemsize))
        # Enough splits for even one request to fill the chip, and all of them resident at once.
        splits = PROGRAMS_PER_CORE * self.cores // (batch * kv_heads * tiles)
        splits = max(1, min(splits, pl.cdiv(keys, block)))
        return Plan(kv_heads, heads // kv_heads, page_size, tile, tiles, block, splits, 8 if tile > 64 else 4, 3)

    def _attend(
        self, kernel: Callable[..., None], plan: Plan, q: Queries, pool: Pool, rows: Rows, inputs: Sequence[Any]
    ) -> Partial:
        def place(program: Array, head: Array, request: Array) -> tuple[Array, ...]:
            tile, split = plan.tile_and_split(program)
            return split, request, head, tile

        shape, dim = (plan.splits, len(q), plan.kv_heads, plan.tiles * plan.tile), q.shape[-1]
        out = (*shape, dim), pl.BlockSpec((None, None, None, plan.tile, dim), lambda *ids: (*place(*ids), 0))
        logsumexp = shape, pl.BlockSpec((None, None, None, plan.tile), place)
        results = self._launch(kernel, plan, q, pool, rows, inputs, [out, logsumexp])
        return from_rows(results[0], results[1], q.shape)

    def _launch(
        self,
        kernel: Callable[..., None],
        plan: Plan,
        q: Queries,
        pool: Pool,
        rows: Rows,
        inputs: Sequence[tuple[Array, pl.BlockSpec]],
        results: Sequence[tuple[tuple[int, ...], pl.BlockSpec]],
    ) -> Sequence[Array]:
        """Calls `kernel(plan, q, pool, (lengths, starts, counts), *inputs, *results)`."""
        tile = (None, None, plan.tile, q.shape[-1])
        q_spec, whole = pl.BlockSpec(tile, lambda p, h, b: (b, h, plan.tile_and_split(p)[0], 0)), pl.BlockSpec()
        return pl.pallas_call(
            functools.partial(kernel, plan),
            out_shape=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape, _ in results],
            grid=(plan.tiles * plan.splits, plan.kv_heads, len(q)),
            in_specs=[q_spec, whole, (whole,) * 3, *(spec for _, spec in inputs)],
            out_specs=[spec for _, spec in results],
            compiler_params=triton.CompilerParams(num_warps=plan.warps, num_stages=plan.stages),
            interpret=self.interpret,
            name="specjax_attention",
        )(
            to_rows(q.astype(pool.dtype), plan.kv_heads, plan.tile),
            pool.reshape(-1, pool.shape[-1]),
            tuple(rows[1:]),
            *(array for array, _ in inputs),
        )


def per_request(array: Array) -> tuple[Array, pl.BlockSpec]:
    return array, pl.BlockSpec((None, array.shape[1]), lambda program, head, request: (request, 0))


def per_head(array: Array) -> tuple[Array, pl.BlockSpec]:
    return array, pl.BlockSpec((None, None, array.shape[2]), lambda program, head, request: (request, head, 0))
