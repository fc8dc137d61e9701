import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax_kernels import EXPERT_COLUMNS, INT4, INT8, Prequantized
from tests.kernels.test_quantized import prequantized

COUNT, COLUMNS, DEPTH = 5, 136, 96
PADDED = 2 * EXPERT_COLUMNS


@pytest.mark.parametrize(("rows", "kind"), [(1, "float32"), (70, "bfloat16"), (7, INT4), (7, INT8)], ids=str)
def test_each_row_meets_its_own_expert_and_no_other_is_read(backend, rows, kind):
    random = np.random.default_rng(rows)
    matrices = random.standard_normal((COUNT, PADDED, DEPTH)).astype(
        jnp.dtype(kind if isinstance(kind, str) else "float32")
    )
    matrices[2] = np.nan  # No row chooses it.
    weight = backend.pack(matrices.reshape(-1, DEPTH))
    if not isinstance(kind, str):
        weight = jax.jit(functools.partial(backend.quantize, quantization=kind))(weight)
    values = np.asarray(jax.jit(backend.take)(weight, np.arange(COUNT * PADDED))).reshape(matrices.shape)
    x, experts = (
        random.standard_normal((rows, DEPTH), np.float32),
        np.resize(np.int32([4, 0, -1, 4, 4, 1]), rows),
    )
    multiply = jax.jit(functools.partial(backend.grouped_linear, count=COUNT, columns=COLUMNS))
    expected = np.einsum("rk,rnk->rn", x, values[experts, :COLUMNS].astype(float)) * (experts >= 0)[:, None]
    np.testing.assert_allclose(multiply(x, weight, experts), expected, atol=1e-4 if kind == "float32" else 0.15)
    assert not np.asarray(multiply(x, weight, np.full_like(experts, -1))).any()


@pytest.mark.parametrize(
    ("kind", "rows", "depth"),
    [
        pytest.param(Prequantized(4, 32, True), 7, DEPTH, id="int4"),
        pytest.param(Prequantized(8), 200, 2100, id="fp8", marks=pytest.mark.thorough),
    ],
)
def test_a_checkpoints_experts_are_multiplied_exactly(backend, kind, rows, depth):
    weight, values = prequantized(kind, COUNT * PADDED, depth)
    x = np.random.default_rng(0).standard_normal((rows, depth), np.float32)
    experts = np.resize(np.int32([4, 0, -1, 4, 4, 1]), rows)
    multiply = jax.jit(functools.partial(backend.grouped_linear, count=COUNT, columns=COLUMNS))
    each = np.einsum("rk,enk->ern", x, values.reshape(COUNT, PADDED, depth)[:, :COLUMNS].astype(float))
    expected = each[experts, np.arange(rows)] * (experts >= 0)[:, None]
    out = multiply(x, backend.pack_quantized(weight), experts)
    np.testing.assert_allclose(out, expected, atol=1e-5 * abs(expected).max())
