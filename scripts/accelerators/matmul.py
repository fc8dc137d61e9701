"""Times the matmul of rounded weights beside that of bfloat16 ones."""

import statistics
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scripts.accelerators.attention import TURNS, timer
from scripts.accelerators.sizes import Sizes
from scripts.common.timing import interleave
from specjax.diagnostics import kernels
from specjax_kernels import INT4, INT8, Backend


def time_matmul(backend: Backend, sizes: Sizes) -> Iterator[dict[str, Any]]:
    """Each row also has the rounded matmuls' errors, since their kernels change with the number of rows."""
    matmul, quantize = backend.for_drafts().matmul, jax.jit(backend.quantize, static_argnums=1)
    for columns, depth in sizes.matrices:
        matrix = np.random.default_rng(0).standard_normal((columns, depth), np.float32).astype(jnp.bfloat16)
        whole, count = jax.device_put(backend.pack(matrix)), min(32, sizes.rotated_bytes // matrix.nbytes)
        rounded = {kind.name: quantize(whole, kind) for kind in (INT8, INT4)}
        exact = {name: jax.jit(backend.take)(each, jnp.arange(columns)) for name, each in rounded.items()}
        copies = {
            name: jax.tree.map(jnp.copy, [each] * count)
            for name, each in {"bfloat16": whole, **rounded}.items()
        }
        for rows in sizes.matmul_rows:
            x, live = jax.random.normal(jax.random.key(0), (rows, depth)), jnp.ones(rows, jnp.bool_)
            calls = {name: timer(kernels.chained(matmul, x, each, live)) for name, each in copies.items()}
            times = {
                name: statistics.median(each) / count for name, each in interleave(calls, range(TURNS)).items()
            }
            row: dict[str, Any] = {"columns": columns, "depth": depth, "rows": rows}
            row |= {f"{name}_microseconds": 1e6 * seconds for name, seconds in times.items()}
            for name, weight in rounded.items():
                expected = Backend().matmul(x, exact[name], live)
                row[f"{name}_error"] = kernels.relative_error(jax.jit(matmul)(x, weight, live), expected)
            yield row | {"int4_gigabytes_per_second": matrix.size * INT4.itemsize / times["int4"] / 1e9}
