"""Fits the cost model to timed passes of the target."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.core.costs import Costs, Roofline, Work
from specjax.kv.paged import PagedKV
from specjax.kv.sizes import bytes_per_token
from specjax.kv.tables import PageTable
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Model, unembed
from specjax.sampling.filters import top_token
from specjax.utils.free_memory import free_bytes
from specjax.utils.progress import track
from specjax_kernels import PAGE_SIZE

SHAPES = ((1, 1), (9, 3), (9, 9))  # a compiled width, and the live tokens in each row of it
SWEEPS = 5
OVERLAPS = 1, 2, 3, 5
# The larger batch size, and the keys of the longest pass. Both are large enough that their cost can be told
# from that of reading the weights.
ON_A_CPU, ON_AN_ACCELERATOR = (4, 2**12), (64, 2**17)


class Case(NamedTuple):
    table: PageTable
    inputs: TokenBatch
    work: Work


@jax.jit(donate_argnames="kv")
def one_pass(
    model: Model, kv: PagedKV, table: PageTable, inputs: TokenBatch
) -> tuple[PagedKV, Int[Array, " tokens"]]:
    kv, outputs = kv.extend(model, table, inputs)
    return kv, top_token(unembed(model, outputs.hidden, inputs.live))


@jax.jit(static_argnames="pages")
def zeroed_kv(model: Model, pages: int) -> PagedKV:
    """Allocates KV and writes zeros to it, since memory that was never written reads faster than real KV."""
    return jax.tree.map(jnp.zeros_like, PagedKV.allocate(model, pages, PAGE_SIZE))


def measure_costs(model: Model) -> Costs:
    """Times passes of several shapes, and fits `Costs` to them.

    Each sweep runs every case once, so that drift in the machine's speed affects all cases alike.
    """
    batch, keys = ON_A_CPU if jax.default_backend() == "cpu" else ON_AN_ACCELERATOR
    room = free_bytes(model.parallel.devices) // 2 // bytes_per_token(model.parallel, model.kv_dtype)
    pages = max(2, min(room, keys) // PAGE_SIZE)
    cases = [
        make_case(pages, rows, *shape, full)
        for rows in (1, batch)
        for shape in SHAPES
        for full in (0, pages // 2, pages - 1)
    ]
    kv, times = zeroed_kv(model, pages), []
    for case in track(cases * (1 + SWEEPS), "Timing the target on this device"):
        start = time.perf_counter()
        kv, _ = jax.block_until_ready(one_pass(model, kv, case.table, case.inputs))
        times.append(time.perf_counter() - start)
    sweeps = np.reshape(times, (-1, len(cases)))[1:]  # The first compiles.
    return fit_costs([case.work for case in cases], np.median(sweeps, axis=0).tolist())


def make_case(pages: int, rows: int, width: int, count: int, full: int) -> Case:
    """Builds a pass of `rows` rows to time, whose contexts fill `full` of the pool's pages between them."""
    start, each = full * PAGE_SIZE // rows, np.ones(rows, np.int32)
    table = (np.arange(rows)[:, None] * max(1, pages // rows) + np.arange(pages)[None]) % pages
    fields: Any = np.ones((rows, width), np.int32), each * start, each * count, each * (start + width)
    work = Work.of_pass(count, start + count)
    # On the host, as an engine passes them.
    on_host = jax.device_get((PageTable.of(jnp.asarray(table, jnp.int32)), TokenBatch.of(*fields)))
    return Case(on_host[0], on_host[1], work.batched(rows))


def fit_costs(works: Sequence[Work], seconds: Sequence[float]) -> Costs:
    """Fits the costs by least squares on the relative errors, at whichever overlap fits best."""
    from scipy.optimize import least_squares  # Importing it would add a quarter of a second to every start.

    amounts, times = np.array(works, np.float64).T, np.array(seconds)
    units = 1 / (amounts[:4] / times).max(1)  # the most that each cost could be

    def errors(shares: np.ndarray, overlap: int) -> Any:
        return Roofline(*shares * units)._replace(overlap=overlap).time(Work(*amounts)) / times - 1

    fits = {
        overlap: least_squares(errors, np.full(4, 0.5), bounds=(0, np.inf), args=[overlap])
        for overlap in OVERLAPS
    }
    overlap = min(fits, key=lambda each: fits[each].cost)
    per_pass, per_token, per_key, per_pair = (float(f"{each:.3g}") for each in fits[overlap].x.round(6) * units)
    return Costs(per_pass=per_pass, per_token=per_token, per_key=per_key, per_pair=per_pair, overlap=overlap)
