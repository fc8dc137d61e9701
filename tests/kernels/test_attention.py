"""One suite that every backend must pass."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax._src.pallas.mosaic.interpret import interpret_pallas_call

from specjax_kernels import Partial, Rows, merge, select_pages, write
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


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="reduce")
def jitted(backend, kernel, *arguments, **options):
    return getattr(backend, kernel)(*arguments, **options)


def call(backend, kernel, *arguments, **options):
    result = jax.device_get(jitted(backend, kernel, *arguments, **options))
    if backend.name == "tpu-interpreted":
        # An out-of-bounds read raises. Before jax 0.12, a race only sets this flag.
        races = getattr(interpret_pallas_call, "races", None)
        assert jax.__version_info__ >= (0, 12) or not races.races_found
    return result


def arguments(backend, shape, problem):
    return problem.arguments(backend.pool_dtype(jnp.dtype(shape.dtype)))


def ragged_problem(shape, data):
    edges = [edge + step for edge in (1, shape.page_size, 64, 128, 512, shape.context) for step in (-1, 0, 1)]
    one = st.sampled_from([edge for edge in edges if edge <= shape.context]) | st.integers(0, shape.context)
    lengths = data.draw(st.lists(one, min_size=3, max_size=3))
    most = [min(length, shape.width) for length in lengths]
    counts = [data.draw(st.just(limit) | st.integers(0, limit)) for limit in most]
    return make_problem(shape, lengths, counts, seed=sum(lengths))


def for_examples(backend, shape, check):
    """Runs `check(problem)` on a fixed hard case, then on seeded random ones."""
    if reason := backend.unsupported(shape.dim, shape.page_size):
        pytest.skip(reason)
    check(make_problem(shape, [shape.context, 0, shape.width + 1], [shape.width, 0, shape.width - 1], seed=0))

    @settings(max_examples=4 if backend.name == "tpu-interpreted" else 12)
    @given(st.data())
    def on_random_problems(data):
        check(ragged_problem(shape, data))

    on_random_problems()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_ragged_rows_on_shuffled_pages_match_float64(backend, shape):
    def check(problem):
        expected = solve(problem, visible_keys(problem)[:, :, None])
        assert_matches(call(backend, "attend", *arguments(backend, shape, problem)), expected, shape.dtype)

    for_examples(backend, shape, check)


@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_selected_tokens_match_float64_and_no_others_are_read(backend, shape):
    def check(problem):
        random = np.random.default_rng(0)
        every = np.tile(np.arange(-9, shape.context), (3, shape.kv_heads, 1))
        selected = random.permuted(every, axis=2)[..., :520].astype(np.int32)
        selected[2, :, 70:] = -1
        chosen = (selected[..., None] == np.arange(shape.context)).any(2)
        problem.poison(~chosen & (np.arange(shape.context) > 0))  # Empty entries point at the first token.
        visible = visible_keys(problem)[:, :, None] & chosen.repeat(shape.group, axis=1)[:, None]
        partial = call(backend, "attend_selected", *arguments(backend, shape, problem), selected)
        assert_matches(partial, solve(problem, visible), shape.dtype)

    for_examples(backend, shape, check)


@pytest.mark.parametrize(
    ("shape", "reduce"), [(SHAPES[0], "sum"), (SHAPES[1], "max"), (SHAPES[3], "sum")], ids=str
)
def test_token_scores_match_float64(backend, shape, reduce):
    def check(problem):
        _, logsumexp, probs = solve(problem, visible_keys(problem)[:, :, None])
        expected = getattr(np, reduce)(probs.reshape(3, shape.width, shape.kv_heads, shape.group, -1), (1, 3))
        given = (*arguments(backend, shape, problem), logsumexp.astype(np.float32))
        scores = call(backend, "token_scores", *given, reduce=getattr(jnp, reduce))
        np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-7)

    for_examples(backend, shape, check)


def test_one_selection_serves_every_head(backend):
    shape = SHAPES[1]
    problem = make_problem(shape, lengths=[576, 66, 200], counts=[5, 4, 0], seed=2)
    selected = np.tile(np.arange(0, shape.context, 3, dtype=np.int32), (3, 1, 1))
    visible = visible_keys(problem) & (np.arange(shape.context) % 3 == 0)
    partial = call(backend, "attend_selected", *arguments(backend, shape, problem), selected)
    assert_matches(partial, solve(problem, visible[:, :, None]), shape.dtype)


@given(seed=st.integers(0, 999), size=st.sampled_from([40, 300]), distinct=st.sampled_from([2, 30, 10**6]))
@settings(max_examples=20)
def test_top_positions_are_those_of_a_stable_sort(backend, seed, size, distinct):
    random = np.random.default_rng(seed)
    scores = random.choice(np.append(random.random(distinct) ** 20, [0, np.inf]), (4, 2, 200)).astype(
        np.float32
    )
    lengths, counts = random.integers(0, [[[201]], [[size + 1]]], (2, 4, 1), np.int32)
    found = jax.jit(backend.top_positions, static_argnums=3)(scores, lengths, counts, size)
    for row, head in np.ndindex(4, 2):
        best = np.argsort(-scores[row, head, : lengths[row, 0]], kind="stable")[: counts[row, 0]]
        assert sorted(found[row, head, : len(best)].tolist()) == sorted(best)
        assert found[row, head, len(best) :].tolist() == [-1] * (size - len(best))


def test_selected_pages_match_float64_and_no_others_are_read(backend):
    shape = SHAPES[1]
    problem = make_problem(shape, lengths=[576, 66, 200], counts=[5, 4, 5], seed=2)
    # With the queries' page; with both of their pages and one past the end; and without them.
    pages = np.array([[35, 0, 17, -1], [4, 30, 3, 1], [-1, 9, 2, -1]])
    chosen = (pages[..., None] == np.arange(shape.context) // shape.page_size).any(1)[:, None]
    problem.poison(~chosen)
    q, pool, rows = arguments(backend, shape, problem)
    partial = call(backend, "attend", q, pool, select_pages(rows, jnp.asarray(pages), shape.page_size))
    assert_matches(partial, solve(problem, (visible_keys(problem) & chosen)[:, :, None]), shape.dtype)


@pytest.mark.parametrize("pages", [0, 4, 36])
def test_partials_over_two_chunks_merge_into_the_whole(backend, pages):
    shape, cut = SHAPES[1], pages * 16
    problem = make_problem(shape, lengths=[576, 66, 5], counts=[5, 4, 5], seed=0)
    q, pool, rows = arguments(backend, shape, problem)
    early = rows._replace(lengths=jnp.minimum(rows.lengths, cut))
    late = Rows(jnp.roll(rows.table, -pages, 1), (rows.lengths - cut).clip(0), rows.starts - cut, rows.counts)
    merged = merge(call(backend, "attend", q, pool, early), call(backend, "attend", q, pool, late))
    assert_matches(merged, solve(problem, visible_keys(problem)[:, :, None]), shape.dtype)


def test_very_large_scores_stay_finite(backend):
    shape = SHAPES[2]
    problem = make_problem(shape, lengths=[640, 21, 300], counts=[21, 21, 21], seed=1)
    q, pool, rows = arguments(backend, shape, problem)
    assert all(np.isfinite(part).all() for part in call(backend, "attend", q * 1e4, pool, rows))


def test_float16_matches_float64(backend):
    if backend.name not in ("reference", "gpu", "gpu-interpreted"):
        pytest.skip("these kernels are given float32")
    shape = dataclasses.replace(SHAPES[1], dtype="float16")
    problem = make_problem(shape, lengths=[576, 66, 200], counts=[5, 4, 0], seed=2)
    partial = call(backend, "attend", *arguments(backend, shape, problem))
    assert_matches(partial, solve(problem, visible_keys(problem)[:, :, None]), shape.dtype)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("half", [0, 1], ids=["key", "value"])
def test_a_bad_token_spoils_the_queries_that_see_it_and_no_earlier_one(backend, half, bad):
    shape = SHAPES[1]
    problem = make_problem(shape, lengths=[576, 66, 200], counts=[5, 5, 5], seed=2)
    q, pool, rows = arguments(backend, shape, problem)
    new = np.ones((2, 3, 5, shape.kv_heads, shape.dim), np.float32)
    new[half, 1, 3, :, 0] = bad
    out = call(backend, "attend", abs(q), write(pool, *new, rows), rows).out
    assert np.argwhere(np.isnan(out).any((2, 3))).tolist() == [[1, 3], [1, 4]]


def test_merging_empty_partials_gives_no_nan():
    empty, one = empty_partial((1, 2)), Partial(jnp.array([[1.0, 2.0]]), jnp.array([-300.0]))
    with jax.debug_nans():
        np.testing.assert_equal(jax.device_get(merge(empty, empty)), jax.device_get(empty))
        np.testing.assert_equal(jax.device_get(merge(empty, one)), jax.device_get(one))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.uint16])
def test_write_stores_only_live_tokens_and_drops_those_past_the_table(dtype):
    keys = jnp.arange(1.0, 10.0).reshape(3, 3, 1, 1)
    table, starts, counts = jnp.array([[2, 0], [1, 3], [4, 5]]), jnp.array([1, 3, 0]), jnp.array([2, 3, 0])
    pool = from_stored(write(jnp.zeros((6, 1, 2, 2), dtype), keys, -keys, Rows(table, starts, starts, counts)))
    expected = np.array([[2, 0], [0, 0], [0, 1], [0, 4], [0, 0], [0, 0]])
    np.testing.assert_array_equal(np.asarray(pool[:, 0], np.float32), np.stack([expected, -expected], -1))
