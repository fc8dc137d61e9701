import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from specjax_kernels import RmsNorm, select_backend

SIZES = [(1, 16, 8), (2, 37, 13), (5, 200, 960), (7, 48, 1), (13, 1, 64), (150, 80, 2048)]


@pytest.fixture(params=["reference", "auto"])
def backend(request):
    return select_backend(request.param)


def matrix(columns, depth, dtype):
    random = np.random.default_rng(depth)
    return random.standard_normal((columns, depth)).astype(jnp.dtype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("rows", "columns", "depth"), SIZES)
def test_live_rows_match_float64(backend, dtype, rows, columns, depth):
    weight, x = matrix(columns, depth, dtype), matrix(rows, depth, dtype)[::-1].astype(np.float32)
    live = np.arange(rows) % 3 != 1
    out = np.asarray(jax.jit(backend.matmul)(x, backend.pack(weight), live))
    expected = x.astype(np.float64) @ weight.astype(np.float64).T
    np.testing.assert_allclose(out[live], expected[live], rtol=1e-5, atol=1e-6 * depth)
    assert np.isfinite(out).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_take_gives_back_the_rows_that_were_packed(backend, dtype):
    weight, ids = matrix(37, 13, dtype), np.array([[0, 36], [16, 99]])
    taken = jax.jit(backend.take)(backend.pack(weight), ids)
    np.testing.assert_array_equal(taken, weight[ids.clip(max=36)].astype(np.float32))


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_float16_weights_take_inputs_outside_their_own_range(scale):
    weight, x = matrix(37, 64, "float16"), matrix(3, 64, "float16").astype(np.float32)
    x *= np.float32([[scale], [1], [0]])
    out = jax.jit(select_backend("reference").matmul)(x, weight, np.ones(3, bool))
    expected = x.astype(np.float64) @ weight.astype(np.float64).T
    assert (abs(out - expected) <= 1e-3 * abs(expected).max(1, keepdims=True)).all()


@pytest.mark.parametrize("size", [1, 16, 37])
def test_swiglu_matches_float64_even_far_from_zero(backend, size):
    gate, up = matrix(10, size, "float32").reshape(2, 5, size)
    gate, live = gate * np.float32([[1], [1], [10], [100], [1e4]]), np.arange(5) != 1
    gated = jax.jit(functools.partial(backend.linear, gated=True))
    out = np.asarray(gated(np.concatenate([gate, up], axis=1), backend.pack(np.eye(size, dtype="f4")), live))
    expected = scipy.special.expit(gate.astype(np.float64)) * gate * up
    np.testing.assert_allclose(out[live], expected[live], rtol=1e-5, atol=1e-30)
    assert np.isfinite(out).all()


@pytest.mark.parametrize(("rows", "columns", "depth"), [(2, 37, 13), (30, 64, 960)])
def test_a_norm_a_bias_and_a_residual_match_float64(backend, rows, columns, depth):
    weight, (scale, *x) = matrix(columns, depth, "float32"), matrix(rows + 1, depth, "float32")[::-1]
    (bias, *residual), x, live = matrix(rows + 1, columns, "float32"), np.array(x), np.arange(rows) != 1
    fused = {"norm": RmsNorm(scale, 0.25), "bias": bias, "residual": np.array(residual)}
    out = np.asarray(jax.jit(lambda x: backend.linear(x, backend.pack(weight), live, **fused))(x))
    normed = x / np.sqrt(np.square(x.astype(np.float64)).mean(1, keepdims=True) + 0.25) * scale
    expected = normed @ weight.astype(np.float64).T + bias + residual
    np.testing.assert_allclose(out[live], expected[live], rtol=1e-5, atol=1e-6 * depth)
