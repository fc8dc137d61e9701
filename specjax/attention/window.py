"""Attention over a row's newest tokens, wherever in their pages they begin."""

import jax.numpy as jnp

from specjax.models.transformer import Heads
from specjax_kernels import Backend, Partial, Pool, Rows, merge, skip_pages


def attend_before(backend: Backend, q: Heads, pool: Pool, rows: Rows, window: int | None) -> Partial:
    """Attends to the last `window` tokens of each row. All of a row's queries see the same keys."""
    page_size = pool.page_size
    if window is None or window >= rows.table.shape[1] * page_size:
        return backend.attend(q, pool, rows)
    first = (rows.lengths - window).clip(0)
    pages = -(-first // page_size)
    # The window begins inside a page, whose tokens are picked one by one.
    loose = first[:, None] + jnp.arange(min(window, page_size))[None]
    loose = jnp.where(loose < (pages * page_size)[:, None], loose, -1)
    return merge(
        backend.attend(q, pool, skip_pages(rows, pages, page_size)),
        backend.attend(q, pool, rows, selected=loose[:, None]),
    )
