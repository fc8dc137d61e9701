"""One suite that every backend must pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax_kernels import Partial, Rows, merge, stored_dtype, write
from specjax_kernels.pages import from_stored
from specjax_kernels.partial import empty_partial
from tests.kernels.oracle import Shape, assert_matches, make_problem, solve, visible_keys

SHAPES = [
    Shape(width=1, kv_heads=2, group=3, dim=64, page_size=64, context=1152, dtype="bfloat16"),
    Shape(width=5, kv_heads=2, group=5, dim=128, page_size=16, context=576, dtype="bfloat16"),
    Shape(width=21, kv_heads=1, group=7, dim=64, page_size=128, context=640, dtype="float32"),
    Shape(width=96, kv_heads=2, group=4, dim=128, page_size=32, context=256, dtype="bfloat16"),
    Shape(width=3, kv_heads=3, group=1, dim=16, page_size=16, context=128, dtype="float32"),
    Shape(width=2, kv_heads=1, group=2, dim=10, page_size=3, context=69, dtype="bfloat16"),
]

attend = jax.jit(lambda backend, *arguments: backend.attend(*arguments), static_argnums=0)


def stored(shape):
    return stored_dtype(jnp.dtype(shape.dtype), jax.default_backend())


def lengths_for(shape):
    edges = [edge + step for edge in (1, shape.page_size, 64, 128, 512, shape.context) for step in (-1, 0, 1)]
    one = st.sampled_from([edge for edge in edges if edge <= shape.context]) | st.integers(0, shape.context)
    return st.lists(one, min_size=3, max_size=3)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@settings(max_examples=12)
@given(data=st.data())
def test_ragged_rows_on_shuffled_pages_match_float64(backend, shape, data):
    lengths = data.draw(lengths_for(shape))
    most = [min(length, shape.width) for length in lengths]
    counts = [data.draw(st.just(limit) | st.integers(0, limit)) for limit in most]
    problem = make_problem(shape, lengths, counts, seed=sum(lengths))
    expected = solve(problem, visible_keys(problem)[:, :, None])
    assert_matches(attend(backend, *problem.arguments(stored(shape))), expected, shape.dtype)


@pytest.mark.parametrize("pages", [0, 4, 36])
def test_partials_over_two_chunks_merge_into_the_whole(backend, pages):
    shape, cut = SHAPES[1], pages * 16
    problem = make_problem(shape, lengths=[576, 66, 5], counts=[5, 4, 5], seed=0)
    q, pool, rows = problem.arguments(stored(shape))
    early = rows._replace(lengths=jnp.minimum(rows.lengths, cut))
    late = Rows(jnp.roll(rows.table, -pages, 1), (rows.lengths - cut).clip(0), rows.starts - cut, rows.counts)
    merged = merge(attend(backend, q, pool, early), attend(backend, q, pool, late))
    assert_matches(merged, solve(problem, visible_keys(problem)[:, :, None]), shape.dtype)


def test_very_large_scores_stay_finite(backend):
    shape = SHAPES[2]
    problem = make_problem(shape, lengths=[640, 21, 300], counts=[21, 21, 21], seed=1)
    q, pool, rows = problem.arguments(stored(shape))
    assert all(np.isfinite(part).all() for part in attend(backend, q * 1e4, pool, rows))


def test_merging_empty_partials_gives_no_nan():
    empty, one = empty_partial((1, 2)), Partial(jnp.array([[1.0, 2.0]]), jnp.array([-300.0]))
    with jax.debug_nans():
        np.testing.assert_equal(jax.device_get(merge(empty, empty)), jax.device_get(empty))
        np.testing.assert_equal(jax.device_get(merge(empty, one)), jax.device_get(one))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.uint16])
def test_write_stores_only_live_tokens_and_drops_those_past_the_table(dtype):
    keys = jnp.arange(1.0, 10.0).reshape(3, 3, 1, 1)
    table, starts, counts = jnp.array([[2, 0], [1, 3], [4, 5]]), jnp.array([1, 3, 0]), jnp.array([2, 3, 0])
    pool = from_stored(
        write(jnp.zeros((6, 1, 2, 2), dtype), keys, -keys, Rows(table, starts, starts, counts))
    )
    expected = np.array([[2, 0], [0, 0], [0, 1], [0, 4], [0, 0], [0, 0]])
    np.testing.assert_array_equal(np.asarray(pool[:, 0], np.float32), np.stack([expected, -expected], -1))
