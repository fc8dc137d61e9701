"""Pages that requests share, and rows that give theirs up and resume."""

import collections
import functools
from dataclasses import replace

import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import pytest

import specjax
from specjax import Engine
from specjax.engine import runner
from specjax.engine.core import EngineCore
from specjax.engine.core_request import CoreRequest
from specjax.engine.prefixes import Prefixes
from specjax.engine.scheduler import Scheduler
from specjax.kv.allocator import Allocator
from specjax.kv.pages import Pages
from specjax.utils.structs import part
from tests.helpers import all_free, ids, sparse_settings, tokens

CONFIG = {"max_position_embeddings": 1024}
SETTINGS = {"dtype": "float32", "page_size": 4, "prefill_chunk": 64, "draft_length": 3}
PAGED = {"draft_window": 0}  # so that a draft model has pages to share
BOOK = [7 * at * at % 61 for at in range(300)] + [at * at * at % 59 for at in range(300)]


def outcome(completion):
    return completion.token_ids, completion.stats.acceptance_histogram


@pytest.fixture(scope="module")
def make(tiny_folder):
    small = tiny_folder(num_hidden_layers=1, **CONFIG)
    return lambda **more: Engine(tiny_folder(**CONFIG), **{"draft_model": small} | SETTINGS | PAGED | more)


@pytest.fixture(scope="module")
def pair(make):
    return make(method="draft", batch_size=3, kv_tokens=1024)


@pytest.fixture(scope="module")
def engine_for(make, pair, tiny_drafter, tmp_path_factory):
    @functools.cache
    def engine(method):
        if method in ("hspec", "dflash", "eagle3", "memory"):
            trained_on = CONFIG | ({"num_hidden_layers": 1} if method == "memory" else {})
            return make(method=method, drafter=tiny_drafter(method, trained_on))
        if method == "streamed ngram":
            return make(method="ngram", offload="auto", offload_chunk=32, prefill_chunk=8, kv_tokens=200)
        settings = sparse_settings(tmp_path_factory.mktemp("calibration"))
        return pair if method == "draft" else make(method=method, overlap="always", **settings)

    return engine


@pytest.fixture(scope="module")
def auto(tiny_folder):
    folder = tiny_folder(**CONFIG)
    return Engine(folder, draft_model=folder, **SETTINGS | PAGED | {"draft_length": None})


@pytest.fixture
def one_round_a_step(monkeypatch):
    monkeypatch.setattr(runner, "BURST_SECONDS", 0)


def test_a_prompt_drafts_alike_cold_warm_offloaded_and_in_any_chunks(make, pair):
    request = ids(BOOK, max_tokens=60)
    cold, warm = pair.generate(request), pair.generate(request)
    offloaded = make(method="specstream", offload="always", offload_chunk=64).generate(request)
    wide = make(method="draft", prefill_chunk=599).generate(request)
    assert outcome(cold) == outcome(warm) == outcome(offloaded) == outcome(wide)
    assert 0 < cold.stats.accepted < cold.stats.drafted
    assert (cold.stats.cached_tokens, warm.stats.cached_tokens) == (0, 596)
    assert offloaded.stats.host_bytes_read > 0


def test_requests_that_run_together_share_a_prompt_that_fits_only_once(pair):
    updates = list(pair.stream([ids([*BOOK[::-1], last], max_tokens=90) for last in range(3)]))
    first_end = next(at for at, update in enumerate(updates) if update.completion)
    assert {update.index for update in updates[:first_end]} == {0, 1, 2}
    assert sorted(each.completion.stats.cached_tokens for each in updates if each.completion) == [0, 600, 600]
    assert all_free(pair)


def test_beside_streamed_history_only_resident_requests_share(engine_for, pair):
    engine = engine_for("streamed ngram")
    requests = [ids(BOOK[:length], max_tokens=20) for length in (50, 50, 500, 500, 50, 50)]
    done = engine.generate(requests)
    assert tokens(done) == tokens(pair.generate(requests))
    assert [each.stats.host_bytes_read > 0 for each in done] == [False, False, True, True, False, False]
    assert [done[at].stats.cached_tokens for at in (1, 2, 3, 5)] == [48, 0, 0, 48]


def test_a_page_is_shared_only_after_the_same_tokens(pair):
    pair.generate(ids([1, 1, 1, 1, 2, 2, 2, 2, 3], max_tokens=1))
    prompts = [9, 1, 1, 1, 2, 2, 2, 2, 3], [2, 2, 2, 2, 3], [1, 1, 1, 1, 2, 2, 2, 9, 3]
    assert [pair.generate(ids(each, max_tokens=1)).stats.cached_tokens for each in prompts] == [0, 0, 4]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("method", "reused"),
    [
        ("specstream", "all"),
        ("sparsespec-l", "all"),
        ("aspire", "all"),
        ("hspec", "all"),
        ("dflash", "all"),
        ("dustin", "the prompt"),
        ("eagle3", "all"),
        ("memory", "nothing"),
    ],
)
def test_a_second_turn_is_what_it_would_be_cold(engine_for, method, reused):
    engine = engine_for(method)
    engine.core.sleep()
    first = engine.generate(ids(BOOK[:70], max_tokens=30))
    turn = ids([*BOOK[:70], *first.token_ids, 5, 6], max_tokens=40)
    warm = engine.generate(turn)
    engine.core.sleep()
    cold = engine.generate(turn)
    assert (outcome(warm), cold.stats.cached_tokens) == (outcome(cold), 0)
    assert warm.stats.cached_tokens in {"all": range(84, 100), "the prompt": [68], "nothing": [0]}[reused]


@pytest.mark.thorough
def test_eagle3_shares_a_page_only_if_the_token_after_it_is_the_same(engine_for):
    engine = engine_for("eagle3")
    requests = [
        ids([*BOOK[:8], after, 1, 2, 3, 4], max_tokens=30, temperature=3.0, seed=0) for after in (5, 6, 6)
    ]
    engine.core.sleep()
    warm = [engine.generate(each) for each in requests]
    engine.core.sleep()
    assert [each.stats.cached_tokens for each in warm] == [0, 4, 12]
    assert outcome(warm[1]) == outcome(warm[2]) == outcome(engine.generate(requests[1]))


@pytest.mark.thorough
def test_autos_draft_model_reads_only_what_its_pages_lack(auto):
    auto.core.sleep()
    auto.generate(ids(BOOK[:40], max_tokens=1))  # The draft model is never asked, so has no pages.
    updates = auto.stream(ids(BOOK[:42], max_tokens=9))
    next(updates)
    assert auto.core.runner.cached(0) == [42, 0]
    assert list(updates)[-1].completion.stats.cached_tokens == 40


def preempted_often(engine, requests):
    """Every fourth update preempts all rows, and every other such time the prefix cache is lost too."""
    core, texts, done, preempted = engine.core, collections.defaultdict(str), {}, set()
    for count, update in enumerate(engine.stream(requests)):
        texts[update.index] += update.text
        done[update.index] = update.completion
        if count % 4 == 0:
            preempted.update(core.running)
            for request in list(core.running):
                core.preempt(request)
            assert all_free(engine)
        if count % 8 == 4:
            core.sleep()
    assert len(preempted) == len(requests)
    assert all(texts[index] == each.text for index, each in done.items())
    assert all_free(engine)
    return [done[index] for index in range(len(requests))]


def requests_to_preempt(length=70):
    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.2}
    options = [penalties, {"temperature": 1.0, "seed": 3}, {"temperature": 0.7, "seed": 4, **penalties}]
    return [
        ids(BOOK[at : at + length], max_tokens=40, ignore_eos=True, **each) for at, each in enumerate(options)
    ]


THOROUGH = ("specstream", "sparsespec-l", "aspire", "hspec", "dflash", "eagle3", "memory")


@pytest.mark.parametrize(
    "method",
    ["draft", "streamed ngram", *(pytest.param(each, marks=pytest.mark.thorough) for each in THOROUGH)],
)
def test_preemption_changes_no_token_and_no_draft(engine_for, method, one_round_a_step, monkeypatch):
    engine, requests = engine_for(method), requests_to_preempt(250 if method == "streamed ngram" else 70)
    monkeypatch.setattr(engine.core, "prefill_first", True)  # A token from a pass of prefill has no drafts.
    resumed, undisturbed = preempted_often(engine, requests), engine.generate(requests)
    assert tokens(resumed) == tokens(undisturbed)
    # Only a seeded row of aspire's replays its rounds. A greedy one may choose other pages for a round.
    same_drafts = slice(method == "aspire", None)
    assert list(map(outcome, resumed[same_drafts])) == list(map(outcome, undisturbed[same_drafts]))
    assert all(each.stats.accepted < each.stats.drafted for each in resumed[1:2])
    assert all(each.stats.host_bytes_read > 0 for each in resumed) == (method == "streamed ngram")


@pytest.mark.thorough
def test_preemption_changes_no_token_where_a_clock_chooses_the_drafts(auto, one_round_a_step):
    requests = requests_to_preempt()
    assert tokens(preempted_often(auto, requests)) == tokens(auto.generate(requests))


def test_a_preempted_row_goes_first_and_prefills_only_what_the_cache_has_lost(pair, monkeypatch):
    core, chunks = pair.core, []
    core.sleep()
    prefill = core.runner.prefill
    monkeypatch.setattr(core.runner, "prefill", lambda *each: chunks.append(each) or prefill(*each))
    updates = pair.stream([ids(each, max_tokens=90, ignore_eos=True) for each in (BOOK, BOOK[::-1])])
    next(updates)
    (first,), (second,) = core.running, core.waiting
    for lose_the_cache, expected in ((False, 1), (True, 10)):
        core.preempt(first)
        if lose_the_cache:
            core.sleep()
        assert list(core.waiting) == [first, second]
        chunks.clear()
        length = len(first.output)
        while len(first.output) == length:
            pair.frontend.step()
        assert len(chunks) == expected
    assert [each.completion.stats.cached_tokens for each in updates if each.completion] == [0, 0]


@pytest.mark.thorough
def test_a_replay_that_strays_keeps_the_output_and_spoils_no_page(engine_for, pair, one_round_a_step):
    engine = engine_for("aspire")
    engine.core.sleep()
    updates = engine.stream(ids(BOOK[:70], max_tokens=40, ignore_eos=True, temperature=1.0, seed=3))
    shown = "".join(next(updates).text for _ in range(8))
    (request,) = engine.core.running
    before = [*request.output]
    engine.core.sleep()
    request.sampling = replace(request.sampling, seed=4)  # This stands for a change in rounding.
    *_, last = rest = list(updates)
    output = last.completion.token_ids
    assert (output[: len(before)], len(output), request.preemptions) == (before, 40, 2)
    assert shown + "".join(each.text for each in rest) == last.completion.text
    turn = ids(BOOK[:70] + output, max_tokens=20)
    assert engine.generate(turn).token_ids == pair.generate(turn).token_ids


@part
class CountingDrafter(specjax.Drafter):
    """Its drafts follow from the sum of the tokens that it has observed, and from the number of rounds."""

    def init(self, params, capacity):
        return jnp.zeros(capacity.batch, jnp.int32)

    def observe(self, params, state, span):
        kept = jnp.where(jnp.arange(span.tokens.shape[1])[None] < span.counts[:, None], span.tokens, 0)
        earlier = jnp.where(span.starts > 0, state.drafter[span.rows], 0)
        total = earlier + kept.sum(1, dtype=jnp.int32) + int(not span.is_prompt)
        return replace(state, drafter=state.drafter.at[span.rows].set(total))

    def propose(self, params, state, wanted, width):
        return state, specjax.Proposal(state.drafter[:, None].repeat(width, 1) % 60, wanted)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("drafter", "reused"), [(CountingDrafter(), 0), (specjax.ModelDrafter(lazy=True), 596)]
)
def test_a_users_decoder_repeats_a_seed_cold_warm_and_preempted(pair, drafter, reused, one_round_a_step):
    decoder, capacity = specjax.Decoder(drafter, specjax.FixedLength(3)), pair.core.capacity
    scheduler = Scheduler(Allocator(decoder.store, capacity), Prefixes(decoder, capacity, []))
    core = EngineCore(runner.Runner(decoder, pair.core.params, capacity, chunk=64), scheduler)

    def run(preempt_at=()):
        sampling = specjax.Sampling(temperature=3.0, seed=1, ignore_eos=True)
        core.add(request := CoreRequest(BOOK, len(BOOK) + 200, sampling, is_seeded=True))
        passes = 0
        while core.running or core.waiting:
            for _ in core.step():
                if (passes := passes + 1) in preempt_at:
                    core.sleep()
        return request

    cold, warm, preempted = run(), run(), run(preempt_at=(1, 5, 20))
    assert cold.output == warm.output == preempted.output
    assert (cold.cached_tokens, warm.cached_tokens, preempted.preemptions) == (0, reused, 3)


def test_dynamic_rope_shares_only_between_requests_with_the_same_angles(tiny_folder):
    folder = tiny_folder(max_position_embeddings=32, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    requests = [
        ids(BOOK[:length], max_tokens=count)
        for length, count in [(17, 5), (32, 60), (33, 5), (41, 5), (41, 60)]
    ]
    warm, cold = (
        Engine(folder, method="plain", prefix_cache=each, **SETTINGS).generate(requests)
        for each in (True, False)
    )
    assert tokens(warm) == tokens(cold)
    assert [each.stats.cached_tokens for each in warm + cold] == [0, 16, 0, 0, 40] + [0] * 5


@hypothesis.given(st.lists(st.text("ab", min_size=1, max_size=5) | st.integers(0, 9), max_size=40))
def test_a_held_page_is_never_handed_out_for_other_tokens(actions):
    """Text is a request, with a letter for each page. A number releases one."""
    pool, held, contents = Pages(8), [], {}
    for action in actions:
        if isinstance(action, int):
            if held:
                pool.release(held.pop(action % len(held))[0])
            continue
        keys = [action[: at + 1].encode() for at in range(len(action))]
        found = pool.find(keys[:-1])
        if len(keys) <= pool.room(found):
            pages = pool.take(len(keys), found)
            contents |= dict(zip(pages[len(found) :], keys[len(found) :], strict=True))
            pool.publish(pages, keys)
            held.append((pages, keys))
        assert all([contents[page] for page in pages] == keys for pages, keys in held)
        assert pool.free == 8 - len(collections.Counter(page for pages, _ in held for page in pages))


def test_the_end_of_the_longest_unused_prefix_is_dropped_first():
    pool = Pages(4)
    for keys in ([b"a", b"ab"], [b"c", b"cd"]):
        pool.publish(pages := pool.take(2, []), keys)
        pool.release(pages)
    pool.take(1, [])
    assert [len(pool.find(keys)) for keys in ([b"a", b"ab"], [b"c", b"cd"])] == [1, 2]
