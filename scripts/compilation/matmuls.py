"""Compiles the matmul of rounded weights, and the rounding, at an 8B model's sizes."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scripts.common.random_models import BFLOAT16, with_sharding
from scripts.compilation import hlo
from scripts.compilation.virtual_devices import Program, VirtualDevices
from specjax.models.parallel import REPLICATED
from specjax_kernels import INT4, INT8, Backend, Quantization

DOWN, HEAD = jax.ShapeDtypeStruct((4096, 14336), BFLOAT16), jax.ShapeDtypeStruct((151936, 4096), BFLOAT16)
MATMULS = {
    "int4, 1 row": (INT4, 1, HEAD),
    "int4 with zeros, 64 rows": (Quantization(4, 128, zero_points=True), 64, DOWN),
    "int8, 512 rows": (INT8, 512, DOWN),
}
MOST_ROUNDING = 0.05  # temporaries, as a share of the matrix


class Row(NamedTuple):
    label: str
    figures: dict[str, object]
    faults: dict[str, bool]


def widens(devices: VirtualDevices, program: Program, weights: int, itemsize: int = 1) -> bool:
    """Whether a program may hold a widened copy of so many weights, with `itemsize` bytes or more for each."""
    if devices.only_lowers:
        return hlo.most_converted(program.text) >= weights
    return program.temporary >= weights * itemsize


def check_matmuls(devices: VirtualDevices) -> Iterator[Row]:
    def compiled(function: Callable[..., Any], *shapes: Any) -> tuple[Program, dict[str, object]]:
        start, shapes = time.perf_counter(), with_sharding(shapes, jax.NamedSharding(devices.mesh, REPLICATED))
        # XLA cannot partition a kernel by itself, even one that every device runs whole.
        on_each = jax.shard_map(
            function, mesh=devices.mesh, in_specs=REPLICATED, out_specs=REPLICATED, check_vma=False
        )
        program = devices.compile(jax.jit(on_each).trace(*shapes))
        return program, devices.figures(program) | {"Seconds": f"{time.perf_counter() - start:.0f}"}

    def matmul(backend: Backend, kind: Quantization, rows: int, matrix: Any) -> tuple[bool, dict[str, object]]:
        weight = jax.eval_shape(lambda matrix: backend.quantize(matrix, kind), matrix)
        x, live = jax.ShapeDtypeStruct((rows, weight.depth), jnp.float32), jax.ShapeDtypeStruct((rows,), bool)
        program, figures = compiled(backend.matmul, x, weight, live)
        return widens(devices, program, matrix.size), figures

    for label, case in MATMULS.items():
        widened, figures = matmul(devices.backend, *case)
        yield Row(f"matmul, {label}", figures, {"widens the weights": widened})
    widened, figures = matmul(Backend(), INT4, 64, DOWN)
    yield Row("matmul, reference, must widen", figures, {"the check sees no widening": not widened})
    program, figures = compiled(lambda matrix: devices.backend.quantize(matrix, INT4), HEAD)
    most = MOST_ROUNDING * HEAD.size * HEAD.dtype.itemsize
    yield Row("rounding the head", figures, {"too much temporary": program.temporary > most})
