"""Compiles the matmul of rounded weights, and the rounding, at an 8B model's sizes."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from scripts.common.random_models import BFLOAT16
from scripts.compilation import hlo
from scripts.compilation.results import Row
from scripts.compilation.virtual_devices import Program, VirtualDevices
from specjax_kernels import INT4, INT8, Backend, Quantization

DOWN, HEAD = jax.ShapeDtypeStruct((4096, 14336), BFLOAT16), jax.ShapeDtypeStruct((151936, 4096), BFLOAT16)
MATMULS = {
    "int4, 1 row": (INT4, 1, HEAD),
    "int4 with zeros, 64 rows": (Quantization(4, 128, zero_points=True), 64, DOWN),
    "int8, 512 rows": (INT8, 512, DOWN),
}
MOST_ROUNDING = 0.05  # temporaries, as a share of the matrix


def widens(devices: VirtualDevices, program: Program, weights: int, itemsize: int = 1) -> bool:
    """Whether a program may hold a widened copy of so many weights, with `itemsize` bytes or more for each."""
    if devices.only_lowers:
        return hlo.most_converted(program.text) >= weights
    return program.temporary >= weights * itemsize


def check_matmuls(devices: VirtualDevices) -> Iterator[Row]:
    def matmul(backend: Backend, kind: Quantization, rows: int, matrix: Any) -> tuple[bool, dict[str, object]]:
        weight = jax.eval_shape(lambda matrix: backend.quantize(matrix, kind), matrix)
        x, live = jax.ShapeDtypeStruct((rows, weight.depth), jnp.float32), jax.ShapeDtypeStruct((rows,), bool)
        program, figures = devices.compile_on_each(backend.matmul, x, weight, live)
        return widens(devices, program, matrix.size), figures

    for label, case in MATMULS.items():
        widened, figures = matmul(devices.backend, *case)
        yield Row(f"matmul, {label}", figures, {"widens the weights": widened})
    widened, figures = matmul(Backend(), INT4, 64, DOWN)
    yield Row("matmul, reference, must widen", figures, {"the check sees no widening": not widened})
    program, figures = devices.compile_on_each(lambda matrix: devices.backend.quantize(matrix, INT4), HEAD)
    most = MOST_ROUNDING * HEAD.size * HEAD.dtype.itemsize
    yield Row("rounding the head", figures, {"too much temporary": program.temporary > most})
