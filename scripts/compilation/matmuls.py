"""Compiles the matmul of rounded weights, and the rounding, at an 8B model's sizes."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from scripts.common.random_models import BFLOAT16
from scripts.compilation import hlo
from scripts.compilation.results import Row
from scripts.compilation.virtual_devices import Program, VirtualDevices
from specjax_kernels import INT4, INT8, Backend, Prequantized, Quantization, Quantized

DOWN, HEAD = jax.ShapeDtypeStruct((4096, 14336), BFLOAT16), jax.ShapeDtypeStruct((151936, 4096), BFLOAT16)
MATMULS = {
    "int4, 1 row": (INT4, 1, HEAD),
    "int4 with zeros, 64 rows": (Quantization(4, 128, zero_points=True), 64, DOWN),
    "int8, 512 rows": (INT8, 512, DOWN),
    "a checkpoint's FP8, 1 row": (Prequantized(8, dtype=BFLOAT16), 1, DOWN),
    "a checkpoint's FP8 in float32, 64 rows": (Prequantized(8, 64), 64, DOWN),
    "a checkpoint's int4, 512 rows": (Prequantized(4, dtype=BFLOAT16), 512, DOWN),
    "a checkpoint's int4 with zeros, 4 rows": (Prequantized(4, 32, True, jnp.dtype(jnp.float16)), 4, DOWN),
}
# Qwen3-30B-A3B's gates and ups
EXPERTS, TALL = 128, jax.ShapeDtypeStruct((128 * 1536, 2048), BFLOAT16)
GROUPED = {
    "FP8, 8 rows": (Prequantized(8, dtype=BFLOAT16), 8),
    "int4 with zeros, 16384 rows": (Prequantized(4, 128, True, BFLOAT16), 16384),
}
MOST_ROUNDING = 0.05  # temporaries, as a share of the matrix


def widens(devices: VirtualDevices, program: Program, weights: int, itemsize: int = 1) -> bool:
    """Whether a program may hold a widened copy of so many weights, with `itemsize` bytes or more for each."""
    if devices.only_lowers:
        return hlo.most_converted(program.text) >= weights
    return program.temporary >= weights * itemsize


def quantized_like(backend: Backend, kind: Quantization, matrix: Any) -> Quantized:
    if not isinstance(kind, Prequantized):
        return jax.eval_shape(lambda matrix: backend.quantize(matrix, kind), matrix)
    columns, depth = matrix.shape

    def stored() -> Quantized:
        levels, scales = (
            jnp.zeros((columns, depth * kind.bits // 8), jnp.uint8),
            jnp.ones((columns, depth // kind.group)),
        )
        return Quantized(
            levels, scales, scales.astype(jnp.uint8) if kind.zero_points else None, kind, columns, depth
        )

    return jax.eval_shape(lambda: backend.pack_quantized(stored()))


def check_matmuls(devices: VirtualDevices) -> Iterator[Row]:
    def matmul(backend: Backend, kind: Quantization, rows: int, matrix: Any) -> tuple[bool, dict[str, object]]:
        weight = quantized_like(backend, kind, matrix)
        x, live = jax.ShapeDtypeStruct((rows, weight.depth), jnp.float32), jax.ShapeDtypeStruct((rows,), bool)
        program, figures = devices.compile_on_each(backend.matmul, x, weight, live)
        return widens(devices, program, matrix.size), figures

    for label, case in MATMULS.items():
        widened, figures = matmul(devices.backend, *case)
        yield Row(f"matmul, {label}", figures, {"widens the weights": widened})
    for label, (kind, rows) in GROUPED.items():
        x, experts = (
            jax.ShapeDtypeStruct((rows, TALL.shape[1]), jnp.float32),
            jax.ShapeDtypeStruct((rows,), jnp.int32),
        )
        grouped = functools.partial(
            devices.backend.grouped_linear, count=EXPERTS, columns=TALL.shape[0] // EXPERTS
        )
        program, figures = devices.compile_on_each(
            grouped, x, quantized_like(devices.backend, kind, TALL), experts
        )
        yield Row(f"experts, {label}", figures, {"widens the weights": widens(devices, program, TALL.size, 2)})
    widened, figures = matmul(Backend(), INT4, 64, DOWN)
    yield Row("matmul, reference, must widen", figures, {"the check sees no widening": not widened})
    program, figures = devices.compile_on_each(lambda matrix: devices.backend.quantize(matrix, INT4), HEAD)
    most = MOST_ROUNDING * HEAD.size * HEAD.dtype.itemsize
    yield Row("rounding the head", figures, {"too much temporary": program.temporary > most})
