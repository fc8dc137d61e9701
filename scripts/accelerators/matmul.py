"""Times the matmul of rounded weights beside that of bfloat16 ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from scripts.accelerators.attention import microseconds
from scripts.accelerators.jobs import Job, Row, unprepared
from scripts.accelerators.sizes import Sizes
from specjax.diagnostics import kernels
from specjax_kernels import INT4, INT8, Backend


def matmul_job(columns: int, depth: int, rows: int, sizes: Sizes, backend: Backend) -> Job:
    measure = functools.partial(time_matmul, columns, depth, rows, sizes, backend)
    return unprepared("matmul", {"columns": columns, "depth": depth, "rows": rows}, measure, seconds=5)


def time_matmul(columns: int, depth: int, rows: int, sizes: Sizes, backend: Backend) -> Row:
    """It also gives the rounded matmuls' errors, since their kernels change with the number of rows."""
    matmul, quantize = backend.for_drafts().matmul, jax.jit(backend.quantize, static_argnums=1)
    matrix = np.array(jax.random.normal(jax.random.key(1), (columns, depth), jnp.bfloat16))
    whole, count = jax.device_put(backend.pack(matrix)), min(32, sizes.rotated_bytes // matrix.nbytes)
    rounded = {kind.name: quantize(whole, kind) for kind in (INT8, INT4)}
    x, live = jax.random.normal(jax.random.key(0), (rows, depth)), jnp.ones(rows, jnp.bool_)
    calls = {
        name: kernels.chained(matmul, x, jax.tree.map(jnp.copy, [each] * count), live)
        for name, each in {"bfloat16": whole, **rounded}.items()
    }
    row = microseconds(calls, count)
    for name, weight in rounded.items():
        expected = Backend().matmul(x, jax.jit(backend.take)(weight, jnp.arange(columns)), live)
        row[f"{name}_error"] = kernels.relative_error(jax.jit(matmul)(x, weight, live), expected)
    return row | {"int4_gigabytes_per_second": matrix.size * INT4.itemsize / row["int4_microseconds"] / 1e3}
