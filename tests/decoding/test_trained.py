"""The trained methods with random weights. tests/training serves trained ones."""

import jax
import pytest

import specjax
from specjax import Decoder, Engine, FixedLength, Params
from specjax.core.generate import equal_shares
from specjax.core.prefill import empty_state
from specjax.engine.plan import make_plan
from specjax.engine.presets import PRESETS
from specjax.engine.settings import Settings
from specjax.engine.sizing import MemoryBudget
from specjax.kv.capacity import Compression
from tests.helpers import WITH_RELEASED, all_free, tokens, traffic

SETTINGS = {"dtype": "float32", "batch_size": 3, "page_size": 4, "prefill_chunk": 8}
STREAMED = {"offload": "always", "offload_chunk": 8, "offload_tail": 2}


@pytest.fixture(scope="module")
def plain(tiny_folder):
    return tokens(Engine(tiny_folder(), method="plain", **SETTINGS).generate(traffic(24, seed=0)))


@pytest.mark.parametrize(
    ("method", "more"),
    [
        ("hspec", {}),
        ("dflash", STREAMED),
        pytest.param("eagle3", STREAMED, marks=pytest.mark.thorough),
        ("memory", {"kv_tokens": 100}),
    ],
)
def test_ragged_traffic_gives_plains_tokens_and_frees_all(tiny_folder, tiny_drafter, plain, method, more):
    engine = Engine(
        tiny_folder(),
        draft_model=tiny_folder(),
        drafter=tiny_drafter(method),
        method=method,
        **SETTINGS,
        **more,
    )
    done = engine.generate(traffic(24, seed=0))
    assert tokens(done) == plain
    assert 0 < sum(each.stats.accepted for each in done) < sum(each.stats.drafted for each in done)
    assert (done[0].stats.method, all_free(engine)) == (method, True)
    # A row's drafts owe nothing to its neighbours, or to the request that it held before.
    engine.core.prefill_first = True  # A token from a pass of prefill has no drafts.
    done, again = (engine.generate(traffic(24, seed=0)[::order])[::order] for order in (1, -1))
    assert [each.stats.accepted for each in again] == [each.stats.accepted for each in done]


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["dflash", "eagle3", "memory"])
def test_auto_takes_a_trained_drafter(tiny_folder, tiny_drafter, plain, method):
    engine = Engine(
        tiny_folder(), draft_model=tiny_folder(), drafter=tiny_drafter(method), **SETTINGS | {"batch_size": 2}
    )
    assert tokens(engine.generate(traffic(24, seed=0))) == plain


def test_only_hspec_keeps_a_state_that_does_not_grow(tiny, tiny_folder, tiny_drafter):
    def held(method, context):
        decoder = Decoder(WITH_RELEASED[method], FixedLength(3))
        params = Params(tiny(), specjax.load_drafter(tiny_drafter(method), tiny_folder(), dtype="float32"))
        state = jax.eval_shape(empty_state, decoder, params, equal_shares(decoder, params, 1, context, 8)[0])
        return sum(4 * leaf.size for leaf in jax.tree.leaves(state.drafter))

    token = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, their size, and bytes
    assert held("hspec", 1024) == held("hspec", 8192) == 64 * 4
    assert held("dflash", 8192) == 8192 * token
    assert 4096 * token < held("memory", 8192) < (4096 + 300) * token


@pytest.mark.parametrize("limit", [1, 9, 17, 100])
def test_compressed_pages_admit_whatever_the_targets_do(limit):
    budget = MemoryBudget(1500, 0, target_token=4, drafter_token=1, compression=Compression(sinks=9, ratio=4))
    plan = make_plan(PRESETS["memory"], Settings(batch_size=8, page_size=4), budget, 100)
    allocator, capacity = plan.allocator(), plan.capacity
    admitted = sum(allocator.take(row, limit) is not None for row in range(8))
    assert admitted == min(8, capacity.pages // capacity.pages_for(limit))
    assert capacity.drafter_pages < capacity.pages


@pytest.mark.thorough
@pytest.mark.parametrize("method", WITH_RELEASED)
def test_no_program_copies_a_pool(tiny_folder, tiny_drafter, method):
    config = {"head_dim": 128, "max_position_embeddings": 32768}
    folder = tiny_folder(**config)
    runner = Engine(
        folder, draft_model=folder, drafter=tiny_drafter(method, config), method=method, prefill_chunk=16
    ).core.runner
    for program in (runner.burst_program, runner.prefill_program):
        assert program.memory_analysis().temp_size_in_bytes < runner.state.kv.pools[0].pages.nbytes / 4
