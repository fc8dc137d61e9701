"""The flat list of work of an attention launch. An item is one split of one request's keys.

A request gets items in proportion to its keys, so one long request fills the chip however many rows are
compiled. The list follows from the lengths alone and its results are merged in order, so they repeat.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int


class Work(NamedTuple):
    """A request's items are consecutive, and it has at least one. Any items left at the end do nothing."""

    requests: Int[Array, " items"]
    firsts: Int[Array, " batch"]  # each request's first item
    splits: Int[Array, " batch"]  # and how many it has


def most_items(batch: int, at_once: int, most_splits: int) -> int:
    """Beyond its first, a request has fewer items than it has fair shares, and there are `at_once` of those."""
    return min(batch + at_once - 1, batch * most_splits)


def list_work(blocks: Int[Array, " batch"], fair_share: Int[Array, "1"], most_splits: int, items: int) -> Work:
    splits = (-(-blocks // jnp.maximum(fair_share, 1))).clip(1, most_splits)
    ends = splits.cumsum()
    return Work((jnp.arange(items)[:, None] >= ends[None, :-1]).sum(1), ends - splits, splits)
