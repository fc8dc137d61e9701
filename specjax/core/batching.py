"""Makes `jax.vmap` of a function of a batch run as one larger batch."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from specjax.core.arguments import Requests
from specjax.core.sharding import RowWise, Tree, replicated, row_axes, with_row_axes
from specjax.core.state import Params


def folding_vmap(run: RowWise[Tree]) -> RowWise[Tree]:
    """Gives `run` a rule for `vmap` that folds the mapped axis into the rows.

    JAX's own rule would call each kernel once for each element, and copy the KV at every turn of the loop.
    """
    folding = jax.custom_batching.custom_vmap(run)

    @folding.def_vmap
    def rule(size: int, is_mapped: list[Any], params: Params, requests: Requests) -> tuple[Tree, Any]:
        leaves = zip(jax.tree.leaves((params, requests)), jax.tree.leaves(is_mapped), strict=True)
        axes = next(row_axes(leaf) for leaf, mapped in leaves if mapped)
        requests = jax.tree.map(
            lambda leaf, mapped: leaf if mapped else jnp.broadcast_to(leaf, (size, *leaf.shape)),
            replicated(requests),
            is_mapped[1],
        )
        if any(jax.tree.leaves(is_mapped[0])):
            result = one_at_a_time(folding, params, is_mapped[0], requests)
        else:
            rows = folding(params, jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), requests))
            result = jax.tree.map(lambda leaf: leaf.reshape(size, -1, *leaf.shape[1:]), rows)
        return with_row_axes(result, axes), jax.tree.map(lambda _: True, result)

    return folding


def one_at_a_time(run: RowWise[Tree], params: Params, is_mapped: Params, requests: Requests) -> Tree:
    """Maps `run` over weights in a loop, since rows that have different weights cannot share a batch."""

    def one(element: tuple[jax.Array, Requests]) -> Tree:
        index, own = element
        return run(jax.tree.map(lambda leaf, mapped: leaf[index] if mapped else leaf, params, is_mapped), own)

    return lax.map(one, (jnp.arange(len(requests.lengths)), requests))
