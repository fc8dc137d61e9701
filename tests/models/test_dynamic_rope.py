"""Whole generations past the original length, where each request has a RoPE base of its own."""

import numpy as np
import pytest

from specjax import Params
from tests.expected import TINY
from tests.helpers import REPETITIVE, all_logits, outputs, run

CASE = TINY["dynamic-rope_parameters"]
# With 20 new tokens, the limits are 60, 44, the original length of 32, and 23.
PROMPTS = [CASE.prompt_ids, REPETITIVE * 2, REPETITIVE, [9, 3, 5]]


@pytest.fixture(scope="module")
def params(tiny):
    return Params(*(tiny(family="internlm2", **CASE.checkpoint, num_hidden_layers=n) for n in (2, 1)))


@pytest.fixture(scope="module")
def plain(params):
    return outputs(run("plain", params, PROMPTS, 20))


def test_the_longest_row_equals_transformers_at_the_base_of_its_limit(plain):
    assert plain[0] == CASE.greedy_ids


def test_shorter_rows_keep_their_own_base(tiny, params, plain):
    def best(model, row):
        logits = all_logits(model, np.array([PROMPTS[row] + plain[row]]))
        return logits[0, -21:-1].argmax(-1).tolist()

    unscaled = tiny(rope_theta=params.target.config.rope.theta)
    assert best(params.target, 1) == plain[1] != best(unscaled, 1)
    assert best(unscaled, 2) == plain[2]


def test_speculation_does_not_change_the_output(params, plain):
    result = run("draft", params, PROMPTS, 20)
    assert outputs(result) == plain
    assert 0 < result.accepted[:2].sum() < result.drafted[:2].sum()
