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
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax_kernels.gpu.kernels import Common, Plan, paged_kernel, scores_kernel, selected_kernel
from specjax_kernels.indices import with_int32_indices
from specjax_kernels.pages import Pool, Rows, Selection, locate_selected, selected_ends
from specjax_kernels.partial import Partial
from specjax_kernels.reference import Backend, Queries, Reduce
from specjax_kernels.tiles import ceil_div, from_rows, pad_to, tile_limit, to_rows

# Our users can do nothing about it, and the supported range of JAX still has the backend.
warnings.filterwarnings("ignore", message="The Pallas Triton backend is deprecated")

BLOCK_BYTES = 32 * 1024  # of KV
MOST_SPLITS = 32  # of one request
MOST_PARTIALS = 128  # splits over the whole batch, each of which writes a partial result


@dataclasses.dataclass(frozen=True)
class GpuBackend(Backend):
    cores: int = 132  # streaming multiprocessors
    roomy: bool = True  # has 163 KiB of shared memory a core or more, rather than 99
    interpret: bool = False

    prefill_chunk: ClassVar[int] = 512

    @property
    def name(self) -> str:
        return "gpu-interpreted" if self.interpret else "gpu"

    def supports(self, dtype: DTypeLike) -> bool:
        return True

    def unsupported(self, head_dim: int, page_size: int) -> str | None:
        return None if head_dim in (16, 32, 64, 128) else f"head size {head_dim} is not 16, 32, 64 or 128"

    def pool_dtype(self, dtype: jnp.dtype) -> jnp.dtype:
        return dtype

    @with_int32_indices
    def attend(self, q: Queries, pool: Pool, rows: Rows) -> Partial:
        plan = self.plan(q, pool, keys=rows.table.shape[1] * pool.shape[2])
        given = self._common(plan, q, pool, rows, rows.lengths)
        return self._attend(paged_kernel, plan, given, [per_request(rows.table)], q)

    @with_int32_indices
    def attend_selected(self, q: Queries, pool: Pool, rows: Rows, selected: Selection) -> Partial:
        plan = self.plan(q, pool, keys=selected.shape[2])
        slots, positions = locate_selected(pool, rows, pad_to(selected, 2, plan.block, -1))
        ends = selected_ends(positions)
        inputs = [per_head(slots), per_head(positions), (ends, pl.BlockSpec())]
        return self._attend(selected_kernel, plan, self._common(plan, q, pool, rows, ends), inputs, q)

    @with_int32_indices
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
        given = self._common(plan, q, pool, rows, rows.lengths)
        (scores,) = self._launch(functools.partial(scores_kernel, reduce), plan, given, inputs, [result])
        tiles, *row = jnp.broadcast_arrays(jnp.arange(plan.tiles)[:, None], *(each[None] for each in rows[1:]))
        written = (
            jnp.arange(context)[None, None, None]
            < tile_limit(tiles, plan.tile, plan.group, *row)[..., None, None]
        )
        return reduce(jnp.where(written, scores[..., :context], 0.0), 0)

    def plan(self, q: Queries, pool: Pool, keys: int) -> Plan:
        """One program to a core with a deep pipeline beats several with shallow ones."""
        batch, width, heads, _ = q.shape
        _, kv_heads, page_size, size = pool.shape
        group = heads // kv_heads
        most_rows = 32 if pool.dtype.itemsize == 4 else 128 if self.roomy else 64
        tile = min(max(16, pl.next_power_of_2(width * group)), most_rows)
        # Few rows leave room for blocks of twice the size, which stream a little faster.
        wide = self.roomy and tile <= 64 and pool.dtype.itemsize == 2
        block = min(128, (1 + wide) * BLOCK_BYTES // (size * pool.dtype.itemsize))
        tiles, in_flight = pl.cdiv(width * group, tile), 3 if self.roomy and not (wide and size > 128) else 2
        # Enough splits for one request to fill the chip.
        splits = min(
            self.cores // (kv_heads * tiles), MOST_SPLITS, MOST_PARTIALS // batch, pl.cdiv(keys, block)
        )
        # Behind a page lookup, each block in flight takes Triton two stages.
        warps, stages = 8 if tile > 64 else 4, 2 * in_flight + 1
        return Plan(kv_heads, group, width, page_size, tile, tiles, block, max(1, splits), warps, stages)

    def _attend(
        self, kernel: Callable[..., None], plan: Plan, given: Common, inputs: Sequence[Any], like: Queries
    ) -> Partial:
        def place(program: Array, head: Array, request: Array) -> tuple[Array, ...]:
            tile, split = plan.tile_and_split(program)
            return split, request, head, tile

        shape, dim = (plan.splits, len(like), plan.kv_heads, plan.tiles * plan.tile), like.shape[-1]
        out = (*shape, dim), pl.BlockSpec((None, None, None, plan.tile, dim), lambda *ids: (*place(*ids), 0))
        logsumexp = shape, pl.BlockSpec((None, None, None, plan.tile), place)
        results = self._launch(kernel, plan, given, inputs, [out, logsumexp])
        return from_rows(results[0], results[1], like.shape)

    def _common(self, plan: Plan, q: Queries, pool: Pool, rows: Rows, keys: Int[Array, " batch"]) -> Common:
        blocks = jnp.where(rows.counts > 0, ceil_div(keys, plan.block), 0).sum(keepdims=True)
        fair_share = ceil_div(blocks, max(1, self.cores // (plan.kv_heads * plan.tiles)))
        return Common(
            q.reshape(len(q), -1, q.shape[-1]), pool.reshape(-1, pool.shape[-1]), *rows[1:], fair_share
        )

    def _launch(
        self,
        kernel: Callable[..., None],
        plan: Plan,
        given: Common,
        inputs: Sequence[tuple[Array, pl.BlockSpec]],
        results: Sequence[tuple[tuple[int, ...], pl.BlockSpec]],
    ) -> Sequence[Array]:
        """Calls `kernel(plan, given, *inputs, *results)`."""
        specs = Common(per_request(given.q)[1], *[pl.BlockSpec()] * 5)
        return pl.pallas_call(
            functools.partial(kernel, plan),
            out_shape=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape, _ in results],
            grid=(plan.tiles * plan.splits, plan.kv_heads, len(given.q)),
            in_specs=[specs, *(spec for _, spec in inputs)],
            out_specs=[spec for _, spec in results],
            compiler_params=triton.CompilerParams(num_warps=plan.warps, num_stages=plan.stages),
            interpret=self.interpret,
            name="specjax_attention",
        )(given, *(array for array, _ in inputs))


def per_request(array: Array) -> tuple[Array, pl.BlockSpec]:
    zeros = (0,) * (array.ndim - 1)
    return array, pl.BlockSpec((None, *array.shape[1:]), lambda program, head, request: (request, *zeros))


def per_head(array: Array) -> tuple[Array, pl.BlockSpec]:
    return array, pl.BlockSpec((None, None, array.shape[2]), lambda program, head, request: (request, head, 0))
