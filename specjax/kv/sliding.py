"""Attention over a cache through a window that moves with each query."""

import jax
from jaxtyping import Array, Float

from specjax.kv.paged import PagedKV
from specjax.kv.scores import Reach
from specjax_kernels import Backend, Partial, Rows


def attend_sliding(
    kv: PagedKV,
    backend: Backend,
    layer: int,
    q: Float[Array, "batch width heads dim"],
    reach: Reach,
    window: int | None,
) -> Partial:
    """Like `PagedKV.attend`, but each query's window ends at its own position, past the cached tokens."""
    rows = Rows(reach.table.pages, reach.lengths, reach.lengths, reach.counts, q.shape[1])
    attended = backend.attend(q.reshape(-1, *q.shape[2:]), kv.pools[layer], rows, window=window)
    return jax.tree.map(rows.unpack, attended)
