"""Fits the cost model to timed passes of the target."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from scipy.optimize import nnls

from specjax.core.costs import Costs, Work
from specjax.kv import paged
from specjax.models.transformer import Model, TokenBatch, unembed
from specjax.sampling.settings import top_token
from specjax.utils.free_memory import free_bytes
from specjax.utils.progress import track
from specjax_kernels import PAGE_SIZE

SHAPES = ((1, 1), (9, 3), (9, 9))  # a compiled width, and the live tokens in each row of it
SWEEPS = 5
# The larger batch, and the keys of the longest pass: enough of each to show beside the weights.
ON_A_CPU, ON_AN_ACCELERATOR = (4, 2**12), (64, 2**17)


class Case(NamedTuple):
    table: Int[np.ndarray, "batch table_width"]
    block: TokenBatch
    work: Work


@jax.jit(donate_argnames="pools")
def one_pass(
    model: Model, pools: paged.Pools, table: Int[Array, "batch table_width"], block: TokenBatch
) -> tuple[paged.Pools, Int[Array, "batch width"]]:
    pools, hidden, *_ = paged.extend(model, pools, table, block)
    return pools, top_token(unembed(model, hidden, block.live))


@jax.jit(static_argnames="pages")
def zeroed_pools(model: Model, pages: int) -> paged.Pools:
    """Memory that was never written would read faster than real KV."""
    return jax.tree.map(jnp.zeros_like, paged.allocate(model, pages, PAGE_SIZE))


def measure_costs(model: Model) -> Costs:
    """Sweeps go over every case in turn, so that drift in the machine touches all alike."""
    batch, keys = ON_A_CPU if jax.default_backend() == "cpu" else ON_AN_ACCELERATOR
    room = free_bytes(model.parallel.devices) // 2 // paged.bytes_per_token(model.parallel, model.dtype)
    pages = max(2, min(room, keys) // PAGE_SIZE)
    cases = [
        make_case(pages, rows, *shape, full)
        for rows in (1, batch)
        for shape in SHAPES
        for full in (0, pages // 2, pages - 1)
    ]
    pools, times = zeroed_pools(model, pages), []
    for case in track(cases * (1 + SWEEPS), "Timing the target on this device"):
        start = time.perf_counter()
        pools, _ = jax.block_until_ready(one_pass(model, pools, case.table, case.block))
        times.append(time.perf_counter() - start)
    sweeps = np.reshape(times, (-1, len(cases)))[1:]  # The first compiles.
    return fit_costs([case.work for case in cases], np.median(sweeps, axis=0).tolist())


def make_case(pages: int, rows: int, width: int, count: int, full: int) -> Case:
    """The rows share out `full` of the pool's pages."""
    start, each = full * PAGE_SIZE // rows, np.ones(rows, np.int32)
    table = (np.arange(rows)[:, None] * max(1, pages // rows) + np.arange(pages)[None]) % pages
    fields: Any = np.ones((rows, width), np.int32), each * start, each * count, each * (start + width)
    work = Work.of_pass(count, start + count)
    return Case(table.astype(np.int32), TokenBatch(*fields), Work().plus(work, rows)._replace(passes=1.0))


def fit_costs(works: Sequence[Work], seconds: Sequence[float]) -> Costs:
    """Least squares on the relative errors, with no cost below zero."""
    amounts = np.array(works, np.float64) / np.array(seconds)[:, None]
    scale = amounts.max(0)
    fitted = nnls(amounts / scale, np.ones(len(works)))[0] / scale
    per_pass, per_token, per_key, per_pair = (float(f"{cost:.3g}") for cost in fitted)
    return Costs(per_pass=per_pass, per_token=per_token, per_key=per_key, per_pair=per_pair)
