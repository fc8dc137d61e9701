"""The Pallas Triton kernel that turns the attention kernel's log weights into scores.

A program takes a strip of one request's weights, for one KV head. It reads only those of live queries and of
the keys that they see, where an XLA reduction would read all that there is room for.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from specjax_kernels.blockwise import Reduce
from specjax_kernels.gpu.kernels import Plan, Ref, load_request, place_rows
from specjax_kernels.rows import Rows
from specjax_kernels.softmax import probabilities
from specjax_kernels.tiles import ceil_div

ROWS, COLUMNS = 8, 256  # of the weights that a program loads at a time


def normalise(
    plan: Plan,
    reduce: Reduce,
    weights: Float[Array, "places columns"],
    logsumexp: Float[Array, " places"],
    rows: Rows,
    interpret: bool,
) -> Float[Array, "batch kv_heads columns"]:
    columns = weights.shape[1]
    return pl.pallas_call(
        functools.partial(kernel, plan, reduce),
        out_shape=jax.ShapeDtypeStruct((rows.batch, plan.kv_heads, columns), jnp.float32),
        grid=(pl.cdiv(columns, COLUMNS), plan.kv_heads, rows.batch),
        out_specs=pl.BlockSpec((None, None, columns), lambda strip, head, request: (request, head, 0)),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="specjax_normalise",
    )(weights, logsumexp, rows)


def kernel(plan: Plan, reduce: Reduce, weights: Ref, logsumexp: Ref, rows: Rows, out: Ref) -> None:
    request, first = load_request(plan, rows, pl.program_id(2)), pl.program_id(0) * COLUMNS
    columns, (end,) = first + jnp.arange(COLUMNS), logsumexp.shape
    place = place_rows(plan, rows, pl.program_id(2), end)

    def add_rows(index: Int[Array, ""], so_far: Float[Array, " columns"]) -> Array:
        own = index * ROWS + jnp.arange(ROWS)[:, None]
        places = place(own)
        stored = request.seen_by_row(own).touches(columns[None] * plan.summed, plan.summed)
        logs = triton.load(weights.at[places, columns[None]], mask=stored & (places < end), other=-jnp.inf)
        drawn = reduce(probabilities(logs, logsumexp[jnp.minimum(places, end - 1)]), 0)
        return so_far + drawn if reduce is jnp.sum else jnp.maximum(so_far, drawn)

    live = jnp.minimum(request.queries, plan.width) * plan.group
    seen = request.seen_by_tile(jnp.int32(0), plan.width * plan.group)
    steps = jnp.where(seen.touches(first * plan.summed, COLUMNS * plan.summed), ceil_div(live, ROWS), 0)
    scores = lax.fori_loop(0, steps, add_rows, jnp.zeros(COLUMNS, jnp.float32))
    triton.store(out.at[columns], scores, mask=columns < out.shape[0])
