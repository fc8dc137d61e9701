"""Guesses save passes of the rounded copy, and change none of its drafts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Decoder, FixedLength, ModelDrafter, Params, QuantizedDrafter
from tests.helpers import REPETITIVE, pad, prefill

PROMPTS = [REPETITIVE, [9, 3], list(range(20, 33)), REPETITIVE[::-1]]
# Two greedy rows, a sampled one and a coupled one. The biases make the text repeat itself.
SAMPLING = specjax.Sampling(
    temperature=np.array([0, 0, 1.0, 1.0]),
    coupled=np.array([False, False, False, True]),
    frequency_penalty=0.02,
    logit_bias={1: 5.0, 2: 5.0, 3: 5.0},
)
WARY = QuantizedDrafter(0.02)


@jax.jit
def one_round(decoder, params, state):
    state, proposal = specjax.draft(decoder, params, state)
    offered = proposal.offered
    made = jnp.where(offered, proposal.tokens, -1), jnp.where(offered[..., None], proposal.probs, 0.0)
    return specjax.verify(decoder, params, state, proposal)[0], made


def drafts_of(drafter, params):
    """Every round's drafts and their distributions, and the drafter's last slot."""
    decoder, rounds = Decoder(drafter, FixedLength(5)), []
    state = prefill(decoder, params, *pad(PROMPTS), SAMPLING, max_tokens=40)
    while state.active.any():
        state, made = one_round(decoder, params, state)
        rounds.append(made)
    return *(np.stack(each) for each in zip(*rounds, strict=True)), jax.device_get(state.drafter)


@pytest.fixture(scope="module")
def params(tiny):
    return Params(specjax.with_draft_weights(tiny()))


@pytest.fixture(scope="module")
def one_at_a_time(params):
    tokens, probs, passes = drafts_of(WARY, params)
    counts = (tokens >= 0).sum(-1)
    np.testing.assert_array_equal(passes, counts.sum(0))
    assert ((counts[:3] > 0) & (counts[:3] < 5)).any()  # Some rounds end on low confidence.
    return tokens, probs, passes


@pytest.mark.thorough
@pytest.mark.parametrize(
    "drafter",
    [
        dataclasses.replace(WARY, lookup=specjax.NgramDrafter(1)),
        dataclasses.replace(WARY, lookup=specjax.SuffixDrafter(), guesses=2),
    ],
    ids=["ngram", "suffix"],
)
def test_the_drafts_are_the_same_and_the_passes_fewer(params, one_at_a_time, drafter):
    *made, passes = drafts_of(drafter, params)
    jax.tree.map(np.testing.assert_array_equal, made, list(one_at_a_time[:2]))
    assert passes.sum() < 0.9 * one_at_a_time[2].sum()


def test_bad_levels_are_named():
    for message, call in {
        "lookup must be": lambda: QuantizedDrafter(lookup=ModelDrafter()),
        "guesses must be": lambda: QuantizedDrafter(guesses=0),
    }.items():
        with pytest.raises(specjax.SpecjaxError, match=message):
            call()
