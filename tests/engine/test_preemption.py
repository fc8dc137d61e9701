"""Pages on demand: requests are admitted on their prompts, and the newest gives way when the pool runs out."""

import hypothesis
import hypothesis.strategies as st
import pytest

from specjax import Engine, StreamedKV
from specjax.engine.core_request import CoreRequest
from specjax.engine.scheduler import Scheduler
from specjax.kv.allocator import Allocator
from specjax.kv.capacity import Capacity, OnDevice
from specjax.kv.store import ResidentKV
from specjax_kernels import NO_PAGE
from tests.helpers import all_free, ids, sparse_settings, tokens

CONFIG = {"max_position_embeddings": 256}
SETTINGS = {"dtype": "float32", "page_size": 4, "prefill_chunk": 16, "draft_length": 3, "batch_size": 6}
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2}
OPTIONS = {}, PENALTIES, {"temperature": 1.0, "seed": 3}, {"temperature": 0.7, "seed": 4, **PENALTIES}


def chats(max_tokens):
    return [
        ids(
            [1 + at * row % 50 for at in range(5 + row)],
            max_tokens=max_tokens,
            ignore_eos=True,
            **OPTIONS[row % 4],
        )
        for row in range(6)
    ]


@pytest.fixture(scope="module")
def make(tiny_folder):
    """The pool holds one whole context."""
    small = tiny_folder(num_hidden_layers=1, **CONFIG)
    return lambda **more: Engine(
        tiny_folder(**CONFIG), draft_model=small, **SETTINGS | {"kv_tokens": 256} | more
    )


@pytest.fixture(scope="module")
def pair(make):
    return make(method="draft", draft_window=0)


def assert_crowding_changes_nothing(engine, max_tokens=120):
    requests = chats(max_tokens)
    crowded, alone = engine.generate(requests), [engine.generate(each) for each in requests]
    assert tokens(crowded) == tokens(alone)
    assert crowded[0].stats.preemptions == 0 < sum(each.stats.preemptions for each in crowded)
    assert not any(each.stats.preemptions for each in alone)
    assert all_free(engine)
    return crowded


def test_six_chats_without_a_limit_run_at_once_in_room_for_one(pair):
    before, most, ended = pair.core.stats().preemptions, 0, []
    for update in pair.stream(chats(10**6)):
        most = max(most, sum(bool(each.output) for each in pair.core.running))
        ended += [(update.index, update.completion)] if update.completion else []
    assert most == 6
    assert [(at, 5 + at + len(each.token_ids)) for at, each in ended] == [(at, 256) for at in range(6)]
    assert pair.core.stats().preemptions - before == sum(each.stats.preemptions for _, each in ended) >= 5
    assert all_free(pair)


def test_a_full_pool_changes_no_token(pair):
    assert_crowding_changes_nothing(pair)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["aspire", "sparsespec-l", "memory"])
def test_a_full_pool_changes_no_token_of_a_drafter_with_state(make, tiny_drafter, tmp_path, method):
    if method == "memory":
        settings = {"drafter": tiny_drafter(method, CONFIG | {"num_hidden_layers": 1})}
    else:
        settings = sparse_settings(tmp_path) | {"batch_size": 6}
    assert_crowding_changes_nothing(make(method=method, **settings))


@pytest.mark.thorough
def test_streamed_requests_take_their_rings_and_chunks_on_demand(make, tmp_path):
    streaming = {
        "offload": "always",
        "offload_chunk": 16,
        "prefill_chunk": 8,
        "kv_tokens": 160,
        "batch_size": 6,
    }
    crowded = assert_crowding_changes_nothing(
        make(method="sparsespec-l", **sparse_settings(tmp_path) | streaming)
    )
    assert all(each.stats.host_bytes_read for each in crowded)


@hypothesis.given(
    sizes=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 24)), min_size=1, max_size=8),
    store=st.sampled_from([ResidentKV(), StreamedKV(8, 2)]),
    pools=st.tuples(st.integers(16, 40), st.sampled_from([0, 16, 30]), st.integers(8, 20)),
    prefer_resident=st.booleans(),
    burst=st.integers(1, 16),
)
def test_every_row_has_pages_of_its_own_for_its_rounds_and_all_end(sizes, store, pools, prefer_resident, burst):
    capacity = Capacity(4, 64, 4, 4, *pools, drafts=2, on_device=OnDevice(sinks=4))
    scheduler = Scheduler(allocator := Allocator(store, capacity, prefer_resident), None)
    requests = [CoreRequest([1] * prompt, prompt + output) for prompt, output in sizes]
    scheduler.waiting.update(dict.fromkeys(requests))
    for _ in range(sum(output for _, output in sizes)):  # Some request gains a token in every turn.
        while admitted := scheduler.admit():
            admitted.unread = 0
        while not (rounds := scheduler.make_room(burst)):
            scheduler.release(newest := next(reversed(scheduler.running)))
            scheduler.requeue(newest)
        tables, pages, slots = allocator.page_tables, [], []
        for request, row in list(scheduler.running.items()):
            request.output += [1] * min(3 * rounds, request.max_length - request.length)
            assert tables.room[row] >= request.length - 1
            pages += set(tables.target.pages[row].tolist()) - {NO_PAGE}
            slots += tables.target.host_slots[
                row, : max(0, request.length - 1 - tables.target.tails[row]) // 8
            ].tolist()
            if request.length == request.max_length:
                scheduler.release(request)
        assert (len(set(pages)), len(set(slots))) == (len(pages), len(slots))
    assert all(each.length == each.max_length for each in requests)
    assert allocator.taken == (0, 0, 0)
