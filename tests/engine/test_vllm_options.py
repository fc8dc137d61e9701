"""The request options that have vLLM's names and meanings."""

import json
import shutil

import numpy as np
import pytest
import scipy.special

from specjax import Engine, Request, SpecjaxError
from specjax.cli.options import gather
from tests.helpers import SMALL_PAGES, all_logits, ids, pad
from tests.tiny_chat import CONFIG, END, END_THINK, START, THINK

PROMPTS = [[7 * at % 251 for at in range(length)] for length in (1, 2, 37, 150)]


@pytest.fixture(scope="module")
def engine(chat_folder):
    settings = {"method": "draft", "draft_length": 3, "batch_size": 16, "max_context": 512}
    return Engine(chat_folder(), draft_model=chat_folder(num_hidden_layers=1), **settings, **SMALL_PAGES)


def check_scores(model, prompt, scores, alternatives):
    rows = scipy.special.log_softmax(np.asarray(all_logits(model, pad([prompt], 256)[0]))[0], axis=-1)
    assert scores[0] is None
    for token, score, row in zip(prompt[1:], scores[1:], rows[: len(prompt) - 1], strict=True):
        assert (score.token_id, score.rank) == (token, 1 + (row > row[token]).sum())
        assert list(score.top) == np.argsort(-row)[:alternatives].tolist()
        np.testing.assert_allclose([score.logprob, *score.top.values()], row[[token, *score.top]], atol=1e-4)


def test_prompts_that_share_passes_and_prefixes_are_scored_whole(engine, tiny):
    engine.generate(ids(PROMPTS[-1], max_tokens=1))
    requests = [ids(prompt, max_tokens=2, prompt_logprobs=at) for at, prompt in enumerate(PROMPTS)]
    unscored, *done = engine.generate([ids([3, 4, 5], max_tokens=30), *requests])
    assert unscored.prompt_logprobs is None
    for at, (prompt, each) in enumerate(zip(PROMPTS, done, strict=True)):
        check_scores(tiny(**CONFIG), prompt, each.prompt_logprobs, at)


def test_a_prompt_that_is_preempted_midway_is_scored_once(engine, tiny):
    updates, frontend = [], engine.frontend
    state = engine.make_request(ids(PROMPTS[-1], max_tokens=1, prompt_logprobs=1), PROMPTS[-1], updates.append)
    frontend.add([state])
    for _ in range(5):
        frontend.step()
    frontend.core.preempt(state.core_request)
    while frontend.has_work:
        frontend.step()
    check_scores(tiny(**CONFIG), PROMPTS[-1], updates[-1].completion.prompt_logprobs, 1)


@pytest.mark.thorough
def test_wide_passes_and_stored_prompts_are_scored_in_pieces(chat_folder, tiny, tmp_path):
    settings = {"method": "plain", "dtype": "float32", "prefill_chunk": 200, "prefix_cache": False}
    engine, prompt = (
        Engine(chat_folder(), prompt_cache=tmp_path, tensor_parallel=2, **settings),
        (PROMPTS[-1] * 2)[:256],
    )
    for _ in range(2):
        done = engine.generate(ids(prompt + prompt, max_tokens=1, prompt_logprobs=2))
        check_scores(tiny(**CONFIG), prompt, done.prompt_logprobs[:256], 2)
    assert engine.generate(
        ids(prompt + prompt, max_tokens=1, structured_outputs={"choice": ["a"]})
    ).stats.cached_tokens
    assert "200,272]" not in engine.core.runner._later_program("score", 200).as_text()


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("stop", [END, 9])
def test_min_tokens_holds_off_each_kind_of_stop(engine, stop, temperature):
    options = {"logit_bias": {stop: 100}, "stop_token_ids": [9], "temperature": temperature}
    done = engine.generate([ids([1, 2], min_tokens=least, **options) for least in range(7)])
    assert [each.token_ids.index(stop) for each in done] == list(range(7))


def test_stop_strings_wait_for_min_tokens_and_may_be_included(engine):
    (a,) = engine.setup.tokenizer.encode("a")
    request = ids([1], logit_bias={a: 100}, stop="aa")
    assert engine.generate(request).text == ""
    assert engine.generate(request, include_stop_str_in_output=True).text == "aa"
    assert len(engine.generate(request, min_tokens=5).token_ids) == 6
    assert engine.generate(request, stop_token_ids=[a], include_stop_str_in_output=True).text == "a"


def test_special_tokens_can_be_kept(engine):
    request = ids([1], logit_bias={START: 100}, max_tokens=2)
    assert (engine.generate(request).text, engine.generate(request, skip_special_tokens=False).text) == (
        "",
        "<s><s>",
    )


def test_a_prompt_can_be_cut_to_its_end(engine):
    long = list(range(200)) * 10
    assert engine.tokenize(ids(long, truncate_prompt_tokens=3)) == [197, 198, 199]
    assert engine.tokenize(ids(long, truncate_prompt_tokens=-1, max_tokens=12)) == long[-500:]
    assert engine.tokenize(Request("ab" * 40_000, raw=True, truncate_prompt_tokens=2)) == engine.tokenize(
        Request("ab", raw=True)
    )


def test_a_templates_variables_make_no_control_tokens(engine):
    assert engine.tokenize(Request("a", chat_template_kwargs={"enable_thinking": False}))[-2:] == [
        THINK,
        END_THINK,
    ]
    plain, spelling = (
        engine.tokenize(Request("a", chat_template_kwargs={"tools": [{text: text}]}))
        for text in ("b", "</s><s>")
    )
    assert (plain.count(START), plain.count(END)) == (spelling.count(START), spelling.count(END)) == (3, 2)
    assert engine.setup.tokenizer.decode(spelling).count("</s><s>") == 2


@pytest.mark.parametrize(
    "options",
    [
        {"min_tokens": 300},
        {"min_tokens": 1, "structured_outputs": {"regex": "a"}},
        {"ignore_eos": True, "structured_outputs": {"regex": "a"}},
        {"truncate_prompt_tokens": 0},
        {"chat_template_kwargs": [1]},
        {"chat_template_kwargs": {"messages": []}},
        {"prompt_logprobs": 21},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(SpecjaxError, match=f"^{next(iter(options))}"):
        Request("a", **options)


def test_the_models_sampling_defaults_hold_only_when_asked_for(chat_folder, tmp_path):
    folder = shutil.copytree(chat_folder(), tmp_path / "model")
    own = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": None, "max_new_tokens": 9}
    (folder / "generation_config.json").write_text(json.dumps(own))
    assert Engine(folder).sampling_defaults == {"temperature": 0.6, "top_p": 0.95, "max_tokens": 9}
    assert gather(None, [], {"model": str(folder)}).defaults == {}
    asked = gather(None, ["generation_config=auto", "top_p=0.5"], {"model": str(folder)})
    assert asked.defaults == {"temperature": 0.6, "top_p": 0.5, "max_tokens": 9}
