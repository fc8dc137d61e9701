"""Whole generations with dynamic RoPE, whose base rises once the text passes the original length."""

import pytest

from specjax import Engine, Params
from tests.expected import DYNAMIC_ROPE, TINY
from tests.helpers import ids, outputs, run, tokens

CASE = TINY["dynamic-rope_parameters"]
PROMPTS, EXPECTED = ([case[key] for case in DYNAMIC_ROPE.values()] for key in ("prompt_ids", "greedy_ids"))


@pytest.fixture(scope="module")
def params(tiny):
    return Params(*(tiny(family="internlm2", **CASE.checkpoint, num_hidden_layers=n) for n in (2, 1)))


@pytest.mark.parametrize("max_tokens", [20, 200])
def test_the_output_equals_transformers_however_much_room_is_asked_for(params, max_tokens):
    assert [row[:20] for row in outputs(run("plain", params, PROMPTS, max_tokens))] == EXPECTED


def test_speculation_does_not_change_the_output(params):
    result = run("draft", params, PROMPTS, 20)
    assert outputs(result) == EXPECTED
    assert 0 < result.accepted[:2].sum() < result.drafted[:2].sum()


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["ngram", "window"])
def test_an_engine_gives_the_same_at_any_chunk_and_limit(tiny_folder, method):
    engine = Engine(
        tiny_folder(**CASE.checkpoint),
        method=method,
        dtype="float32",
        batch_size=2,
        prefill_chunk=7,
        prefix_cache=False,
    )
    answers = tokens(engine.generate([ids(prompt) for prompt in PROMPTS], max_tokens=10**6))
    assert [answer[:20] for answer in answers] == EXPECTED
