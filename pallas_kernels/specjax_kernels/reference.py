"""The kernel interface, and its plain XLA form that runs anywhere. Other backends override parts of it."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels.blockwise import Reduce, attend_pages, attend_tokens, score_pages
from specjax_kernels.dense import contract
from specjax_kernels.experts import EXPERT_COLUMNS, Tiles
from specjax_kernels.pages import NOWHERE, Pool, Selection, write
from specjax_kernels.partial import Partial, Running, Scoring, after, empty_partial, merge, pack_partial
from specjax_kernels.quantized import Quantization, Quantized, dequantize, in_blocks, quantize
from specjax_kernels.rows import Rows, prefill_and_decoding

# A `[columns, depth]` matrix, laid out as one backend's `pack` or `quantize` chose.
Weight: TypeAlias = Any
Queries: TypeAlias = Float[Array, "tokens heads dim"]
Logsumexp: TypeAlias = Float[Array, "tokens heads"]
Scores: TypeAlias = Float[Array, "batch kv_heads context"]


class RmsNorm(NamedTuple):
    scale: Float[Array, " size"]
    eps: float


def row_scales(x: Float[Array, "rows depth"]) -> Float[Array, "rows 1"]:
    """Powers of two that bring each row's largest value to about 2**14, near the top of float16's range."""
    _, exponents = jnp.frexp(lax.stop_gradient(abs(x).max(-1, keepdims=True)))
    return lax.bitcast_convert_type((exponents - 15 + 127).clip(1, 254) << 23, jnp.float32)


def swiglu(x: Float[Array, "*rows both"]) -> Float[Array, "*rows size"]:
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


@dataclasses.dataclass(frozen=True)
class Backend:
    """The kernels of one platform. Activations are float32. KV and weights are rounded, or in a dtype."""

    prefill_chunk: ClassVar[int] = 256  # the fewest tokens in a pass that keep the matmuls busy
    token_budget: ClassVar[int] = 256  # the tokens in a pass, by default, when prompts are long
    packed_prompts: ClassVar[int] = 8  # the most prompts in one pass
    largest_int8_pool: ClassVar[int] = 2**62  # values
    skips_dead_rows: ClassVar[bool] = False  # whether a matmul costs only its live rows

    @property
    def name(self) -> str:
        return "reference"

    def supports(self, dtype: DTypeLike) -> bool:
        """Whether weights and KV should be kept in this dtype. Only a GPU has float16 arithmetic."""
        return jnp.dtype(dtype) != jnp.float16 or jax.default_backend() == "gpu"

    def for_drafts(self) -> "Backend":
        """The same kernels, but free to round their activations where that is faster."""
        return self

    def pack(self, matrix: Float[Array | np.ndarray, "columns depth"]) -> Weight:
        """Lays a matrix out for `matmul` and `take`: on the host if it is NumPy's, and otherwise in JAX."""
        return matrix

    def pack_quantized(self, weight: Quantized) -> Quantized:
        """As `pack`, for a `Prequantized` matrix in the reference layout."""
        return weight

    def widened(self, weight: Quantized) -> Weight:
        """Returns a quantized matrix as a packed one in bfloat16, so that it can be rounded another way."""
        ids = jnp.arange(weight.columns + -weight.columns % EXPERT_COLUMNS).reshape(-1, EXPERT_COLUMNS)
        blocks = lax.map(lambda block: self.take(weight, block).astype(jnp.bfloat16), ids)
        return self.pack(blocks.reshape(-1, weight.depth)[: weight.columns])

    def quantize(self, weight: Weight, quantization: Quantization) -> Quantized:
        """Rounds a packed matrix, on the device. `matmul` and `take` accept the result."""
        return in_blocks(functools.partial(quantize, quantization=quantization), weight)

    def take(self, weight: Weight, ids: Int[Array, "*ids"]) -> Float[Array, "*ids depth"]:
        """Reads rows of a packed matrix, so that a tied output head can serve as the embedding table."""
        if not isinstance(weight, Quantized):
            return jnp.take(weight, ids, axis=0, mode="clip").astype(jnp.float32)
        return self._take_rounded(weight, ids.ravel().clip(0, weight.columns - 1)).reshape(
            *ids.shape, weight.depth
        )

    def _take_rounded(self, weight: Quantized, ids: Int[Array, " ids"]) -> Float[Array, "ids depth"]:
        return dequantize(jax.tree.map(lambda leaf: jnp.take(leaf, ids, axis=0, mode="clip"), weight))

    def matmul(
        self, x: Float[Array, "*rows depth"], weight: Weight, live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows columns"]:
        """`x @ matrix.T`. A row that is not live may be skipped, but it stays finite if it was."""
        rows = x.reshape(-1, x.shape[-1])
        if isinstance(weight, Quantized):
            return self._matmul_rounded(rows, weight).reshape(*x.shape[:-1], weight.columns)
        product = functools.partial(contract, "mk,nk->mn", stored=weight)
        if len(rows) == 1 and weight.dtype == jnp.bfloat16:
            # XLA's CPU matmul is ten times slower for one bfloat16 row than for two.
            out = lax.platform_dependent(rows, cpu=lambda r: product(r.repeat(2, 0))[:1], default=product)
        elif weight.dtype == jnp.float16:
            scales = row_scales(rows)
            out = product(rows / scales) * scales
        else:
            out = product(rows)
        return out.reshape(*x.shape[:-1], -1)

    def _matmul_rounded(self, x: Float[Array, "rows depth"], weight: Quantized) -> Float[Array, "rows columns"]:
        return contract("mk,nk->mn", x, dequantize(weight))

    def linear(
        self,
        x: Float[Array, "*rows inputs"],
        weight: Weight,
        live: Bool[Array, "*rows"],
        *,
        norm: RmsNorm | None = None,
        gated: bool = False,
        bias: Float[Array, " columns"] | None = None,
        residual: Float[Array, "*rows columns"] | None = None,
    ) -> Float[Array, "*rows columns"]:
        """A `matmul` with all that surrounds it in a transformer, so that a backend can make them one call.

        If `gated`, the two halves of `x` go through SwiGLU first, and otherwise `x` goes through any `norm`.
        """
        if gated:
            x = swiglu(x)
        elif norm is not None:
            x = self.rms_norm(x, norm)
        out = self.matmul(x, weight, live)
        out = out if bias is None else out + jnp.broadcast_to(bias, out.shape)
        return out if residual is None else out + residual

    def grouped_linear(
        self,
        x: Float[Array, "rows inputs"],
        weight: Weight,
        experts: Int[Array, " rows"],
        count: int,
        columns: int,
        gated: bool = False,
    ) -> Float[Array, "rows columns"]:
        """Multiplies each row by its own expert's matrix, and reads no expert that has no row.

        `weight` holds `count` of them, as experts.py says. A row whose expert is -1 gives zeros.
        """
        x, tiles = swiglu(x) if gated else x, Tiles.of(experts, count)
        scales = row_scales(x) if getattr(weight, "dtype", None) == jnp.float16 else 1.0
        return (
            tiles.gather(self._matmul_tiles(tiles.scatter(x / scales), weight, tiles, count))[:, :columns]
            * scales
        )

    def _matmul_tiles(
        self, x: Float[Array, "tiles size depth"], weight: Weight, tiles: Tiles, count: int
    ) -> Float[Array, "tiles size columns"]:
        is_rounded = isinstance(weight, Quantized)
        columns = (weight.columns if is_rounded else len(weight)) // count

        def one_tile(at: Int[Array, ""], out: Array) -> Array:
            def experts_part(leaf: Array) -> Array:
                size = len(leaf) // count
                return lax.dynamic_slice_in_dim(leaf, tiles.owners[at] * size, size)

            own = jax.tree.map(experts_part, weight)
            own = dataclasses.replace(own, columns=columns) if is_rounded else own
            return out.at[at].set(self.matmul(x[at], own, jnp.ones(tiles.size, jnp.bool_)))

        return lax.fori_loop(0, tiles.used, one_tile, jnp.zeros((*x.shape[:2], columns), jnp.float32))

    def rms_norm(self, x: Float[Array, "*rows size"], norm: RmsNorm) -> Float[Array, "*rows size"]:
        root = jnp.sqrt(self.row_sums(x * x) / x.shape[-1] + norm.eps)
        # The maximum keeps XLA from substituting rsqrt, whose rounding depends on the vector width.
        return x * (1 / jnp.maximum(root, 1e-30)) * jnp.broadcast_to(norm.scale, x.shape)

    def row_sums(self, x: Float[Array, "*rows depth"]) -> Float[Array, "*rows 1"]:
        return x.sum(-1, keepdims=True)

    def unsupported(self, head_dim: int, page_size: int) -> str | None:
        """Why these kernels cannot serve such a model, if they cannot."""
        return None

    def pool_dtype(self, dtype: jnp.dtype) -> jnp.dtype:
        """On a CPU, bfloat16 is kept as its bits: XLA would copy a bfloat16 pool twice at each write."""
        return jnp.dtype(jnp.uint16 if dtype == jnp.bfloat16 and jax.default_backend() == "cpu" else dtype)

    def allocate(self, count: int, shape: tuple[int, ...], dtype: jnp.dtype) -> tuple[Pool, ...]:
        """Makes `count` pools whose pages have this shape and undefined contents. Pages of int8 get scales."""

        def arrays(shape: tuple[int, ...], dtype: jnp.dtype) -> tuple[Array, ...]:
            if jax.debug_nans.value:  # That check reads unused slots too.
                return tuple(jnp.zeros(shape, dtype) for _ in range(count))
            return self.uninitialized(count, shape, dtype)

        pages = arrays(shape, self.pool_dtype(dtype))
        if dtype != jnp.int8:
            return tuple(map(Pool, pages))
        return tuple(map(Pool, pages, arrays((*shape[:-1], 2), jnp.dtype(jnp.float32))))

    def zeros(self, live: Bool[Array, " rows"], shape: tuple[int, ...]) -> Float[Array, "rows *shape"]:
        """Makes zeros for each live row. The other rows may hold anything, and then cost no time."""
        return jnp.zeros((len(live), *shape), jnp.float32)

    def uninitialized(self, count: int, shape: tuple[int, ...], dtype: jnp.dtype) -> tuple[Array, ...]:
        return tuple(lax.empty(shape, dtype) for _ in range(count))

    def write(
        self,
        pool: Pool,
        keys: Float[Array, "tokens kv_heads dim"],
        values: Float[Array, "tokens kv_heads dim"],
        rows: Rows,
    ) -> Pool:
        """Stores the rows' new tokens, as `pages.write` describes."""
        return write(pool, keys, values, rows)

    def attend(
        self,
        q: Queries,
        pool: Pool,
        rows: Rows,
        *,
        selected: Selection | None = None,
        window: int | None = None,
        scores: Scoring | None = None,
    ) -> Partial:
        """Attention of a flat run of queries over their rows' keys. Its work follows the rows' lengths.

        A token that belongs to no row gets `out` 0 and `logsumexp` -inf.

        With `selected`, the queries see only those tokens. To select whole pages, use `select_pages`.

        With a `window`, the query at position `p` sees only the keys after `p - window`. The work then follows
        the window, and the table's entries and the slots before it may hold anything.

        With `scores`, the result also holds the attention that the tokens drew, or 0 where no query sees. With
        a selection they cover the other tokens too, which takes a second pass over all the keys.
        """
        check_arguments(q, pool, rows, selected, window)
        if scores is None and selected is None and rows.decoding and not self.skips_dead_rows:
            return self._attend_apart(q, pool, rows, window)
        if scores is None:
            return self._attend(q, pool, rows, selected, window)
        if selected is None:
            return self._attend_and_score(q, pool, rows, window, scores)
        return self._scored(self._attend(q, pool, rows, selected, window), q, pool, rows, window, scores)

    def no_keys(self, q: Queries, batch: int) -> Running:
        """What the first call of `attend_next` starts from."""
        return Running(empty_partial(q.shape), jnp.zeros(batch, jnp.int32))

    def attend_next(
        self, so_far: Running, q: Queries, pool: Pool, rows: Rows, scores: Scoring | None = None
    ) -> tuple[Running, Float[Array, "batch kv_heads blocks"] | None]:
        """Goes on with the same queries' attention, over the keys that follow those `so_far`.

        With `scores`, it also returns the attention that the new keys drew, as a share of all the keys so far.
        """
        check_arguments(q, pool, rows, None, None)
        attended, sums = self._attend_next(so_far, q, pool, rows, scores)
        keys = so_far.keys + jnp.where(rows.counts > 0, rows.lengths, 0)
        return Running(attended._replace(scores=None), keys, sums), attended.scores

    def token_scores(
        self,
        q: Queries,
        pool: Pool,
        rows: Rows,
        logsumexp: Logsumexp,
        reduce: Reduce,
        *,
        window: int | None = None,
    ) -> Scores:
        """The attention probability that each token got, reduced over the queries and the GQA group.

        `logsumexp` is the one that `attend` gave for these queries. A token that no query sees scores 0.
        """
        check_arguments(q, pool, rows, None, window)
        return self._token_scores(q, pool, rows, jnp.broadcast_to(logsumexp, q.shape[:-1]), reduce, window)

    def _attend(
        self, q: Queries, pool: Pool, rows: Rows, selected: Selection | None, window: int | None
    ) -> Partial:
        """The kernel behind `attend`, which each backend overrides."""
        if selected is None:
            return pack_partial(attend_pages(rows.unpack(q), pool, rows, window), rows, len(q))
        return pack_partial(attend_tokens(rows.unpack(q), pool, rows, selected, window), rows, len(q))

    def _attend_apart(self, q: Queries, pool: Pool, rows: Rows, window: int | None) -> Partial:
        """Gives prompts and decoding rows a launch each, since tiles and splits are sized by the width."""
        assert rows.offsets is not None
        prefill, decoding = prefill_and_decoding(rows)
        places = jnp.where(decoding.counts > 0, rows.offsets[prefill.batch :], len(q))
        return jax.tree.map(
            lambda run, own: run.at[places].set(own, mode="drop"),
            self._attend(q, pool, prefill, None, window),
            self._attend(jnp.take(q, places, axis=0, mode="clip"), pool, decoding, None, window),
        )

    def _attend_and_score(
        self,
        q: Queries,
        pool: Pool,
        rows: Rows,
        window: int | None,
        scoring: Scoring,
        earlier: Partial | None = None,
    ) -> Partial:
        """`attend` with scores. A native kernel emits them itself, and so reads the keys only once.

        The attention over any `earlier` keys is merged in first, so that the scores are shares of all of them.
        """
        partial = after(earlier, self._attend(q, pool, rows, None, window))
        return self._scored(partial, q, pool, rows, window, scoring)

    def _attend_next(
        self, so_far: Running, q: Queries, pool: Pool, rows: Rows, scoring: Scoring | None
    ) -> tuple[Partial, Array | None]:
        """Also returns `Running.sums`, if the kernel carries any."""
        if scoring is None:
            return merge(so_far.attended, self.attend(q, pool, rows)), None
        return self._attend_and_score(q, pool, rows, None, scoring, so_far.attended), None

    def _scored(
        self, partial: Partial, q: Queries, pool: Pool, rows: Rows, window: int | None, scoring: Scoring
    ) -> Partial:
        scores = self._token_scores(q, pool, rows, partial.logsumexp, scoring.reduce, window)
        return partial._replace(scores=scoring.pooled(scores))

    def _token_scores(
        self, q: Queries, pool: Pool, rows: Rows, logsumexp: Logsumexp, reduce: Reduce, window: int | None
    ) -> Scores:
        """The kernel behind `token_scores`, which each backend overrides."""
        return score_pages(rows.unpack(q), pool, rows, rows.unpack(logsumexp), reduce, window)

    def top_positions(
        self,
        scores: Float[Array, "*rows context"],
        lengths: Int[Array, "*#rows"],
        counts: Int[Array, "*#rows"],
        size: int,
    ) -> Int[Array, "*rows size"]:
        """Where the `count` highest of each row's first `length` scores lie, in any order, and then -1.

        No score may be negative. Of equal scores, the earlier wins.
        """
        axis, most = scores.ndim - 1, min(size, scores.shape[-1])
        within = lax.broadcasted_iota(jnp.int32, scores.shape, axis) < lengths[..., None]
        _, best = lax.top_k(jnp.where(within, scores, -1.0), most)
        wanted = lax.broadcasted_iota(jnp.int32, best.shape, axis) < jnp.minimum(counts, lengths)[..., None]
        return jnp.pad(jnp.where(wanted, best, -1), [(0, 0)] * axis + [(0, size - most)], constant_values=-1)


def check_arguments(q: Queries, pool: Pool, rows: Rows, selected: Selection | None, window: int | None) -> None:
    """The native kernels trust their shapes, so a wrong one must not reach them."""
    if q.ndim != 3 or q.shape[1] % pool.kv_heads or q.shape[2] != pool.head_dim:
        raise TypeError(f"q {q.shape} is not [tokens, heads, dim] for pages of {pool.pages.shape}")
    per_row = [
        each.shape for each in (rows.lengths, rows.starts, rows.counts, rows.offsets) if each is not None
    ]
    if set(per_row) != {(rows.batch,)}:
        raise TypeError(f"a table of {rows.batch} rows does not fit fields of shapes {per_row}")
    if rows.offsets is None and len(q) != rows.batch * rows.width:
        raise TypeError(f"{len(q)} tokens are not {rows.batch} rows of {rows.width}, so the rows need offsets")
    scales = (*pool.pages.shape[:-1], 2) if pool.pages.dtype == jnp.int8 else None
    if (None if pool.scales is None else pool.scales.shape) != scales:
        raise TypeError(f"{pool.pages.dtype} pages of {pool.pages.shape} need scales of {scales}")
    if selected is not None and selected.shape[:-1] not in ((rows.batch, 1), (rows.batch, pool.kv_heads)):
        raise TypeError(
            f"a selection of {selected.shape} does not fit {rows.batch} rows of {pool.kv_heads} heads"
        )
    if window is not None and not 1 <= window <= NOWHERE:
        raise ValueError(f"a window must hold from 1 to {NOWHERE} tokens, not {window}")
