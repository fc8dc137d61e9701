"""Turns the TPU attention kernel's log weights into scores, in XLA."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax_kernels.blockwise import Reduce
from specjax_kernels.rows import Rows
from specjax_kernels.softmax import probabilities
from specjax_kernels.tiles import Request, ceil_div
from specjax_kernels.tpu.kernels import Plan

STEPS = 8  # that cover the table's width; those past the longest row are skipped


def normalise(
    plan: Plan,
    reduce: Reduce,
    weights: Float[Array, "blocks batch packs rows lanes"],
    logsumexp: Float[Array, "batch kv_heads rows"],
    rows: Rows,
) -> Float[Array, "batch kv_heads columns"]:
    """A pack's lanes hold a block's weights for one KV head after another. Unseen ones are undefined."""
    (blocks, batch, packs, count, lanes), kv_heads = weights.shape, logsumexp.shape[1]
    step, columns = -(-blocks // STEPS), plan.block // plan.summed
    totals = jnp.pad(logsumexp, ((0, 0), (0, -kv_heads % (lanes // columns)), (0, 0)))
    totals = totals.reshape(batch, packs, -1, count).swapaxes(2, 3).repeat(columns, axis=3)

    def add_blocks(index: Int[Array, ""], scores: Array) -> Array:
        first = jnp.minimum(index * step, blocks - step)
        logs = lax.dynamic_slice_in_dim(weights, first, step)
        block, row, lane = (lax.broadcasted_iota(jnp.int32, logs.shape, axis) for axis in (0, 3, 4))
        length, start, queries = (
            each.reshape(1, batch, 1, 1, 1) for each in (rows.lengths, rows.starts, rows.counts)
        )
        seen = Request(length, start, queries.clip(max=rows.width), plan.group, plan.window).seen_by_row(row)
        stored = seen.touches((first + block) * plan.block + lane % columns * plan.summed, plan.summed)
        drawn = reduce(probabilities(jnp.where(stored, logs, -jnp.inf), totals[None]), 3)
        return lax.dynamic_update_slice_in_dim(scores, drawn, first, axis=0)

    steps = ceil_div(jnp.where(rows.counts > 0, rows.lengths, 0).max(), step * plan.block)
    scores = lax.fori_loop(0, steps, add_blocks, jnp.zeros((blocks, batch, packs, lanes), jnp.float32))
    by_head = scores.reshape(blocks, batch, -1, columns)[:, :, :kv_heads]
    return by_head.transpose(1, 2, 0, 3).reshape(batch, kv_heads, -1)
