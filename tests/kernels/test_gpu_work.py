"""How the GPU's attention shares its work out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax_kernels import Pool, Rows, Scoring
from specjax_kernels.gpu import GpuBackend
from specjax_kernels.tiles import Request
from tests.kernels.oracle import Shape, assert_matches, assert_scores_match, make_problem, visible_keys


def launch(lengths):
    """The plan and the list of an H100, for one query a row at Llama-3.1-8B's heads."""
    backend, batch, lengths = GpuBackend(), len(lengths), np.asarray(lengths, np.int32)
    q, pool = np.zeros((batch, 32, 128)), Pool(np.zeros((1, 8, 128, 256), jnp.bfloat16))
    rows = Rows(np.zeros((batch, 1024), np.int32), lengths, lengths - 1, lengths.clip(max=1), 1)
    plan = backend.plan(q, pool, rows, None, 131072)
    return plan.items, backend._common(plan, q, pool, rows, lengths).work


def test_one_long_request_gets_as_many_splits_among_32_rows_as_alone():
    alone, no_list = launch([131072])
    _, work = launch([0] * 20 + [131072] + [100] * 11)
    assert no_list is None
    assert work.splits.tolist() == [1] * 20 + [alone] + [1] * 11 and alone == 132 // 8


def test_the_list_has_room_for_every_split():
    random = np.random.default_rng(0)
    for longest in (1, 300, 3000, 131072):
        for _ in range(10):
            items, work = launch(random.integers(0, longest, 32) * (random.random(32) < random.random()))
            owners = np.arange(32).repeat(work.splits)
            assert len(owners) <= items == 47
            np.testing.assert_array_equal(work.requests[: len(owners)], owners)
            np.testing.assert_array_equal(work.firsts, np.searchsorted(owners, np.arange(32)))


@pytest.mark.parametrize("scores", [None, Scoring(jnp.sum)], ids=["tiles", "run"])
def test_interpreted_rows_with_many_splits_one_and_none_match_float64(scores):
    shape = Shape(width=2, kv_heads=1, group=2, dim=16, page_size=128, context=1024, dtype="float32")
    problem = make_problem(shape, [130, 0, 1024, 5, 400], counts=[2, 0, 2, 1, 1], seed=0)
    attend = jax.jit(GpuBackend(cores=8, interpret=True).attend, static_argnames="scores")
    partial, visible = attend(*problem.arguments(jnp.float32), scores=scores), visible_keys(problem)[:, :, None]
    assert_matches(partial, problem, visible, shape.dtype)
    if scores:
        assert_scores_match(partial.scores, problem, visible, "sum")


@pytest.mark.parametrize(("window", "unmasked"), [(None, (0, 8)), (512, (5, 8)), (100, (8, 8))])
def test_only_the_diagonal_and_a_windows_edge_are_masked(window, unmasked):
    """The second tile of 32 queries from position 1,000 on, in blocks of 128 keys."""
    request = Request(jnp.int32(1512), jnp.int32(1000), jnp.int32(512), 4, window)
    assert request.seen_by_all(jnp.int32(1), 128).whole_blocks(128, 0, 9) == unmasked


def test_interpreted_unmasked_blocks_leave_dead_rows_empty_and_read_no_unused_slot():
    shape = Shape(width=20, kv_heads=1, group=2, dim=16, page_size=64, context=1024, dtype="float32")
    problem = make_problem(shape, [1024, 650, 530], counts=[20, 17, 3], seed=0)
    problem.forget_before(400)
    attend = jax.jit(GpuBackend(cores=4, interpret=True).attend, static_argnames="window")
    partial = attend(*problem.arguments(jnp.float32), window=400)
    assert_matches(partial, problem, visible_keys(problem, 400)[:, :, None], shape.dtype)
