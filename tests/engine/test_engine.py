import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Engine, Request, SpecjaxError
from specjax.engine import sizing
from specjax.engine.core_request import CoreRequest
from tests.helpers import REPETITIVE, SMALL_PAGES, all_free, ids, outputs, run, tokens, traffic
from tests.tiny import CHARACTERS, write_checkpoint

PROMPT = [9, 3]


@pytest.fixture(scope="module")
def plain(tiny_folder):
    return Engine(tiny_folder(), method="plain", **SMALL_PAGES)


@pytest.fixture(scope="module")
def pair(tiny_folder):
    """Four rows, but pages for only about two long requests."""
    small = tiny_folder(num_hidden_layers=1)
    return Engine(tiny_folder(), draft_model=small, method="draft", batch_size=4, kv_tokens=128, **SMALL_PAGES)


@pytest.fixture(scope="module")
def twins(tiny_folder):
    return Engine(tiny_folder(), draft_model=tiny_folder(), draft_length=8, **SMALL_PAGES)


def test_queued_requests_get_the_pure_functions_answers_in_order(tiny, pair):
    requests = traffic(30, seed=0)
    pure = outputs(run("plain", specjax.Params(tiny()), [each.prompt_token_ids for each in requests], 24))
    completions = pair.generate(requests)
    assert tokens(completions) == [row[: each.max_tokens] for row, each in zip(pure, requests, strict=True)]
    assert all(len(each.token_ids) == 1 + each.stats.rounds + each.stats.accepted for each in completions)
    assert all_free(pair)


def test_a_finished_rows_slot_is_refilled_while_others_run(pair):
    requests = [ids([1], max_tokens=60)] + [ids([2, 3], max_tokens=2)] * 9
    assert [update.index for update in pair.stream(requests) if update.completion][-1] == 0


def test_chunk_edges_do_not_starve_the_drafter(twins):
    for length in (7, 8, 9, 16, 17, 35):
        stats = twins.generate(ids(list(range(length)), max_tokens=28)).stats
        assert (stats.rounds, stats.accepted) == (3, 24)


def test_streamed_text_joins_up_to_the_completion(pair):
    updates = list(pair.stream(["hello", "good morning"], max_tokens=30))
    for index in range(2):
        own = [update for update in updates if update.index == index]
        assert len(own) > 2
        assert "".join(update.text for update in own) == own[-1].completion.text


@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_max_tokens_is_never_overshot(tiny_folder, plain, method):
    engine = Engine(tiny_folder(), draft_model=tiny_folder(), method=method, ngram_min=1, **SMALL_PAGES)
    reference = plain.generate(ids(REPETITIVE, max_tokens=11)).token_ids
    completions = engine.generate([ids(REPETITIVE, max_tokens=count) for count in range(1, 12)])
    assert tokens(completions) == [reference[:count] for count in range(1, 12)]
    assert {each.finish_reason for each in completions} == {"length"}


def test_a_stop_wins_over_the_cap_only_if_it_comes_first(plain, twins):
    reference = plain.generate(ids(PROMPT, max_tokens=9))
    assert len(reference.text) == 9
    early = twins.generate(ids(PROMPT, max_tokens=5, stop=reference.text[1:3]))
    assert (early.text, early.token_ids) == (reference.text[:1], reference.token_ids[:3])
    assert (early.finish_reason, early.stats.rounds, early.stats.accepted) == ("stop", 1, 1)
    assert twins.generate(ids(PROMPT, stop=reference.text[1:3])).token_ids == early.token_ids
    assert all_free(twins)
    late = twins.generate(ids(PROMPT, max_tokens=5, stop=[reference.text[3:7]]))
    assert (late.text, late.token_ids, late.finish_reason) == (
        reference.text[:5],
        reference.token_ids[:5],
        "length",
    )


def test_nothing_past_a_stop_reaches_the_next_turn(plain, twins):
    stop = plain.generate(ids(PROMPT, max_tokens=9)).text[1:3]
    second = ids([*PROMPT, *twins.generate(ids(PROMPT, stop=stop)).token_ids, 1], max_tokens=12)
    assert twins.generate(second).token_ids == plain.generate(second).token_ids


def test_end_of_sequence_is_in_the_ids_but_not_the_text(tiny_folder, plain):
    reference = plain.generate(ids(PROMPT, max_tokens=9)).token_ids
    cut = reference.index(reference[3])
    folder = tiny_folder(eos_token_id=[63, reference[3]])
    engine = Engine(folder, draft_model=folder, method="draft", **SMALL_PAGES)
    for max_tokens in (cut + 1, 9):
        completion = engine.generate(ids(PROMPT, max_tokens=max_tokens))
        assert (completion.token_ids, completion.finish_reason) == (reference[: cut + 1], "stop")
        assert completion.text == "".join(CHARACTERS[token] for token in reference[:cut])
    assert engine.generate(ids(PROMPT, max_tokens=9, ignore_eos=True)).token_ids == reference


def test_output_fills_the_context_and_a_longer_prompt_is_refused(plain, twins):
    for length in (64, 65):
        with pytest.raises(SpecjaxError, match=f"{length} tokens, but the context holds 64"):
            twins.generate([ids([1]), ids([1] * length)])
    requests = [ids((REPETITIVE * 6)[:length]) for length in range(56, 64)]
    completions = twins.generate(requests)
    assert tokens(completions) == tokens(plain.generate(requests))
    assert [len(each.token_ids) for each in completions] == list(range(8, 0, -1))


def test_drafting_stops_at_the_drafters_context_and_the_stats_say_so(tiny_folder, plain):
    short = tiny_folder(max_position_embeddings=32)
    engine = Engine(tiny_folder(), draft_model=short, draft_length=4, **SMALL_PAGES)
    requests = [ids(list(range(length)), max_tokens=20) for length in (28, 40, 4)]
    completions = engine.generate(requests)
    assert tokens(completions) == tokens(plain.generate(requests))
    assert [each.stats.accepted for each in completions] == [4, 0, 15]
    assert ["context of 32" in (each.stats.note or "") for each in completions] == [True, True, False]


def test_a_seed_gives_the_same_tokens_alone_among_others_and_later(pair):
    seeded = ids([1, 2, 3], temperature=1.0, seed=42, max_tokens=20)
    alone = pair.generate(seeded).token_ids
    neighbours = [*traffic(2, seed=1, temperature=1.0, top_k=3), ids([4], max_tokens=9)]
    assert pair.generate([*neighbours, seeded])[3].token_ids == alone == pair.generate(seeded).token_ids
    assert pair.generate(replace(seeded, seed=-(2**40) - 1)).token_ids != alone


def test_unseeded_requests_all_differ(pair):
    request = ids([1, 2], temperature=2.0, max_tokens=32)
    completions = [pair.generate(request) for _ in range(8)] + pair.generate([request] * 8)
    assert len({tuple(each.token_ids) for each in completions}) == 16


def test_the_core_runs_token_ids_and_frees_an_aborted_row_at_once(plain, pair):
    core, expected = pair.core, plain.generate(ids(PROMPT, max_tokens=40)).token_ids
    kept, dropped, queued = requests = [CoreRequest(PROMPT, len(PROMPT) + count) for count in (40, 60, 60)]
    for request in requests[:2]:
        core.add(request)
    made = core.step()
    core.add(queued)
    assert [output.request for output in made] == [kept, dropped]
    assert core.stats()[:3] == (2, 1, (3 + 3, 3 + 3, 0))
    core.abort(dropped)
    core.abort(queued)
    assert core.stats()[:3] == (1, 0, (3, 3, 0))
    own = made[:1]
    while core.running:
        own += core.step()
    assert [token for output in own for token in output.tokens] == kept.output == expected
    assert [output.finish_reason for output in own] == [None] * (len(own) - 1) + ["length"]
    assert all_free(pair)


@pytest.mark.parametrize(("prompt", "max_length"), [([], 4), (PROMPT, 2), (PROMPT, 65)])
def test_the_core_refuses_a_request_that_would_block_its_queue(pair, prompt, max_length):
    with pytest.raises(SpecjaxError, match="cannot be continued"):
        pair.core.add(CoreRequest(prompt, max_length))


def test_new_weights_continue_a_running_request_and_share_no_old_page(plain, compilations):
    core, prompt = plain.core, list(range(20, 40))
    old = core.params
    new = replace(old, target=jax.tree.map(lambda x: x * 1.5, old.target))
    unchanged = plain.generate(ids(prompt, max_tokens=30)).token_ids
    updates = plain.stream(ids(prompt, max_tokens=30))
    next(updates)
    before = [*next(iter(core.running)).output]
    compilations.clear()
    try:
        core.set_params(new)
        continued = list(updates)[-1].completion.token_ids
        core.sleep()
        cold = plain.generate(ids(prompt + before, max_tokens=30 - len(before))).token_ids
    finally:
        core.set_params(old)
    assert continued == before + cold != unchanged
    again = plain.generate(ids(prompt, max_tokens=30))
    assert (again.token_ids, again.stats.cached_tokens, compilations) == (unchanged, 0, [])

    halved = replace(old, target=jax.tree.map(lambda x: np.asarray(x, np.float16), old.target))
    for wrong, cause in ((halved, "must be float32"), (replace(old, drafter=old.target), "the same models")):
        with pytest.raises(SpecjaxError, match=cause):
            core.set_params(wrong)


def test_nan_in_freed_pages_does_not_reach_a_new_request(plain, pair):
    runner = pair.core.runner
    runner.state = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan) if x.ndim == 4 else x, runner.state)
    assert pair.generate("hi", max_tokens=9).token_ids == plain.generate("hi", max_tokens=9).token_ids


def test_nothing_compiles_after_warm_up(tiny_folder, compilations):
    engine = Engine(tiny_folder(), method="ngram", batch_size=3, **SMALL_PAGES)
    engine.warm_up()
    assert compilations
    compilations.clear()
    draw = random.Random(0)
    for index, request in enumerate(traffic(50, seed=2)):
        options = {
            "temperature": draw.choice([0, 0.7]),
            "top_p": draw.random(),
            "seed": draw.choice([None, 5]),
        }
        completion = engine.generate(request, top_k=index, repetition_penalty=1 + index % 2, **options)
        assert (completion.stats.compile_seconds > 0) == (index == 0)
    assert not compilations


def test_closing_a_stream_cancels_its_requests(pair):
    stream = pair.stream(traffic(10, seed=3))
    next(stream)
    stream.close()
    pair.generate("a", max_tokens=1)
    assert all_free(pair)
    assert not pair.core.waiting


def test_threads_can_share_an_engine(plain, pair):
    requests = traffic(12, seed=4)
    with ThreadPoolExecutor(4) as pool:
        assert tokens(pool.map(pair.generate, requests)) == tokens(plain.generate(requests))


def test_a_second_thread_joins_the_running_batch(pair, monkeypatch):
    core, together, late, queued = pair.core, [], [], threading.Event()
    add, decode = pair.frontend.add, core.runner.decode

    def decode_once_joined(*arguments):
        if not late:
            monkeypatch.setattr(pair.frontend, "add", lambda states: (add(states), queued.set()))
            late.append(pool.submit(pair.generate, ids([2], max_tokens=5)))
            assert queued.wait(30)
        together.append(len(core.running))
        return decode(*arguments)

    monkeypatch.setattr(core.runner, "decode", decode_once_joined)
    with ThreadPoolExecutor(1) as pool:
        pair.generate(ids([1], max_tokens=40))
    assert (max(together), len(late[0].result().token_ids)) == (2, 5)


def test_an_interrupt_ends_the_running_requests_but_not_the_engine(plain, pair, monkeypatch):
    bystander = pair.stream(ids([1], max_tokens=60))
    next(bystander)
    runner = pair.core.runner

    def lose_the_state(page_tables, plans, most):
        runner.burst_program(runner.params, runner.state, np.int32(1), page_tables, plans)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(runner, "decode", lose_the_state)
        with pytest.raises(KeyboardInterrupt):
            pair.generate("hi")
    runner.reset()  # as after a second interrupt
    with pytest.raises(RuntimeError, match="interrupted"):
        list(bystander)
    assert pair.generate("hi", max_tokens=9).token_ids == plain.generate("hi", max_tokens=9).token_ids
    assert all_free(pair)


def test_a_huge_prompt_is_refused_from_its_opening(plain):
    for request in ("word " * 10**6, Request("word " * 10**6, raw=True)):
        with pytest.raises(SpecjaxError, match="has at least 64 tokens"):
            plain.tokenize(request)


def test_a_chat_with_no_text_is_refused(plain):
    with pytest.raises(SpecjaxError, match="empty"):
        plain.tokenize(Request(messages=[{"role": "user", "content": " "}]))


def test_the_pool_shrinks_to_the_memory_at_hand(tiny_folder, monkeypatch):
    monkeypatch.setattr(sizing, "free_bytes", lambda devices: 4_000_000)
    engine = Engine(tiny_folder(max_position_embeddings=2**17), method="plain", batch_size=8)
    assert engine.setup.plan.capacity.context == 5120
    with pytest.raises(SpecjaxError, match=r"holds 5120.*raise the KV budget"):
        engine.tokenize(ids([1] * 6000))


def test_a_context_that_memory_shortens_is_stated_once_and_by_the_answers_it_cuts(tiny_folder, capsys):
    engine = Engine(tiny_folder(), method="plain", batch_size=1, kv_tokens=16, **SMALL_PAGES)
    cut, whole = (engine.generate(ids(PROMPT, max_tokens=count)) for count in (15, 14))
    assert capsys.readouterr().err.count("limits a request to 16 tokens of 64") == 1
    assert (cut.token_ids, whole.stats.note) == (whole.token_ids, None)
    assert "cut where the context of 16 tokens ends" in cut.stats.note


def test_a_drafter_with_swapped_tokens_is_refused(tiny_folder, tmp_path):
    file = write_checkpoint(tmp_path) / "tokenizer.json"
    file.write_text(file.read_text().replace('"b": 1', '"b": 2').replace('"c": 2', '"c": 1'))
    with pytest.raises(SpecjaxError, match="tokenizers differ"):
        Engine(tiny_folder(), draft_model=tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "exactly one of"),
        ({"prompt": "a", "prompt_token_ids": [1]}, "exactly one of"),
        ({"prompt": " \n"}, "empty"),
        ({"prompt": 5}, "prompt must be text"),
        ({"prompt_token_ids": []}, "empty"),
        ({"prompt_token_ids": "12"}, "list of whole numbers"),
        ({"prompt_token_ids": [64]}, "from 0 to 63"),
        ({"prompt_token_ids": [-1]}, "from 0 to 63"),
        ({"prompt": "a", "temperature": float("nan")}, "temperature must be"),
        ({"prompt": "a", "top_p": 1.5}, "top_p must be from 0 to 1"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens must be at least 1"),
        ({"prompt": "a", "max_tokens": True}, "whole number"),
        ({"prompt": "a", "stop": [""]}, "stop must be"),
    ],
)
def test_a_bad_request_names_its_cause(plain, fields, message):
    with pytest.raises(SpecjaxError, match=message):
        plain.tokenize(Request(**fields))
