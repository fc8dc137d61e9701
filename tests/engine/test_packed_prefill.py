"""Prompts and decoding rows share passes, under one budget of tokens."""

import random
from dataclasses import replace

import jax.numpy as jnp
import pytest

from specjax import Decoder, Drafter, Engine, FixedLength, ModelDrafter, Proposal, Sampling
from specjax.engine.core_request import CoreRequest
from specjax.engine.token_budget import TokenBudget
from specjax.utils.structs import part
from specjax_kernels import Backend
from tests.helpers import all_free, ids, sparse_settings, tokens, traffic

CONFIG = {"max_position_embeddings": 256}
SETTINGS = {"dtype": "float32", "page_size": 4, "prefill_chunk": 16, "draft_length": 3, "batch_size": 4}
LONG = [1 + at * at % 53 for at in range(140)]


@pytest.fixture(scope="module")
def make(tiny_folder):
    small = tiny_folder(num_hidden_layers=1, **CONFIG)
    return lambda **more: Engine(tiny_folder(**CONFIG), **{"draft_model": small} | SETTINGS | more)


@pytest.fixture(scope="module")
def pair(make):
    return make(method="draft", draft_window=0)


def passes_of(engine, monkeypatch):
    """Returns a list that gains each pass's tokens of prompts, its number of decoding rows and its width."""
    engine.core.sleep()
    passes, prefill = [], engine.core.runner.prefill

    def recorded(counts, decoding, width, *rest):
        passes.append((list(counts.values()), len(decoding), width))
        return prefill(counts, decoding, width, *rest)

    monkeypatch.setattr(engine.core.runner, "prefill", recorded)
    return passes


def start_chats(core, **options):
    """Returns two sampled requests that have had one round."""
    core.sleep()
    core._seeds = random.Random(0)
    sampling = Sampling(temperature=1.0, ignore_eos=True)
    chats = [CoreRequest([first, 2, 3], 70, sampling, **options) for first in (4, 5)]
    for each in chats:
        core.add(each)
    core.step()
    core.runner.burst_rounds = 1
    core.step()
    return chats


def finish(core):
    while core.running or core.waiting:
        core.step()


def test_each_decoding_row_gains_a_token_in_every_pass_of_a_long_prompt(pair):
    chats, passes = start_chats(core := pair.core), []
    core.add(long := CoreRequest(LONG, 141))
    while not long.output:
        before = [len(each.output) for each in chats]
        core.step()
        passes.append([len(each.output) - length for each, length in zip(chats, before, strict=True)])
    assert passes == [[1, 1]] * 10  # Each has room for 14 tokens of the prompt.
    finish(core)
    assert all_free(pair)


def test_rows_whose_seeds_need_their_drafts_have_rounds_between_the_passes(pair):
    alone = start_chats(core := pair.core, is_seeded=True)
    finish(core)
    chats = start_chats(core, is_seeded=True)
    before = len(chats[0].output)
    core.add(long := CoreRequest(LONG, 141))
    while not long.output:
        core.runner.burst_rounds = 1
        core.step()
    assert len(chats[0].output) >= before + 8
    finish(core)
    assert [each.output for each in chats] == [each.output for each in alone]


def test_short_prompts_share_a_pass_and_a_long_one_takes_what_is_left(pair, monkeypatch):
    passes = passes_of(pair, monkeypatch)
    requests = [ids(each, max_tokens=9, ignore_eos=True) for each in ([1, 2], [3, 4, 5], [6], LONG[:30])]
    together = pair.generate(requests)
    assert passes == [([2, 3, 1, 10], 0, 16), ([13], 3, 16), ([7], 3, 16)]
    assert tokens(together) == [pair.generate(each).token_ids for each in requests]


def test_a_prompt_waits_for_the_pages_that_it_can_share_and_only_for_those(pair, monkeypatch):
    passes = passes_of(pair, monkeypatch)
    answers = pair.generate([ids([*LONG[:8], last], max_tokens=1) for last in (1, 2, 3)])
    assert [counts for counts, _, _ in passes] == [[9], [1, 1]]
    assert [each.stats.cached_tokens for each in answers] == [0, 8, 8]
    passes.clear()
    pair.generate([ids(LONG[20:28], max_tokens=1, cache_salt=salt) for salt in "ab"])
    assert [counts for counts, _, _ in passes] == [[8, 8]]


def assert_drafts_as_after_a_prefill(core):
    """Sampled tokens depend on every draft's distribution, and so on all that the drafter holds."""
    outputs = []
    for prefills_again in (False, True):
        chats = start_chats(core)
        core.add(long := CoreRequest(LONG, 141))
        while not long.output:
            core.step()
        if prefills_again:
            core.sleep()
            core.prefill_first = True
        finish(core)
        core.prefill_first = False
        outputs.append([each.output for each in chats])
    assert outputs[0] == outputs[1]


def test_a_draft_model_catches_up_with_the_tokens_that_it_did_not_draft(pair):
    assert_drafts_as_after_a_prefill(pair.core)


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["hspec", "dflash", "eagle3", "memory"])
def test_a_trained_drafter_follows_the_tokens_that_it_did_not_draft(make, tiny_drafter, method):
    config = CONFIG | {"num_hidden_layers": 1} if method == "memory" else CONFIG
    assert_drafts_as_after_a_prefill(make(method=method, drafter=tiny_drafter(method, config)).core)


@pytest.mark.thorough
def test_streamed_rows_decode_in_the_passes_too(make, pair, tmp_path, monkeypatch):
    engine = make(method="sparsespec-l", offload="always", offload_chunk=16, **sparse_settings(tmp_path))
    passes = passes_of(engine, monkeypatch)
    requests = [ids(each, max_tokens=30, ignore_eos=True) for each in (LONG[::-2], LONG)]
    answers = engine.generate(requests)
    assert tokens(answers) == [pair.generate(each).token_ids for each in requests]
    assert sum(decoding for _, decoding, _ in passes) >= 8 and answers[0].stats.host_bytes_read


def test_where_padding_takes_time_only_a_nearly_full_pass_is_wide(make, pair, monkeypatch):
    monkeypatch.setattr(Backend, "prefill_chunk", 8)
    engine = make(method="draft", draft_window=0, backend="reference", prefill_chunk=32)
    passes, request = passes_of(engine, monkeypatch), ids(LONG[:75], max_tokens=20, ignore_eos=True)
    ours, theirs = engine.generate(request), pair.generate(request)
    assert passes == [([32], 0, 32), ([32], 0, 32), ([8], 0, 8), ([3], 0, 8)]
    assert (ours.token_ids, ours.stats.accepted) == (theirs.token_ids, theirs.stats.accepted)

    requests = traffic(12, seed=0)
    assert tokens(engine.generate(requests)) == [pair.generate(each).token_ids for each in requests]
    assert all(sum(counts) + decoding <= width for counts, decoding, width in passes)
    assert {width for _, decoding, width in passes if decoding} == {8, 32}


def test_a_pass_is_wide_to_spare_only_a_row_that_streams():
    budget, request = TokenBudget(512, 8192, 8), CoreRequest([0] * 20_600, 21_000)
    request.found(20_000)
    assert [budget.share_out(0, [request], tail) for tail in (21_000, 512)] == [(512, [512]), (8192, [600])]


@part
class Counting(Drafter):
    def init(self, params, capacity):
        return jnp.zeros(capacity.batch, jnp.int32)

    def observe(self, params, state, span):
        earlier = jnp.where(span.starts > 0, state.drafter[span.rows], 0)
        return replace(state, drafter=state.drafter.at[span.rows].set(earlier + span.counts))

    def propose(self, params, state, wanted, width):
        return state, Proposal(state.tokens[:, :width], wanted)


@pytest.mark.thorough
def test_a_drafter_is_told_only_once_that_a_row_is_new(make):
    core = make(decoder=Decoder(Counting(), FixedLength(3)), draft_model=None, draft_length=None).core
    core.add(request := CoreRequest(LONG[:40], 60))
    while not request.output:
        core.step()
    assert core.runner.state.drafter[0] == 40


@pytest.mark.thorough
def test_a_row_that_no_pass_has_served_offers_none_of_the_drafters_pages(make):
    core = make(decoder=Decoder(ModelDrafter(lazy=True), FixedLength(3)), draft_length=None).core
    for prompt, most in ((LONG[:41], 42), (LONG[::-3], 60)):  # The draft model reads only the second.
        core.add(CoreRequest(prompt, most, Sampling(ignore_eos=True)))
        finish(core)
    core.add(CoreRequest(LONG[:41], 60))
    core._next_to_prefill(0)
    assert core.runner.cached(0) == [40, 0]
