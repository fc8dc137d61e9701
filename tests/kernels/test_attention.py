"""One suite that every backend must pass."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax._src.pallas.mosaic.interpret import interpret_pallas_call

from specjax_kernels import NO_PAGE, Partial, Scoring, merge, select_pages, skip_pages, write
from specjax_kernels.partial import empty_partial
from tests.kernels.oracle import Shape, assert_matches, assert_scores_match, make_problem, solve, visible_keys

SHAPES = [
    Shape(width=1, kv_heads=2, group=3, dim=64, page_size=64, context=1152, dtype="bfloat16"),
    Shape(width=5, kv_heads=2, group=5, dim=128, page_size=16, context=576, dtype="bfloat16"),
    Shape(width=21, kv_heads=1, group=7, dim=64, page_size=128, context=640, dtype="float32"),
    Shape(width=96, kv_heads=2, group=4, dim=128, page_size=32, context=256, dtype="bfloat16"),
    Shape(width=3, kv_heads=3, group=1, dim=16, page_size=16, context=128, dtype="float32"),
    Shape(width=2, kv_heads=1, group=2, dim=10, page_size=3, context=69, dtype="bfloat16"),
]
INT8 = dataclasses.replace(SHAPES[1], dtype="int8")


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames=("reduce", "scores", "window"))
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


def rounds_sums(backend, reduce, block):
    return backend.name.startswith(("gpu", "tpu")) and reduce == "sum" and block > 1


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
        partial = call(backend, "attend", *arguments(backend, shape, problem))
        assert_matches(partial, problem, visible_keys(problem)[:, :, None], shape.dtype)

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
        partial = call(backend, "attend", *arguments(backend, shape, problem), selected=selected)
        assert_matches(partial, problem, visible, shape.dtype)

    for_examples(backend, shape, check)


@pytest.mark.parametrize(
    ("shape", "reduce"), [(SHAPES[0], "sum"), (SHAPES[1], "max"), (SHAPES[3], "sum")], ids=str
)
def test_token_scores_match_float64(backend, shape, reduce):
    def check(problem):
        visible = visible_keys(problem)[:, :, None]
        logsumexp = problem.flat(solve(problem, visible)[1]).astype(np.float32)
        given = (*arguments(backend, shape, problem), logsumexp)
        scores = call(backend, "token_scores", *given, reduce=getattr(jnp, reduce))
        assert_scores_match(scores, problem, visible, reduce)

    for_examples(backend, shape, check)


# Each case is compiled once for each backend, so the cases share the options out between them.
@pytest.mark.parametrize(
    ("shape", "packed", "window", "reduce", "block"),
    [
        (SHAPES[0], False, 530, "sum", 8),
        (SHAPES[3], True, 9, "max", 1),
        (INT8, True, None, "sum", 8),
        (
            Shape(width=3, kv_heads=1, group=2, dim=64, page_size=128, context=1152, dtype="int8"),
            False,
            70,
            "max",
            16,
        ),
        (Shape(width=7, kv_heads=2, group=1, dim=12, page_size=3, context=69, dtype="int8"), True, 1, None, 1),
        (SHAPES[5], False, None, "sum", 8),
    ],
    ids=str,
)
def test_offsets_windows_scales_and_scores_match_float64(backend, shape, packed, window, reduce, block):
    def check(problem):
        problem = problem.pack(3 * shape.width + 4) if packed else problem
        if window:
            problem.forget_before(window)
        options = {"window": window, "scores": reduce and Scoring(getattr(jnp, reduce), block)}
        partial = call(backend, "attend", *arguments(backend, shape, problem), **options)
        visible = visible_keys(problem, window)[:, :, None]
        assert_matches(partial, problem, visible, shape.dtype)
        if reduce:
            assert_scores_match(
                partial.scores, problem, visible, reduce, block, rounds_sums(backend, reduce, block)
            )
        else:
            assert partial.scores is None

    for_examples(backend, shape, check)


def test_rows_that_promise_one_query_match_float64_beside_prompts(backend):
    shape = SHAPES[2]
    problem = make_problem(shape, [300, 9, 640, 77, 1], [12, 5, 1, 0, 1], seed=0).pack(shape.width)
    q, pool, rows = arguments(backend, shape, problem)
    partial = call(backend, "attend", q, pool, dataclasses.replace(rows, decoding=3))
    assert_matches(partial, problem, visible_keys(problem, None)[:, :, None], shape.dtype)


@pytest.mark.parametrize(
    ("shape", "reduce", "block", "passes"),
    [
        # Two tiles of queries, and more heads than share a TPU's lanes.
        (
            Shape(width=33, kv_heads=3, group=8, dim=128, page_size=128, context=2176, dtype="float32"),
            "sum",
            8,
            1,
        ),
        (
            Shape(width=33, kv_heads=1, group=4, dim=128, page_size=16, context=592, dtype="bfloat16"),
            "sum",
            24,
            1,
        ),
        (SHAPES[1], "max", 1, 1),
        (SHAPES[3], "max", 1, 2),
    ],
    ids=str,
)
def test_accelerators_score_in_one_pass_unless_the_weights_outgrow_the_keys(
    backend, shape, reduce, block, passes
):
    if not backend.name.startswith(("gpu", "tpu")):
        pytest.skip("these kernels store no weights")
    problem = make_problem(shape, lengths=[shape.context, 201], counts=[shape.width, 2], seed=5)
    given, scoring = arguments(backend, shape, problem), Scoring(getattr(jnp, reduce), block)
    program = str(jitted.trace(backend, "attend", *given, scores=scoring).jaxpr)
    assert len(re.findall("name=specjax_(attention|token_scores)", program)) == passes
    partial, visible = call(backend, "attend", *given, scores=scoring), visible_keys(problem)[:, :, None]
    assert_matches(partial, problem, visible, shape.dtype)
    rounded = shape.dtype != "float32" and rounds_sums(backend, reduce, block)
    assert_scores_match(partial.scores, problem, visible, reduce, block, rounded)


@pytest.mark.parametrize("shape", [SHAPES[1], INT8], ids=lambda shape: shape.dtype)
def test_a_selection_combines_with_offsets_and_a_window(backend, shape):
    problem = make_problem(shape, lengths=[576, 66, 400], counts=[5, 2, 3], seed=3).pack(14)
    problem.forget_before(300)
    selected = np.tile(np.arange(-2, shape.context, 2, dtype=np.int32)[::-1], (3, 1, 1))
    visible = visible_keys(problem, 300) & (np.arange(shape.context) % 2 == 0)
    partial = call(backend, "attend", *arguments(backend, shape, problem), selected=selected, window=300)
    assert_matches(partial, problem, visible[:, :, None], shape.dtype)


def test_a_window_may_begin_after_the_last_key_or_before_the_first(backend):
    """Attention over one part of a context gives such rows: their queries lie far outside their keys."""
    shape = SHAPES[1]
    problem = make_problem(shape, [200, 200, 200], counts=[5, 5, 5], seed=4, starts=[236, 900, -2])
    problem.forget_before(40)
    partial = call(backend, "attend", *arguments(backend, shape, problem), window=40, scores=Scoring(jnp.sum))
    visible = visible_keys(problem, 40)[:, :, None]
    assert_matches(partial, problem, visible, shape.dtype)
    assert_scores_match(partial.scores, problem, visible, "sum")


def test_an_entry_with_no_page_is_read_as_the_first_page(backend):
    shape = SHAPES[1]
    problem = make_problem(shape, lengths=[576, 576, 576], counts=[5, 5, 5], seed=0)
    ((row, entry),) = np.argwhere(problem.rows.table == 0)
    problem.rows.table[row, entry] = NO_PAGE
    partial = call(backend, "attend", *arguments(backend, shape, problem))
    assert_matches(partial, problem, visible_keys(problem)[:, :, None], shape.dtype)


def test_one_selection_serves_every_head(backend):
    shape = SHAPES[1]
    problem = make_problem(shape, lengths=[576, 66, 200], counts=[5, 4, 0], seed=2)
    selected = np.tile(np.arange(0, shape.context, 3, dtype=np.int32), (3, 1, 1))
    visible = visible_keys(problem) & (np.arange(shape.context) % 3 == 0)
    partial = call(backend, "attend", *arguments(backend, shape, problem), selected=selected)
    assert_matches(partial, problem, visible[:, :, None], shape.dtype)


def assert_top_positions(backend, scores, lengths, counts, size):
    found = np.asarray(jax.jit(backend.top_positions, static_argnums=3)(scores, lengths, counts, size))
    for row, head in np.ndindex(scores.shape[:2]):
        best = np.argsort(-scores[row, head, : lengths[row, 0]], kind="stable")[: counts[row, 0]]
        assert sorted(found[row, head, : len(best)].tolist()) == sorted(best)
        assert found[row, head, len(best) :].tolist() == [-1] * (size - len(best))


@given(seed=st.integers(0, 999), size=st.sampled_from([40, 300]), distinct=st.sampled_from([2, 30, 10**6]))
@settings(max_examples=20)
def test_top_positions_are_those_of_a_stable_sort(backend, seed, size, distinct):
    random = np.random.default_rng(seed)
    scores = random.choice(np.append(random.random(distinct) ** 20, [0, np.inf]), (4, 2, 200)).astype(
        np.float32
    )
    lengths, counts = random.integers(0, [[[201]], [[size + 1]]], (2, 4, 1), np.int32)
    assert_top_positions(backend, scores, lengths, counts, size)


@pytest.mark.parametrize("longest", [625, 626, 2048, 2501, 5000])
def test_top_positions_read_as_far_as_the_longest_row_and_break_ties_across_blocks(backend, longest):
    scores = np.random.default_rng(longest).integers(0, 9, (4, 1, 5000)).astype(np.float32)
    scores[0, 0, longest - 1], scores[..., longest:] = np.inf, np.nan
    lengths, counts = np.array([[longest, longest, longest // 2, 7], [longest // 2, 1, 0, 9]], np.int32)[
        ..., None
    ]
    assert_top_positions(backend, scores, lengths, counts, 2600)


def test_selected_pages_match_float64_and_no_others_are_read(backend):
    shape = SHAPES[1]
    problem = make_problem(shape, lengths=[576, 66, 200], counts=[5, 4, 5], seed=2)
    # With the queries' page; with both of their pages and one past the end; and without them.
    pages = np.array([[35, 0, 17, -1], [4, 30, 3, 1], [-1, 9, 2, -1]])
    chosen = (pages[..., None] == np.arange(shape.context) // shape.page_size).any(1)[:, None]
    problem.poison(~chosen)
    q, pool, rows = arguments(backend, shape, problem)
    partial = call(backend, "attend", q, pool, select_pages(rows, jnp.asarray(pages), shape.page_size))
    assert_matches(partial, problem, (visible_keys(problem) & chosen)[:, :, None], shape.dtype)


@pytest.mark.parametrize("pages", [0, 4, 36])
def test_partials_over_two_chunks_merge_into_the_whole(backend, pages):
    shape, cut = SHAPES[1], pages * 16
    problem = make_problem(shape, lengths=[576, 66, 5], counts=[5, 4, 5], seed=0)
    q, pool, rows = arguments(backend, shape, problem)
    early = dataclasses.replace(rows, lengths=jnp.minimum(rows.lengths, cut))
    late = dataclasses.replace(
        rows,
        table=jnp.roll(rows.table, -pages, 1),
        lengths=(rows.lengths - cut).clip(0),
        starts=rows.starts - cut,
    )
    merged = merge(call(backend, "attend", q, pool, early), call(backend, "attend", q, pool, late))
    assert_matches(merged, problem, visible_keys(problem)[:, :, None], shape.dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("int8", marks=pytest.mark.thorough)])
def test_keys_in_several_calls_give_the_whole_and_on_a_cpu_its_bits(backend, dtype):
    """The calls end inside the CPU kernel's segments and at their ends, and some rows have no keys in one."""
    shape, scoring = dataclasses.replace(SHAPES[0], width=3, context=1280, dtype=dtype), Scoring(jnp.sum, 8)
    problem = make_problem(shape, lengths=[1280, 1100, 70], counts=[3, 2, 3], seed=0)
    q, pool, rows = arguments(backend, shape, problem)
    running, visible = backend.no_keys(q, 3), visible_keys(problem)[:, :, None]
    for ends in ([192, 512, 0], [1024, 512, 64], [1088, 1024, 64], rows.lengths):
        ends, first = jnp.array(ends), running.keys
        piece = dataclasses.replace(rows, lengths=ends, counts=jnp.where(ends > first, rows.counts, 0))
        piece = skip_pages(piece, first // 64, 64)
        running, scores = call(backend, "attend_next", running, q, pool, piece, scores=scoring)
        if ends[0] == 1024:  # Row 0's new keys, as a share of its first 1024.
            probs = solve(problem, visible & (np.arange(1280) < 1024))[2][0, ..., 192:1024]
            expected = probs.reshape(3, 2, 3, -1, 8).sum((0, 2, 4))
            np.testing.assert_allclose(
                scores[0, :, :104], expected, 2**-8 if rounds_sums(backend, "sum", 8) else 1e-3
            )
    assert_matches(running.attended, problem, visible, shape.dtype)
    if backend.name == "cpu":
        jax.tree.map(np.testing.assert_array_equal, running.attended, call(backend, "attend", q, pool, rows))


def test_very_large_scores_stay_finite(backend):
    shape = SHAPES[2]
    problem = make_problem(shape, lengths=[640, 21, 300], counts=[21, 21, 21], seed=1)
    q, pool, rows = arguments(backend, shape, problem)
    partial = call(backend, "attend", q * 1e4, pool, rows)
    assert np.isfinite(partial.out).all() and np.isfinite(partial.logsumexp).all()


def test_float16_matches_float64(backend):
    if backend.name not in ("reference", "gpu", "gpu-interpreted"):
        pytest.skip("these kernels are given float32")
    shape = dataclasses.replace(SHAPES[1], dtype="float16")
    problem = make_problem(shape, lengths=[576, 66, 200], counts=[5, 4, 0], seed=2)
    partial = call(backend, "attend", *arguments(backend, shape, problem))
    assert_matches(partial, problem, visible_keys(problem)[:, :, None], shape.dtype)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("half", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize("shape", [SHAPES[1], INT8], ids=lambda shape: shape.dtype)
def test_a_bad_token_spoils_the_queries_that_see_it_and_no_earlier_one(backend, shape, half, bad):
    problem = make_problem(shape, lengths=[576, 66, 200], counts=[5, 5, 5], seed=2)
    q, pool, rows = arguments(backend, shape, problem)
    new = np.ones((2, 15, shape.kv_heads, shape.dim), np.float32)
    new[half, 8, :, 0] = bad
    out = call(backend, "attend", abs(q), write(pool, *new, rows), rows).out
    assert np.flatnonzero(np.isnan(out).any((1, 2))).tolist() == [8, 9]


def test_merging_empty_partials_gives_no_nan():
    empty, one = empty_partial((1, 2)), Partial(jnp.array([[1.0, 2.0]]), jnp.array([-300.0]))
    with jax.debug_nans():
        np.testing.assert_equal(jax.device_get(merge(empty, empty)), jax.device_get(empty))
        np.testing.assert_equal(jax.device_get(merge(empty, one)), jax.device_get(one))
