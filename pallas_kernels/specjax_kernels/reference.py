"""The kernel interface, and its plain XLA form that runs anywhere. Other backends override parts of it."""

import dataclasses
import functools
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax_kernels.pages import Pool, Rows, from_stored, stored_dtype
from specjax_kernels.partial import Partial, empty_partial, merge, softmax_parts

# A `[columns, depth]` matrix, laid out as one backend's `pack` chose.
Weight: TypeAlias = Any

KEYS_PER_BLOCK = 512


def contract(subscripts: str, x: Float[Array, "..."], stored: Float[Array, "..."]) -> Float[Array, "..."]:
    """An einsum in the stored operand's precision, accumulated in float32."""
    precision = lax.Precision.HIGHEST if stored.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts, x.astype(stored.dtype), stored, precision=precision, preferred_element_type=jnp.float32
    )


@dataclasses.dataclass(frozen=True)
class Backend:
    """Activations are float32 going in and coming out; weights and KV are bfloat16 or float32."""

    name: ClassVar[str] = "reference"
    prefill_chunk: ClassVar[int] = 256  # tokens; a default that suits the backend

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
        product = functools.partial(contract, "mk,nk->mn", stored=weight)
        if len(rows) == 1 and weight.dtype == jnp.bfloat16:
            # XLA's CPU matmul is ten times slower for one bfloat16 row than for two.
            out = lax.platform_dependent(rows, cpu=lambda r: product(r.repeat(2, 0))[:1], default=product)
        else:
            out = product(rows)
        return out.reshape(*x.shape[:-1], -1)

    def row_sums(self, x: Float[Array, "*rows depth"]) -> Float[Array, "*rows 1"]:
        return x.sum(-1, keepdims=True)

    def allocate(self, count: int, shape: tuple[int, ...], dtype: jnp.dtype) -> tuple[Pool, ...]:
        """Pools whose contents are undefined."""
        return tuple(lax.empty(shape, stored_dtype(dtype, jax.default_backend())) for _ in range(count))

    def attend(self, q: Float[Array, "batch width heads dim"], pool: Pool, rows: Rows) -> Partial:
        """Attention as `Rows` describes it, with work bounded by the live lengths."""
        return attend_pages(q, pool, rows)


def attend_block(
    q: Float[Array, "batch width heads dim"],
    tokens: Float[Array, "batch kv_heads keys key_and_value"],
    visible: Bool[Array, "batch width keys"],
) -> Partial:
    """Dense attention under a mask."""
    batch, width, _, dim = q.shape
    # Zero times a stale NaN is NaN, so unseen tokens are cleared as well as masked.
    keys, values = jnp.split(jnp.where(visible.any(1)[:, None, :, None], tokens, 0), 2, axis=-1)
    grouped = q.reshape(batch, width, tokens.shape[1], -1, dim)
    scores = contract("bwhgd,bhkd->bhwgk", grouped, keys) * dim**-0.5
    weights, logsumexp = softmax_parts(jnp.where(visible[:, None, :, None], scores, -jnp.inf), axis=-1)
    out = contract("bhwgk,bhkd->bhwgd", weights, values)
    return Partial(out.swapaxes(1, 2).reshape(q.shape), logsumexp.swapaxes(1, 2).reshape(q.shape[:-1]))


@jax.jit
def attend_pages(q: Float[Array, "batch width heads dim"], pool: Pool, rows: Rows) -> Partial:
    batch, width = q.shape[:2]
    _, kv_heads, page_size, _ = pool.shape
    pages_per_block = min(max(1, KEYS_PER_BLOCK // page_size), rows.table.shape[1])
    block = pages_per_block * page_size
    offsets = jnp.arange(width)[None]
    seen = jnp.minimum(rows.starts[:, None] + offsets + 1, rows.lengths[:, None])
    seen = jnp.where(offsets < rows.counts[:, None], seen, 0)

    def add_block(index: Int[Array, ""], so_far: Partial) -> Partial:
        pages = jnp.take(rows.table, index * pages_per_block + jnp.arange(pages_per_block), 1, mode="clip")
        tokens = from_stored(jnp.take(pool, pages, axis=0, mode="clip"))
        tokens = tokens.swapaxes(1, 2).reshape(batch, kv_heads, block, -1)
        visible = (index * block + jnp.arange(block))[None, None] < seen[..., None]
        return merge(so_far, attend_block(q, tokens, visible))

    return lax.fori_loop(0, (seen.max() + block - 1) // block, add_block, empty_partial(q.shape))
