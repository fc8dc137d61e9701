"""Biases, penalties and log-probabilities, held to one dense pass and NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import specjax
from specjax import Engine
from tests.helpers import REPETITIVE, all_logits, ids, outputs, run

PROMPT, LENGTH = REPETITIVE, 32


@pytest.fixture(scope="module")
def twins(tiny_folder):
    return Engine(tiny_folder(), draft_model=tiny_folder(), draft_length=4, dtype="float32", batch_size=2)


def rescored(model, output):
    return np.asarray(all_logits(model, jnp.array([PROMPT + output])))[0, len(PROMPT) - 1 : -1].astype(float)


def best_token(logits, before, logit_bias=None, repetition_penalty=1, frequency_penalty=0, presence_penalty=0):
    for token, bias in (logit_bias or {}).items():
        logits[token] += bias
    for token in {*PROMPT, *before}:
        logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
        logits[token] -= frequency_penalty * before.count(token) + presence_penalty * (token in before)
    return logits.argmax()


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 2.0},
        {"frequency_penalty": -0.5},
        {"presence_penalty": -2.0},
        {"logit_bias": dict.fromkeys(range(0, 60, 2), -100)},
        {"logit_bias": {7: 3.0, 0: 2.0}, "repetition_penalty": 1.3, "frequency_penalty": 0.3},
    ],
)
def test_penalties_reach_every_drafted_position_and_only_their_row(tiny, twins, options):
    neutral, done = twins.generate([ids(PROMPT, max_tokens=LENGTH, **each) for each in ({}, options)])
    for output, own in ((neutral.token_ids, {}), (done.token_ids, options)):
        logits = rescored(tiny(), output)
        assert output == [best_token(logits[at], output[:at], **own) for at in range(LENGTH)]
    assert done.token_ids != neutral.token_ids
    assert done.stats.accepted == done.stats.drafted > 0  # So the drafter applied them too.


def test_the_pure_function_takes_a_bias_for_each_row(tiny):
    bias = {3: np.array([100.0, 0.0]), 9: np.array([0.0, 100.0])}
    assert outputs(run("ngram", specjax.Params(tiny()), [PROMPT] * 2, 6, logit_bias=bias)) == [[3] * 6, [9] * 6]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "top_k": 9, "frequency_penalty": 1.0, "seed": 0}])
def test_every_token_has_the_targets_own_logprob(tiny, twins, options):
    done, silent = twins.generate([ids(PROMPT, max_tokens=LENGTH, logprobs=5, **options), ids([1])])
    expected = scipy.special.log_softmax(rescored(tiny(), done.token_ids), axis=-1)
    assert (done.stats.accepted > LENGTH / 2, silent.logprobs) == (True, None)
    for entry, token, row in zip(done.logprobs, done.token_ids, expected, strict=True):
        assert (entry.token_id, list(entry.top)) == (token, np.argsort(-row)[:5].tolist())
        assert [entry.logprob, *entry.top.values()] == pytest.approx(row[[token, *entry.top]], abs=1e-3)


@pytest.mark.parametrize("options", [{"top_p": 0.9}, {"top_k": 20}, {"min_p": 0.01}])
def test_a_filter_with_no_temperature_samples_at_1(twins, options):
    def tokens(**more):
        return twins.generate(ids(PROMPT, max_tokens=LENGTH, seed=0, **more)).token_ids

    assert tokens(**options) == tokens(**options, temperature=1) != tokens()
    assert tokens(**options, temperature=0) == tokens() == tokens(top_p=1, top_k=-1, min_p=0)


def test_a_stop_id_ends_one_request_inside_a_round_and_adds_no_text(twins):
    whole = twins.generate(ids(PROMPT, max_tokens=LENGTH)).token_ids
    stop = next(token for token in whole[2:] if token not in whole[:2])
    end = whole.index(stop)
    stopped, other = twins.generate(
        [ids(PROMPT, stop_token_ids=[stop], ignore_eos=True, logprobs=0), ids(PROMPT)], max_tokens=LENGTH
    )
    assert (stopped.token_ids, stopped.finish_reason, other.token_ids) == (whole[: end + 1], "stop", whole)
    assert (len(stopped.logprobs), stopped.text) == (end + 1, twins.generate(ids(PROMPT, max_tokens=end)).text)
    for wrong in ([64], [-1], [1.5], [True], "12", 3, [1] * 33):
        with pytest.raises(specjax.SpecjaxError, match="stop_token_ids"):
            twins.generate(ids(PROMPT, stop_token_ids=wrong))
