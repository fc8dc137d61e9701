"""Guesses save passes of the rounded copy, and change none of its drafts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Decoder, FixedLength, ModelDrafter, OneOf, Params, QuantizedDrafter, TwoLevelDrafter
from specjax.auto.one_of import AssigningSchedule
from specjax.utils.structs import part
from tests.helpers import REPETITIVE, pad, prefill

PROMPTS = [REPETITIVE, [9, 3], list(range(20, 33)), REPETITIVE[::-1]]
# Two greedy rows, a sampled one and a coupled one. The biases make the text repeat itself.
SAMPLING = specjax.Sampling(
    temperature=np.array([0, 0, 1.0, 1.0]),
    coupled=np.array([False, False, False, True]),
    frequency_penalty=0.02,
    logit_bias={1: 5.0, 2: 5.0, 3: 5.0},
)
WARY, FIVE = QuantizedDrafter(0.02), FixedLength(5)


@jax.jit
def one_round(decoder, params, state):
    state, proposal = specjax.draft(decoder, params, state)
    offered = proposal.offered
    made = jnp.where(offered, proposal.tokens, -1), jnp.where(offered[..., None], proposal.probs, 0.0)
    return specjax.verify(decoder, params, state, proposal)[0], made


def drafts_of(drafter, params, schedule=FIVE):
    """Every round's drafts and their distributions, and the drafter's last slot."""
    decoder, rounds = Decoder(drafter, schedule), []
    state = prefill(decoder, params, *pad(PROMPTS), SAMPLING, max_tokens=40)
    while state.active.any():
        state, made = one_round(decoder, params, state)
        rounds.append(made)
    return *(np.stack(each) for each in zip(*rounds, strict=True)), jax.device_get(state.drafter)


@pytest.fixture(scope="module")
def params(tiny):
    return Params(specjax.with_draft_weights(tiny()), tiny(num_hidden_layers=1))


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
        TwoLevelDrafter(copy=WARY),
    ],
    ids=["ngram", "suffix", "model"],
)
def test_the_drafts_are_the_same_and_the_passes_fewer(params, one_at_a_time, drafter):
    *made, slot = drafts_of(drafter, params)
    jax.tree.map(np.testing.assert_array_equal, made, list(one_at_a_time[:2]))
    assert getattr(slot, "passes", slot).sum() < 0.9 * one_at_a_time[2].sum()


@pytest.mark.thorough
def test_a_draft_model_that_equals_the_copy_guesses_every_draft(params):
    """That takes the right keys and a sound cache. The target is the copy too, so that their KV is equal."""
    copy = params.target.for_drafts()
    twins = Params(dataclasses.replace(copy, draft_weights=params.target.draft_weights), copy)
    tokens, _, slot = drafts_of(TwoLevelDrafter(), twins)
    np.testing.assert_array_equal(slot.passes, (-(-(tokens >= 0).sum(-1) // 4)).sum(0))


@part
class ByRow(AssigningSchedule):
    """Gives even rows to the first drafter and odd rows to the second, which swap at every third length."""

    max_drafts: int = 5

    def plan(self, decoder, params, state):
        sources = (
            1
            + (jnp.arange(len(state.lengths), dtype=jnp.int32) + (state.lengths % 3 == 0).astype(jnp.int32)) % 2
        )
        return decoder.drafter.assign(state, sources, state.drafter.guesses), self.max_drafts


@pytest.mark.thorough
def test_in_one_of_a_draft_model_drafts_for_some_rows_and_guesses_for_others(params):
    sources = ModelDrafter(0.02, lazy=True), WARY
    (*apart, alone), (*together, shared) = (
        drafts_of(OneOf(sources, each), params, ByRow()) for each in (False, True)
    )
    jax.tree.map(np.testing.assert_array_equal, together, apart)
    assert shared.slots[2].sum() < 0.9 * alone.slots[2].sum()
    assert jax.tree.structure(shared) == jax.tree.structure(alone)  # There is no second cache.


def test_bad_levels_are_named():
    for message, call in {
        "lookup must be": lambda: QuantizedDrafter(lookup=ModelDrafter()),
        "guesses must be": lambda: QuantizedDrafter(guesses=0),
        "takes a QuantizedDrafter": lambda: TwoLevelDrafter(copy=ModelDrafter()),
    }.items():
        with pytest.raises(specjax.SpecjaxError, match=message):
            call()
