"""Lets the kernels read a pool that lies in pinned host memory, which a GPU can address over its link.

Only a kernel may touch such a pool: XLA would run any operation of its own, but a reshape, on the host.
"""

import jax
from jaxtyping import Array, Int

from specjax_kernels import log_weights, pages
from specjax_kernels.gpu import GpuBackend
from specjax_kernels.gpu.gather import take_rows
from specjax_kernels.gpu.kernels import is_addressable
from specjax_kernels.pages import Pool
from specjax_kernels.partial import Scoring
from specjax_kernels.reference import Backend, Queries
from specjax_kernels.rows import Rows


def reads_once(backend: Backend, q: Queries, pool: Pool, rows: Rows, scoring: Scoring | None) -> bool:
    """Whether attention can read this pool where it lies, with no key crossing the link twice.

    Only the arguments' shapes count. A CPU has no link, and a TPU's kernels cannot address the host.
    """
    if not isinstance(backend, GpuBackend):
        return backend.name != "tpu" and jax.default_backend() == "cpu"
    queries = q.shape[0] * q.shape[1] / (rows.batch * pool.kv_heads)
    scores_as_it_reads = scoring is None or log_weights.smaller_than_keys(
        queries, log_weights.keys_per_weight(scoring, pool), pool
    )
    return is_addressable(pool.pages) and scores_as_it_reads and backend.plan(q, pool, rows, None, 1).tiles == 1


def as_operand(backend: Backend, pool: Pool) -> Pool:
    """Returns the pool for `attend`. On a CPU both kinds of memory are one, so only its type changes."""
    return pool if backend.name == "gpu" else jax.device_put(pool, jax.memory.Space.Device)


def take_slots(backend: Backend, pool: Pool, slots: Int[Array, "*slots"]) -> Pool:
    """`pages.take_slots` for the result of `as_operand`. A negative slot gives anything, at no cost."""
    if not isinstance(backend, GpuBackend):
        return pages.take_slots(pool, slots)
    return jax.tree.map(lambda leaf: take_rows(leaf, slots, backend.interpret), pages.by_slot(pool))
