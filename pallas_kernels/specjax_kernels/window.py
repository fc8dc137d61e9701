"""Bounds the work of a sliding window by cutting each row down to the pages that the window touches."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax_kernels.rows import Rows, skip_pages, window_start


def trim_rows(rows: Rows, window: int | None, page_size: int) -> Rows:
    """Rows that give the same attention under this window, with tables no wider than it needs."""
    if window is None:
        return rows
    skipped = window_start(rows.starts, window) // page_size
    later = skip_pages(rows, skipped, page_size)
    # The first key may be the last one of its page.
    table = later.table[:, : (window + rows.width - 2 + page_size - 1) // page_size + 1]
    return dataclasses.replace(later, table=table, starts=rows.starts - skipped * page_size)


def untrim_scores(
    scores: Float[Array, "batch kv_heads trimmed"],
    rows: Rows,
    window: int | None,
    page_size: int,
    summed: int = 1,
) -> Float[Array, "batch kv_heads context"]:
    """Moves the scores of trimmed rows back to their tokens' positions in `rows`. Other tokens score 0.

    Each score stands for `summed` tokens of one page.
    """
    if window is None:
        return scores
    by_page = scores.reshape(*scores.shape[:2], -1, page_size // summed)
    pages = jnp.arange(rows.table.shape[1])[None] - (window_start(rows.starts, window) // page_size)[:, None]
    pages = jnp.where(pages < 0, by_page.shape[2], pages)[:, None, :, None]  # A negative index would wrap.
    return jnp.take_along_axis(by_page, pages, 2, mode="fill", fill_value=0).reshape(*scores.shape[:2], -1)
