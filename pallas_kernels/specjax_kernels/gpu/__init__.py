"""The backend for NVIDIA GPUs from Ampere on. JAX has deprecated Pallas Triton, so all use of it is in here."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax_kernels import log_weights
from specjax_kernels.blockwise import Reduce
from specjax_kernels.experts import Tiles
from specjax_kernels.gpu import experts, matmul, top
from specjax_kernels.gpu.kernels import Common, Plan, paged_kernel, scores_kernel, selected_kernel
from specjax_kernels.gpu.scores import normalise
from specjax_kernels.gpu.work import Work, list_work, most_items
from specjax_kernels.indices import with_int32_indices
from specjax_kernels.pages import Pool, Selection, by_slot, clamped_table, locate_selected, selected_ends
from specjax_kernels.partial import Partial, Scoring, after, merge, pack_partial
from specjax_kernels.quantized import Quantization, Quantized
from specjax_kernels.reference import Backend, Logsumexp, Queries, Scores, Weight
from specjax_kernels.rows import Rows, window_start
from specjax_kernels.softmax import compute_dtype
from specjax_kernels.tiles import Request, by_query, ceil_div, pad_to, to_rows
from specjax_kernels.top import flat_rows
from specjax_kernels.words import by_terms

# Our users can do nothing about it, and the supported range of JAX still has the backend.
warnings.filterwarnings("ignore", message="The Pallas Triton backend is deprecated")

BLOCK_BYTES = 32 * 1024  # of KV
MOST_SPLITS = 32  # of one request

Results: TypeAlias = Sequence[tuple[tuple[int, ...], pl.BlockSpec]]  # each one's shape, and a program's part


@dataclasses.dataclass(frozen=True)
class GpuBackend(Backend):
    cores: int = 132  # streaming multiprocessors
    roomy: bool = True  # has 163 KiB of shared memory a core or more, rather than 99
    interpret: bool = False

    prefill_chunk: ClassVar[int] = 512
    token_budget: ClassVar[int] = 2048
    largest_int8_pool: ClassVar[int] = 2**31  # See `is_addressable`.

    @property
    def name(self) -> str:
        return "gpu-interpreted" if self.interpret else "gpu"

    def supports(self, dtype: DTypeLike) -> bool:
        return True

    def unsupported(self, head_dim: int, page_size: int) -> str | None:
        return None if head_dim in (16, 32, 64, 128) else f"head size {head_dim} is not 16, 32, 64 or 128"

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

        def product(x: Array) -> Array:
            return matmul.matmul(
                matmul.Plan.of(len(x), weight, self.cores, self.roomy), x, weight, self.interpret
            )

        return by_terms(product, x, weight.quantization)

    @with_int32_indices
    def _matmul_tiles(
        self, x: Float[Array, "tiles size depth"], weight: Weight, tiles: Tiles, count: int
    ) -> Float[Array, "tiles size columns"]:
        def product(x: Array) -> Array:
            plan = matmul.Plan.of(tiles.size, weight, self.cores, self.roomy, len(x), count)
            return matmul.grouped(plan, x, weight, tiles, count, self.interpret)

        if isinstance(weight, Quantized) and weight.levels.size < 2**31:  # Triton's offsets have 32 bits.
            return by_terms(product, x, weight.quantization)
        if isinstance(weight, Quantized) or not experts.can_multiply(weight):
            return super()._matmul_tiles(x, weight, tiles, count)
        return experts.matmul(x, weight, tiles, count, self.interpret)

    @with_int32_indices
    def _attend(
        self, q: Queries, pool: Pool, rows: Rows, selected: Selection | None, window: int | None
    ) -> Partial:
        kernel: Callable[..., None]
        if selected is None:
            plan = self.plan(q, pool, rows, window, most_keys(pool, rows, window))
            kernel, keys, inputs = paged_kernel, keys_read(rows, window), [whole(clamped_table(pool, rows))]
        else:
            plan = self.plan(q, pool, rows, window, selected.shape[2])
            slots, positions = locate_selected(pool, rows, pad_to(selected, 2, plan.block, -1), window)
            kernel, keys = selected_kernel, selected_ends(positions)
            inputs = [whole(slots), whole(positions), whole(keys)]
        given = self._common(plan, q, pool, rows, keys)
        launch = functools.partial(self._launch, kernel, plan, given, inputs)
        if rows.offsets is not None:
            return from_run(q, rows, given.work, *launch(run_results(plan, q)))
        merged = from_tiles(plan, given.work, *launch(tile_results(plan, q)))
        return pack_partial(by_query(merged, (rows.batch, rows.width, *q.shape[1:])), rows, len(q))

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
        places, summed = len(q) * q.shape[1], log_weights.keys_per_weight(scoring, pool)
        if not log_weights.smaller_than_keys(places / (rows.batch * pool.kv_heads), summed, pool):
            return super()._attend_and_score(q, pool, rows, window, scoring, earlier)
        if rows.offsets is None:  # A run has no padding to whole tiles, which the weights would multiply.
            rows = dataclasses.replace(rows, offsets=jnp.arange(rows.batch) * rows.width)
        plan = self.plan(q, pool, rows, window, most_keys(pool, rows, window))._replace(summed=summed)
        given = self._common(plan, q, pool, rows, keys_read(rows, window))
        results = *run_results(plan, q), ((places, most_keys(pool, rows, None) // summed), pl.BlockSpec())
        inputs = [whole(clamped_table(pool, rows))]
        out, logsumexp, weights = self._launch(paged_kernel, plan, given, inputs, results)
        partial = after(earlier, from_run(q, rows, given.work, out, logsumexp))
        scores = normalise(plan, scoring.reduce, weights, partial.logsumexp.ravel(), rows, self.interpret)
        return partial._replace(scores=log_weights.pooled(scores, summed, scoring))

    @with_int32_indices
    def _token_scores(
        self, q: Queries, pool: Pool, rows: Rows, logsumexp: Logsumexp, reduce: Reduce, window: int | None
    ) -> Scores:
        context = rows.table.shape[1] * pool.page_size
        plan = self.plan(q, pool, rows, window, most_keys(pool, rows, window))
        padded = context + -context % plan.block
        totals = to_rows(rows.unpack(logsumexp)[..., None], plan.kv_heads, plan.tile)[..., 0]
        totals_spec = pl.BlockSpec((rows.batch, None, plan.tile), lambda tile, head, item: (0, head, tile))
        spec = pl.BlockSpec((None, rows.batch, None, padded), lambda tile, head, item: (tile, 0, head, 0))
        result = (plan.tiles, rows.batch, plan.kv_heads, padded), spec
        inputs = [whole(clamped_table(pool, rows)), (totals, totals_spec)]
        given = self._common(plan, q, pool, rows, keys_read(rows, window))
        kernel = functools.partial(scores_kernel, reduce)
        (scores,) = self._launch(kernel, plan, given, inputs, [result], "specjax_token_scores")
        per_row = (each[None, :, None, None] for each in (rows.lengths, rows.starts, rows.counts))
        tiles, length, start, count = jnp.broadcast_arrays(
            jnp.arange(plan.tiles)[:, None, None, None], *per_row
        )
        seen = Request(length, start, count, plan.group, window).seen_by_tile(tiles, plan.tile)
        written = seen.holds(jnp.arange(context)[None, None, None])
        return reduce(jnp.where(written, scores[..., :context], 0.0), 0)

    @with_int32_indices
    def top_positions(
        self,
        scores: Float[Array, "*rows context"],
        lengths: Int[Array, "*#rows"],
        counts: Int[Array, "*#rows"],
        size: int,
    ) -> Int[Array, "*rows size"]:
        found = top.top_positions(*flat_rows(scores, lengths, counts, size), size, self.interpret)
        return found.reshape(*scores.shape[:-1], size)

    def plan(self, q: Queries, pool: Pool, rows: Rows, window: int | None, keys: int) -> Plan:
        """Sizes a launch for rows that read at most so many keys.

        It aims at one program on each core with a deep pipeline, which beats several with shallow ones.
        """
        kv_heads, group, size = pool.kv_heads, q.shape[1] // pool.kv_heads, 2 * pool.head_dim
        batch, width, itemsize = rows.batch, rows.width, compute_dtype(pool.pages.dtype).itemsize
        most_rows = 32 if itemsize == 4 else 128 if self.roomy else 64
        tile = min(max(16, pl.next_power_of_2(width * group)), most_rows)
        # Few rows leave room for blocks of twice the size, which stream a little faster.
        wide = self.roomy and tile <= 64 and itemsize == 2
        block = min(128, (1 + wide) * BLOCK_BYTES // (size * itemsize))
        tiles, in_flight = pl.cdiv(width * group, tile), 3 if self.roomy and not (wide and size > 128) else 2
        at_once = self._items_at_once(kv_heads, tiles)
        splits = max(1, min(at_once, MOST_SPLITS, pl.cdiv(keys, block)))  # One request can fill the chip.
        items = most_items(batch, at_once, splits)
        # A block's address comes from a lookup in the table, so each block in flight takes Triton two stages.
        warps, stages = 8 if tile > 64 else 4, 2 * in_flight + 1
        return Plan(
            kv_heads, group, width, window, pool.page_size, tile, tiles, block, splits, items, warps, stages
        )

    def _items_at_once(self, kv_heads: int, tiles: int) -> int:
        return max(1, self.cores // (kv_heads * tiles))

    def _common(self, plan: Plan, q: Queries, pool: Pool, rows: Rows, keys: Int[Array, " batch"]) -> Common:
        blocks = jnp.where(rows.counts > 0, ceil_div(keys.clip(0), plan.block), 0)
        fair_share = ceil_div(blocks.sum(keepdims=True), self._items_at_once(plan.kv_heads, plan.tiles))
        listed = plan.items < rows.batch * plan.splits
        work = list_work(blocks, fair_share, plan.splits, plan.items) if listed else None
        flat, per_row = by_slot(pool), (rows.lengths, rows.starts, rows.counts, rows.offsets)
        return Common(q.reshape(-1, q.shape[-1]), flat.pages, flat.scales, *per_row, fair_share, work)

    def _launch(
        self,
        kernel: Callable[..., None],
        plan: Plan,
        given: Common,
        inputs: Sequence[tuple[Array, pl.BlockSpec]],
        results: Results,
        name: str = "specjax_attention",
    ) -> Sequence[Array]:
        """Calls `kernel(plan, given, *inputs, *results)`."""
        specs = jax.tree.map(lambda _: pl.BlockSpec(), given)
        return pl.pallas_call(
            functools.partial(kernel, plan),
            out_shape=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape, _ in results],
            grid=(plan.tiles, plan.kv_heads, plan.items),
            in_specs=[specs, *(spec for _, spec in inputs)],
            out_specs=[spec for _, spec in results],
            compiler_params=triton.CompilerParams(num_warps=plan.warps, num_stages=plan.stages),
            interpret=self.interpret,
            name=name,
        )(given, *(array for array, _ in inputs))


def tile_results(plan: Plan, q: Queries) -> Results:
    """The results for rectangular rows. Each program writes a whole tile, which XLA then puts in place."""
    shape, dim = (plan.items, plan.kv_heads, plan.tiles * plan.tile), q.shape[2]
    out_spec = pl.BlockSpec((None, None, plan.tile, dim), lambda tile, head, item: (item, head, tile, 0))
    logsumexp_spec = pl.BlockSpec((None, None, plan.tile), lambda tile, head, item: (item, head, tile))
    return ((*shape, dim), out_spec), (shape, logsumexp_spec)


def run_results(plan: Plan, q: Queries) -> Results:
    """The results for rows with offsets. The programs write straight into the run, so nothing is padded."""
    tokens, heads, dim = q.shape
    shape = plan.splits, (tokens + 1) * heads
    return ((*shape, dim), pl.BlockSpec()), (shape, pl.BlockSpec())


def merge_splits(
    out: Array, logsumexp: Array, firsts: Int[Array, " n"], splits: Int[Array, " n"], most: int, stride: int = 1
) -> Partial:
    """Merges `splits` results from each of `firsts` on, `stride` apart along the first axis.

    In place of a split that was never written, it reads the last one again, from the cache, with no weight.
    """

    def part(split: int) -> Partial:
        at = firsts + jnp.minimum(split, splits - 1) * stride
        written = jnp.expand_dims(split < splits, range(1, logsumexp.ndim))
        own_out, own_logsumexp = (jnp.take(each, at, axis=0, mode="clip") for each in (out, logsumexp))
        return Partial(own_out, jnp.where(written, own_logsumexp, -jnp.inf))

    return merge(*map(part, range(most)))


def from_tiles(plan: Plan, work: Work | None, out: Array, logsumexp: Array) -> Partial:
    """Merges the items of `tile_results` into one result for each request."""
    if work is not None:
        return merge_splits(out, logsumexp, work.firsts, work.splits, plan.splits)
    out, logsumexp = (each.reshape(-1, plan.splits, *each.shape[1:]) for each in (out, logsumexp))
    return merge(*(Partial(out[:, split], logsumexp[:, split]) for split in range(plan.splits)))


def from_run(q: Queries, rows: Rows, work: Work | None, out: Array, logsumexp: Array) -> Partial:
    """Merges the splits of `run_results`."""
    (tokens, heads, dim), most = q.shape, len(out)
    if work is None:
        out, logsumexp = out.reshape(most, -1, heads, dim), logsumexp.reshape(most, -1, heads)
        merged = merge(*map(Partial, out[:, :tokens], logsumexp[:, :tokens]))
    else:
        splits = rows.pack(jnp.broadcast_to(work.splits[:, None], rows.live.shape), tokens, fill=1)
        out, logsumexp = out.reshape(-1, heads, dim), logsumexp.reshape(-1, heads)
        merged = merge_splits(out, logsumexp, jnp.arange(tokens), splits, most, stride=tokens + 1)
    written = rows.pack(rows.live, tokens)
    return Partial(
        jnp.where(written[:, None, None], merged.out, 0.0),
        jnp.where(written[:, None], merged.logsumexp, -jnp.inf),
    )


def most_keys(pool: Pool, rows: Rows, window: int | None) -> int:
    context = rows.table.shape[1] * pool.page_size
    return context if window is None else min(context, window + rows.width - 1)


def keys_read(rows: Rows, window: int | None) -> Int[Array, " batch"]:
    return rows.lengths if window is None else (rows.lengths - window_start(rows.starts, window)).clip(0)


def whole(array: Array) -> tuple[Array, pl.BlockSpec]:
    return array, pl.BlockSpec()
