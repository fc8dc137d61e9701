"""Rounded weights on every backend: the rounding, and the matmul against the weights that it gave."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.models.formats import dequantized
from specjax_kernels import INT4, INT8, Prequantized, Quantization, Quantized, quantized, select_backend
from tests.kernels.conftest import NAMES

KINDS = {"int8": INT8, "int4": INT4, "int4-zeros": Quantization(4, 64, zero_points=True)}
SIZES = [(1, 16, 32), (3, 37, 13), (6, 200, 960), (75, 48, 320)]


@pytest.fixture(params=["reference", "auto"])
def backend(request):
    return select_backend(request.param)


@pytest.fixture(params=[name for name in NAMES if name.startswith(("gpu", "tpu"))])
def pallas(request):
    return select_backend(request.param)


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def is_pallas(backend):
    return backend.name.startswith(("gpu", "tpu"))


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def round_trip(backend, kind, packed):
    weight = backend.quantize(packed, kind)
    return weight, backend.take(weight, jnp.arange(weight.columns))


@functools.partial(jax.jit, static_argnums=1)
def at_once(matrix, kind):
    return quantized.dequantize(quantized.quantize(matrix, kind))


def in_groups(x, size):
    return np.pad(x, ((0, 0), (0, -x.shape[1] % size))).reshape(len(x), -1, size)


def test_int8_is_within_half_a_step_of_each_outputs_own_scale(backend):
    matrix = noise(37, 13) * np.arange(37, dtype=np.float32)[:, None]
    _, rounded = round_trip(backend, INT8, backend.pack(matrix))
    assert (abs(rounded - matrix) <= 0.501 / 127 * abs(matrix).max(1, keepdims=True)).all()


@pytest.mark.parametrize(("kind", "most"), [("int4", 0.083), ("int4-zeros", 0.088)])
def test_int4_has_16_levels_in_a_group_and_less_error_than_the_covering_scale(backend, kind, most):
    """On this noise, the scales that just cover their groups give errors of 0.086 and 0.091."""
    matrix = (noise(200, 960) * 10.0 ** (np.arange(960) // 64 - 7)).astype(jnp.bfloat16)
    weight, rounded = round_trip(backend, KINDS[kind], backend.pack(matrix))
    exact, groups = (in_groups(np.asarray(each, np.float32), KINDS[kind].group) for each in (matrix, rounded))
    assert np.sqrt((np.square(groups - exact).sum((0, 2)) / np.square(exact).sum((0, 2))).mean()) < most
    assert (np.diff(np.sort(groups)) != 0).sum(-1).max() == 15
    assert (
        sum(leaf.nbytes for leaf in jax.tree.leaves(weight))
        <= 256 * (1024 if is_pallas(backend) else 960) * KINDS[kind].itemsize
    )


def test_zero_points_serve_weights_that_are_all_of_one_sign(backend):
    matrix = np.tile(np.arange(16, dtype=np.float32), (16, 4)) * np.float32([[1], [-1]] * 8)
    np.testing.assert_array_equal(round_trip(backend, KINDS["int4-zeros"], backend.pack(matrix))[1], matrix)


def test_a_weight_that_is_not_finite_spoils_only_its_own_output(backend, kind):
    matrix = noise(37, 13)
    matrix[3, 5], matrix[20, 0], matrix[7] = np.nan, np.inf, 0
    rounded = np.asarray(round_trip(backend, kind, backend.pack(matrix))[1])
    assert np.flatnonzero(np.isnan(rounded).any(1)).tolist() == [3, 20]
    assert not rounded[7].any()


def check_matmul(backend, kind, rows, columns, depth):
    weight, rounded = round_trip(backend, kind, backend.pack(noise(columns, depth)))
    x, live, rounded = noise(rows, depth), np.arange(rows) % 4 != 1, np.asarray(rounded, np.float64)
    out, slack = np.asarray(jax.jit(backend.matmul)(x, weight, live)), 1e-6 * depth
    if is_pallas(backend):
        x = x.astype(jnp.bfloat16)
        if kind.bits == 4:  # Each weight is rounded to bfloat16 too, and the errors add up at random.
            slack += 2**-6 * np.sqrt(np.square(x.astype(np.float64)) @ np.square(rounded).T)
    expected = x.astype(np.float64) @ rounded.T
    assert (abs(out - expected) <= slack + 1e-5 * abs(expected))[live].all()
    assert np.isfinite(out).all()


@pytest.mark.parametrize(("rows", "columns", "depth"), SIZES)
def test_the_matmul_matches_float64_on_the_rounded_weights(backend, kind, rows, columns, depth):
    check_matmul(backend, kind, rows, columns, depth)


@pytest.mark.parametrize(
    ("kind", "rows", "columns", "depth"),
    [
        pytest.param(INT4, 3, 37, 13, id="tiny"),
        pytest.param(INT4, 1, 130, 4200, id="uneven-splits"),
        pytest.param(INT8, 270, 600, 2100, id="int8"),
        pytest.param(Quantization(4, 96, zero_points=True), 270, 600, 2100, id="groups-of-96"),
    ],
)
def test_pallas_matches_float64_on_ragged_tiles_and_blocks(pallas, kind, rows, columns, depth):
    check_matmul(pallas, kind, rows, columns, depth)


def test_pallas_widens_every_level_exactly_whatever_the_models_dtype(pallas, kind):
    """The matrix and its scales are exact in every dtype, and the inputs are far past float16's range."""
    low, high = {"int8": (-127, 127), "int4": (-8, 7)}[kind.name] if not kind.zero_points else (-3, 12)
    random, x = np.random.default_rng(0), np.eye(192, dtype=np.float32).reshape(2, 96, 192) * 2**40
    levels = random.integers(low, high + 1, (37, 192))
    levels[:, ::32], levels[:, 1::32] = low, high
    matrix = levels * 2.0 ** random.integers(-4, 4, (37, 192 // (kind.group or 192))).repeat(
        kind.group or 192, 1
    )
    weight, _ = round_trip(pallas, kind, matrix.astype(jnp.bfloat16 if kind.zero_points else jnp.float16))
    np.testing.assert_array_equal(jax.jit(pallas.matmul)(x, weight, np.ones((2, 96), bool)), x @ matrix.T)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", [INT8, KINDS["int4-zeros"]], ids=["int8", "int4-zeros"])
def test_rounding_a_block_at_a_time_gives_what_rounding_at_once_does(name, kind, monkeypatch):
    monkeypatch.setattr(quantized, "BLOCK_WEIGHTS", 256 * 70)
    backend, matrix = select_backend(name), noise(300, 70)
    matrix[290, 3] = np.inf
    expected = at_once(matrix, kind)
    differs = ~np.isclose(
        round_trip(backend, kind, backend.pack(matrix))[1], expected, rtol=1e-6, equal_nan=True
    )
    assert differs.mean() < 0.002  # A near tie may fall either way.


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU platform")
@pytest.mark.parametrize(("rows", "columns", "depth"), SIZES)
def test_integer_dot_products_are_exact_on_inputs_that_need_no_rounding(kind, rows, columns, depth):
    backend, random = select_backend("cpu").for_drafts(), np.random.default_rng(0)
    matrix = noise(columns, depth)
    matrix[0], matrix[1] = 1, np.where(np.arange(depth) % 32, -7 / 8, 1)  # The extremes must not saturate.
    weight, rounded = round_trip(backend, kind, backend.pack(matrix))
    x = random.integers(-1, 2, (rows, depth)).astype(np.float32)
    x[0] = 1
    x *= np.float32(2.0) ** -(np.arange(depth, dtype=np.float32) // 32 % 5)
    matmul, live = jax.jit(backend.matmul), np.ones(rows, bool)
    exact = x.astype(np.float64) @ np.asarray(rounded, np.float64).T
    np.testing.assert_allclose(matmul(x, weight, live), exact, rtol=1e-5, atol=1e-6 * depth)

    x = noise(rows, depth)
    exact = x.astype(np.float64) @ np.asarray(rounded, np.float64).T
    assert 1e-4 < np.linalg.norm(matmul(x, weight, live) - exact) / np.linalg.norm(exact) < 0.02


@pytest.mark.parametrize("fields", [(4,), (4, 48), (4, -32), (8, 32), (8, None, True), (2, 32)])
def test_a_kind_that_has_no_kernel_is_refused(fields):
    with pytest.raises(ValueError, match="neither plain int8"):
        Quantization(*fields)


def prequantized(kind, columns, depth):
    """Returns a matrix with every level and scales that no 16-bit float holds, and its weights."""
    random, groups = np.random.default_rng(0), -(-depth // kind.group)
    codes = np.arange(256, dtype=np.uint8)
    codes = codes[codes & 0x7F != 0x7F] if kind.bits == 8 else codes
    levels = random.choice(codes, (columns, groups * kind.group * kind.bits // 8))
    scales = random.uniform(0.5, 2, (columns, groups)).astype(np.float32)
    zeros = random.integers(16, size=scales.shape, dtype=np.uint8) if kind.zero_points else None
    weight = Quantized(levels, scales, zeros, kind, columns, depth)
    return weight, dequantized(weight)


def check_prequantized(backend, kind, columns, depth):
    weight, exact = prequantized(kind, columns, depth)
    # The first rows read single weights, so that the smallest are not lost in a sum.
    x = (
        np.concatenate([np.eye(8, depth, dtype=np.float32), noise(3, depth)])
        .astype(kind.dtype)
        .astype(np.float32)
    )

    @jax.jit
    def run(weight):
        return backend.matmul(x, weight, np.ones(len(x), bool)), backend.take(weight, jnp.arange(columns)[-3:])

    out, taken = run(backend.pack_quantized(weight))
    np.testing.assert_array_equal(taken, exact[-3:])
    np.testing.assert_array_equal(out[:8], exact.T[:8])
    assert (abs(out - x.astype(np.float64) @ exact.T) <= 3e-7 * (abs(x) @ abs(exact).T)).all()


@pytest.mark.parametrize(
    "kind", [Prequantized(8), Prequantized(4), Prequantized(4, 32, True)], ids=["fp8", "int4", "int4-zeros"]
)
def test_a_checkpoints_matrix_is_multiplied_exactly(backend, kind):
    check_prequantized(backend, kind, 130, 328)


@pytest.mark.parametrize(
    ("kind", "depth"),
    [
        pytest.param(Prequantized(8, dtype=np.dtype(jnp.bfloat16)), 2100, id="fp8"),
        pytest.param(Prequantized(4, 64, True), 328, id="int4-zeros"),
        pytest.param(Prequantized(8, 32), 328, id="fp8-32", marks=pytest.mark.thorough),
        pytest.param(Prequantized(4, dtype=np.dtype(np.float16)), 100, id="int4", marks=pytest.mark.thorough),
    ],
)
def test_pallas_multiplies_a_checkpoints_matrix_exactly(pallas, kind, depth):
    check_prequantized(pallas, kind, 130, depth)
