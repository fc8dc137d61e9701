"""Fits the cost model to timed passes of the target."""

import itertools
import statistics
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int
from scipy.optimize import nnls

from specjax.costs import Costs, Work
from specjax.hosts import agree
from specjax.kv import paged
from specjax.memory import free_bytes
from specjax.models.transformer import Block, Model, unembed
from specjax.progress import track
from specjax_kernels import PAGE_SIZE

SHAPES = ((1, 1), (9, 3), (9, 9))  # a compiled width, and the live tokens in each row of it
SWEEPS = 5
CPU_KEYS, ACCELERATOR_KEYS = 2**12, 2**17  # in the longest pass; enough to show beside the weights


def timed_rows(batch: int) -> int:
    """A power of 4, so that like batch sizes share a calibration."""
    return 4 ** -(-(batch - 1).bit_length() // 2)


@jax.jit(donate_argnames="pools")
def one_pass(
    model: Model, pools: paged.Pools, table: Int[Array, "batch table_width"], block: Block
) -> tuple[paged.Pools, Int[Array, "batch width"]]:
    pools, hidden, _ = paged.extend(model, pools, table, block)
    return pools, unembed(model, hidden, block.live).argmax(-1)


@jax.jit(static_argnames="pages")
def zeroed_pools(model: Model, pages: int) -> paged.Pools:
    """Memory that was never written would read faster than real KV."""
    return jax.tree.map(jnp.zeros_like, paged.allocate(model, pages, PAGE_SIZE))


def measure_costs(model: Model, batch: int) -> Costs:
    """Sweeps go over every case in turn, so that drift in the machine touches all alike."""
    room = free_bytes(model.split.devices) // 2 // paged.bytes_per_token(model.split, model.dtype)
    keys = min(room, CPU_KEYS if jax.default_backend() == "cpu" else ACCELERATOR_KEYS)
    pages = agree(max(2, keys // PAGE_SIZE))
    pools = zeroed_pools(model, pages)
    cases = list(itertools.product(sorted({1, batch}), SHAPES, (0, pages // 2, pages - 1)))
    times: list[list[float]] = [[] for _ in cases]
    works = []
    for index, (rows, (width, count), full) in track(
        list(enumerate(cases)) * (1 + SWEEPS), "Timing the target on this device"
    ):
        row = np.arange(batch, dtype=np.int32)
        table = (row[:, None] * max(1, pages // rows) + np.arange(pages, dtype=np.int32)) % pages
        start = full * PAGE_SIZE // rows
        fields = (
            np.ones((batch, width)),
            np.full(batch, start),
            (row < rows) * count,
            np.full(batch, start + width),
        )
        block = jax.tree.map(np.int32, Block(*fields))  # type: ignore[arg-type]
        began = time.perf_counter()
        pools, _ = jax.block_until_ready(one_pass(model, pools, table, block))
        times[index].append(time.perf_counter() - began)
        works.append(Work(passes=1.0).plus(Work.of_pass(count, start + count)._replace(passes=0.0), rows))
    return fit_costs(
        works[: len(cases)], [statistics.median(each[1:]) for each in times]
    )  # The first compiles.


def fit_costs(works: Sequence[Work], seconds: Sequence[float]) -> Costs:
    """Least squares on the relative errors, with no cost below zero."""
    amounts = np.array(works, np.float64) / np.array(seconds)[:, None]
    scale = amounts.max(0)
    fitted = nnls(amounts / scale, np.ones(len(works)))[0] / scale
    per_pass, per_token, per_key, per_pair = (float(f"{cost:.3g}") for cost in fitted)
    return Costs(per_pass=per_pass, per_token=per_token, per_key=per_key, per_pair=per_pair)
