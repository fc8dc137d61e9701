"""The kernel interface, and its plain XLA form that runs anywhere. Other backends override parts of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels.pages import Pool, Rows, Selection, from_stored, locate_selected, visible_counts
from specjax_kernels.partial import Partial, empty_partial, merge

# A `[columns, depth]` matrix, laid out as one backend's `pack` chose.
Weight: TypeAlias = Any
Queries: TypeAlias = Float[Array, "batch width heads dim"]
Tokens: TypeAlias = Float[Array, "batch kv_heads keys key_and_value"]
Visible: TypeAlias = Bool[Array, "batch #kv_heads width keys"]
Reduce: TypeAlias = Callable[..., Array]  # jnp.sum or jnp.max
Carry = TypeVar("Carry")

KEYS_PER_BLOCK = 512


def contract(subscripts: str, x: Float[Array, "..."], stored: Float[Array, "..."]) -> Float[Array, "..."]:
    """An einsum in the stored operand's precision, accumulated in float32."""
    precision = lax.Precision.HIGHEST if stored.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts, x.astype(stored.dtype), stored, precision=precision, preferred_element_type=jnp.float32
    )


def row_scales(x: Float[Array, "rows depth"]) -> Float[Array, "rows 1"]:
    """Powers of two that bring each row's largest value to about 2**14, near the top of float16's range."""
    _, exponents = jnp.frexp(lax.stop_gradient(abs(x).max(-1, keepdims=True)))
    return lax.bitcast_convert_type((exponents - 15 + 127).clip(1, 254) << 23, jnp.float32)


@dataclasses.dataclass(frozen=True)
class Backend:
    """Activations are float32. KV and weights are in a supported dtype, or weights int8."""

    prefill_chunk: ClassVar[int] = 256  # tokens; a default that suits the backend
    skips_dead_rows: ClassVar[bool] = False  # whether a matmul costs only its live rows

    @property
    def name(self) -> str:
        return "reference"

    def supports(self, dtype: DTypeLike) -> bool:
        """Whether weights and KV should be kept in this dtype. Only a GPU has float16 arithmetic."""
        return jnp.dtype(dtype) != jnp.float16 or jax.default_backend() == "gpu"

    def pack(self, matrix: Float[np.ndarray, "columns depth"]) -> Weight:
        """Lays a matrix out for `matmul` and `take`, on the host."""
        return matrix

    def take(self, weight: Weight, ids: Int[Array, "*ids"]) -> Float[Array, "*ids depth"]:
        """Rows of the matrix, so that a tied head is also the embedding table."""
        return jnp.take(weight, ids, axis=0, mode="clip").astype(jnp.float32)

    def matmul(
        self, x: Float[Array, "*rows depth"], weight: Weight, live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows columns"]:
        """`x @ matrix.T`. Rows that are not live may be skipped, and come out finite if they went in so."""
        rows = x.reshape(-1, x.shape[-1])
        if weight.dtype == jnp.int8:  # Exact in bfloat16.
            weight = weight.astype(jnp.bfloat16)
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

    def swiglu(
        self, gate_up: Float[Array, "*rows both"], live: Bool[Array, "*rows"]
    ) -> Float[Array, "*rows size"]:
        gate, up = jnp.split(gate_up, 2, axis=-1)
        return jax.nn.silu(gate) * up

    def row_sums(self, x: Float[Array, "*rows depth"]) -> Float[Array, "*rows 1"]:
        return x.sum(-1, keepdims=True)

    def unsupported(self, head_dim: int, page_size: int) -> str | None:
        """Why these kernels cannot serve such a model, if they cannot."""
        return None

    def pool_dtype(self, dtype: jnp.dtype) -> jnp.dtype:
        """On a CPU, bfloat16 is kept as its bits: XLA would copy a bfloat16 pool twice at each write."""
        return jnp.dtype(jnp.uint16 if dtype == jnp.bfloat16 and jax.default_backend() == "cpu" else dtype)

    def allocate(self, count: int, shape: tuple[int, ...], dtype: jnp.dtype) -> tuple[Pool, ...]:
        """Pools whose contents are undefined. `jax_debug_nans` reads even unused slots, so it gets zeros."""
        if jax.debug_nans.value:
            return tuple(jnp.zeros(shape, self.pool_dtype(dtype)) for _ in range(count))
        return self.uninitialized(count, shape, self.pool_dtype(dtype))

    def uninitialized(self, count: int, shape: tuple[int, ...], dtype: jnp.dtype) -> tuple[Pool, ...]:
        return tuple(lax.empty(shape, dtype) for _ in range(count))

    def attend(self, q: Queries, pool: Pool, rows: Rows) -> Partial:
        """Attention as `Rows` describes it, with work bounded by the live lengths."""

        def add(so_far: Partial, first: Array, tokens: Array, visible: Array) -> Partial:
            return merge(so_far, attend_block(q, tokens, visible))

        return fold_blocks(add, empty_partial(q.shape), pool, rows, q.shape[1])

    def attend_selected(self, q: Queries, pool: Pool, rows: Rows, selected: Selection) -> Partial:
        """`attend` over the selected tokens alone, reading no others. For pages, see `select_pages`."""
        slots, positions = locate_selected(pool, rows, selected)
        tokens = from_stored(jnp.take(pool.reshape(-1, pool.shape[-1]), slots, axis=0, mode="clip"))
        visible = positions[:, :, None] < visible_counts(rows, q.shape[1])[:, None, :, None]
        return attend_block(q, tokens, visible)

    def token_scores(
        self, q: Queries, pool: Pool, rows: Rows, logsumexp: Float[Array, "batch width heads"], reduce: Reduce
    ) -> Float[Array, "batch kv_heads context"]:
        """The attention probability that each token got, reduced over the queries and the GQA group.

        `logsumexp` is the one that `attend` gave. A token that no query sees scores 0.
        """
        batch, width = q.shape[:2]
        totals = logsumexp.reshape(batch, width, pool.shape[1], -1, 1).swapaxes(1, 2)

        def add(scores: Array, first: Array, tokens: Array, visible: Array) -> Array:
            gaps = masked_scores(q, tokens, visible) - jnp.where(totals == -jnp.inf, 0.0, totals)
            return lax.dynamic_update_slice_in_dim(scores, reduce(jnp.exp(gaps), (2, 3)), first, axis=2)

        context, block = rows.table.shape[1] * pool.shape[2], block_size(pool, rows)
        zeros = jnp.zeros((batch, pool.shape[1], context + -context % block), jnp.float32)
        return fold_blocks(add, zeros, pool, rows, width)[..., :context]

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


def masked_scores(
    q: Queries, tokens: Tokens, visible: Visible
) -> Float[Array, "batch kv_heads width group keys"]:
    batch, width, _, dim = q.shape
    grouped = q.reshape(batch, width, tokens.shape[1], -1, dim)
    scores = contract("bwhgd,bhkd->bhwgk", grouped, tokens[..., :dim]) * dim**-0.5
    return jnp.where(visible[:, :, :, None], scores, -jnp.inf)


def softmax_parts(scores: Float[Array, "..."], axis: int) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """Softmax and logsumexp, giving 0 and -inf where every score is -inf."""
    top = lax.stop_gradient(scores).max(axis, keepdims=True)
    weights = jnp.exp(scores - jnp.where(top == -jnp.inf, 0.0, top))
    total = jnp.where(top == -jnp.inf, 1.0, weights.sum(axis, keepdims=True))
    return weights / total, (top + jnp.log(total)).squeeze(axis)


def attend_block(q: Queries, tokens: Tokens, visible: Visible) -> Partial:
    """Dense attention under a mask."""
    # Zero times a stale NaN is NaN, so unseen tokens are cleared as well as masked.
    tokens = jnp.where(visible.any(2)[..., None], tokens, 0)
    weights, logsumexp = softmax_parts(masked_scores(q, tokens, visible), axis=-1)
    out = contract("bhwgk,bhkd->bhwgd", weights, tokens[..., q.shape[-1] :])
    return Partial(out.swapaxes(1, 2).reshape(q.shape), logsumexp.swapaxes(1, 2).reshape(q.shape[:-1]))


def block_size(pool: Pool, rows: Rows) -> int:
    page_size = pool.shape[2]
    return page_size * min(max(1, KEYS_PER_BLOCK // page_size), rows.table.shape[1])


def fold_blocks(
    add: Callable[[Carry, Int[Array, ""], Tokens, Visible], Carry],
    start: Carry,
    pool: Pool,
    rows: Rows,
    width: int,
) -> Carry:
    """Calls `add(carry, first position, tokens, visible)` on each block of keys that some query sees."""
    _, kv_heads, page_size, _ = pool.shape
    block, seen = block_size(pool, rows), visible_counts(rows, width)

    def one_block(index: Int[Array, ""], carry: Carry) -> Carry:
        entries = index * (block // page_size) + jnp.arange(block // page_size)
        pages = jnp.take(pool, jnp.take(rows.table, entries, axis=1, mode="clip"), axis=0, mode="clip")
        tokens = from_stored(pages).swapaxes(1, 2).reshape(len(seen), kv_heads, block, -1)
        positions = index * block + jnp.arange(block)
        return add(carry, index * block, tokens, positions[None, None, None] < seen[:, None, :, None])

    return lax.fori_loop(0, (seen.max() + block - 1) // block, one_block, start)
