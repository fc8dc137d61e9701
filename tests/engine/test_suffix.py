"""Which requests draft from which earlier outputs, as their counters show."""

from dataclasses import replace

import pytest

from specjax import Engine
from specjax.engine.request import core_request
from specjax.evaluation.trials import TimedEngine
from specjax.serving.protocol import read_call
from tests.helpers import SMALL_PAGES, ids, tokens, traffic

LONG = {"max_position_embeddings": 256, "num_hidden_layers": 1, "vocab_size": 256}
# The penalty keeps the model from repeating itself, so that only an earlier output can give long drafts.
FRESH = {"max_tokens": 120, "ignore_eos": True, "repetition_penalty": 100.0}
PROMPT = [5, 9, 2, 7]


@pytest.fixture(scope="module")
def shared(tiny_folder):
    return Engine(tiny_folder(**LONG), method="suffix", batch_size=2, **SMALL_PAGES)


@pytest.fixture
def engine(shared):
    shared.core.reset()
    return shared


@pytest.fixture(scope="module")
def plain(tiny_folder):
    return Engine(tiny_folder(**LONG), method="plain", batch_size=2, **SMALL_PAGES)


def counters(engine, **options):
    stats = engine.generate(ids(PROMPT, **FRESH | options)).stats
    return stats.rounds, stats.drafted, stats.accepted


def test_a_repeated_request_is_copied_in_long_drafts_and_equals_plain(engine, plain, compilations):
    request = ids(PROMPT, **FRESH)
    compilations.clear()
    first, second = engine.generate(request), engine.generate(request)
    assert not compilations
    assert first.token_ids == second.token_ids == plain.generate(request).token_ids
    assert (first.stats.rounds, second.stats.rounds) == (119, 7)


def test_mixed_traffic_equals_plain(engine, plain):
    requests = traffic(12, seed=0) * 2
    completions = engine.generate(requests)
    assert tokens(completions) == tokens(plain.generate(requests))
    first, again = (sum(each.stats.accepted for each in half) for half in (completions[:12], completions[12:]))
    assert again > first + 40


def test_counters_are_the_same_whether_or_not_another_scope_served_the_text(engine):
    alone = [counters(engine, cache_salt="mine") for _ in range(3)]
    engine.core.reset()
    among = []
    for salt in ("theirs", None, ""):
        assert counters(engine, cache_salt=salt) == alone[0]
        among.append(counters(engine, cache_salt="mine"))
    assert among == alone and alone[0] != alone[1]


def test_a_request_that_does_not_share_neither_reads_nor_is_read(engine):
    private = counters(engine, share_output=False)
    assert counters(engine, share_output=False) == counters(engine) == private
    assert counters(engine, share_output=False) == private != counters(engine)


def test_server_calls_share_only_in_a_scope_that_they_name(engine):
    def rounds(key=None, **labels):
        call = read_call({"prompt": PROMPT, **FRESH, **labels}, False, {"share_output": True}, 256, key)
        return engine.generate(call.prompts[0]).stats.rounds

    cold = rounds()
    unnamed = [
        {},
        {"key": 0},
        {"prompt_cache_key": "a"},
        {"user": ""},
        {"share_output": True},
        {"user": "c", "share_output": False},
    ]
    assert {rounds(**each) for each in unnamed * 2} == {cold}
    named = [{"user": "a"}, {"user": "b"}, {"user": "a", "key": 0}, {"cache_salt": "a"}, {"user": 0}]
    assert {rounds(**each) for each in named} == {cold}
    assert all(rounds(**each) < cold / 4 for each in named)


def test_a_seeded_request_repeats_whatever_was_served_before(engine, plain):
    request = ids(PROMPT, max_tokens=60, temperature=0.7, seed=3, ignore_eos=True)
    first = engine.generate(request)
    engine.generate([replace(request, seed=seed) for seed in range(4, 8)])
    second = engine.generate(request)
    assert first.token_ids == second.token_ids == plain.generate(request).token_ids
    assert second.stats.accepted > first.stats.accepted + 20


def test_a_cancelled_request_leaves_its_output_and_a_preempted_one_does_not(engine):
    core, cold = engine.core, counters(engine, share_output=False)

    def interrupted(stop):
        request = core_request(ids(PROMPT, **FRESH), PROMPT, 200, None)
        core.add(request)
        while len(request.output) < 60:
            core.step()
        stop(request)
        core.abort(request)
        return counters(engine)

    assert interrupted(core.preempt) == cold
    core.reset()
    assert interrupted(core.abort)[2] > 45


def test_the_cache_outlasts_new_weights_but_not_sleep(engine):
    cold = counters(engine)
    engine.core.set_params(engine.core.params)
    assert counters(engine)[0] < cold[0] / 4
    engine.core.sleep()
    assert counters(engine) == cold


@pytest.mark.thorough
def test_trials_gain_from_earlier_outputs_only_if_asked_and_never_from_another_trial(tiny_folder, plain):
    settings = {"method": "suffix", "draft_length": 4, **SMALL_PAGES}
    for asked in ({}, {"output_cache_tokens": 1024}):
        timed = TimedEngine(tiny_folder(**LONG), **settings, **asked)
        trials = [timed.trial([ids(PROMPT, **FRESH)] * 2) for _ in range(2)]
        rounds = [[each.completion.stats.rounds for each in trial.answers] for trial in trials]
        assert rounds == [[119, 24 if asked else 119]] * 2
    # A fixed length still needs coupling, since the drafts depend on earlier requests.
    seeded = [ids(PROMPT, max_tokens=40, temperature=0.7, seed=3, ignore_eos=True)] * 2
    assert tokens(timed.engine.generate(seeded)) == tokens(plain.generate(seeded))


@pytest.mark.thorough
def test_a_split_model_drafts_the_same(tiny_folder, engine):
    split = Engine(tiny_folder(**LONG), method="suffix", tensor_parallel=2, batch_size=2, **SMALL_PAGES)
    first, second = (split.generate(ids(PROMPT, **FRESH)) for _ in range(2))
    assert first.token_ids == second.token_ids == engine.generate(ids(PROMPT, **FRESH)).token_ids
    assert second.stats.rounds < first.stats.rounds / 4
