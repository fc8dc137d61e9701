"""Guesses save passes of the rounded copy, and change none of its drafts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Decoder, FixedLength, ModelDrafter, Params, QuantizedDrafter
from specjax.drafters import TwoLevelDrafter, levels
from tests.decoding.test_sampling import EIGHT, SETTINGS, goodness_of_fit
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
    made = (
        jnp.where(offered, proposal.tokens, -1),
        jnp.where(offered[..., None], proposal.probs, 0.0),
        proposal.kv_bytes_read,
    )
    return specjax.verify(decoder, params, state, proposal)[0], made


def drafts_of(drafter, params):
    """Every round's drafts and their distributions, and the KV that was read to make them."""
    decoder, rounds = Decoder(drafter, FixedLength(5)), []
    state = prefill(decoder, params, *pad(PROMPTS), SAMPLING, max_tokens=40)
    while state.active.any():
        state, made = one_round(decoder, params, state)
        rounds.append(made)
    return tuple(np.stack(each) for each in zip(*rounds, strict=True))


@pytest.fixture(scope="module")
def params(tiny):
    return Params(specjax.with_draft_weights(tiny()))


@pytest.fixture(scope="module")
def one_at_a_time(params):
    tokens, probs, read = drafts_of(WARY, params)
    counts = (tokens >= 0).sum(-1)
    assert ((counts[:3] > 0) & (counts[:3] < 5)).any()  # Some rounds end on low confidence.
    return tokens, probs, read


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
    *made, read = drafts_of(drafter, params)
    jax.tree.map(np.testing.assert_array_equal, made, list(one_at_a_time[:2]))
    assert read.sum() < 0.9 * one_at_a_time[2].sum()


@pytest.fixture
def copy_always_pays(monkeypatch):
    monkeypatch.setattr(levels, "DEAREST_PASS", 100.0)


@pytest.mark.thorough
def test_the_copy_makes_the_first_drafts_and_the_model_the_rest(tiny, params, copy_always_pays):
    """A stranger's guess is wrong, so the copy makes one draft. Its twin's is right, so it makes two."""

    def first_round(drafter, small):
        decoder, both = Decoder(drafter, FixedLength(5)), Params(params.target, small)
        state = prefill(decoder, both, *pad(PROMPTS), specjax.Sampling(temperature=1.0), max_tokens=40)
        return np.asarray(one_round(decoder, both, state)[1][1])

    by_copy = first_round(QuantizedDrafter(), None)
    for small, fewest in ((tiny(seed=1), 1), (tiny(), 2)):
        probs = first_round(TwoLevelDrafter(lazy=True), small)
        made = np.isclose(probs, by_copy, atol=1e-5).all(-1).sum(-1)
        assert fewest in made and set(made) <= {1, 2}
        np.testing.assert_allclose(probs.sum(-1), 1, rtol=1e-4)


@pytest.mark.thorough
def test_a_sparse_copy_between_the_levels_selects_by_the_verifications_scores(tiny, params, copy_always_pays):
    sparse, both = specjax.TopTokenDrafter(24, guesses=1), Params(params.target, tiny(seed=1))

    def first_drafts(drafter):
        """One draft a round, so that the copy makes them all."""
        decoder, rounds = Decoder(drafter, FixedLength(1)), []
        state = prefill(
            decoder, both, np.arange(2, 62)[None], None, specjax.Sampling(temperature=1.0), max_tokens=12
        )
        while state.active.any():
            state, (_, probs, _) = one_round(decoder, both, state)
            rounds.append(probs)
        return np.stack(rounds)

    np.testing.assert_allclose(
        first_drafts(TwoLevelDrafter(lazy=True, copy=sparse)), first_drafts(sparse), atol=1e-5
    )


@pytest.mark.thorough
def test_two_levels_keep_the_distribution(tiny, copy_always_pays):
    params = Params(specjax.with_draft_weights(tiny(**EIGHT)), tiny(**EIGHT, seed=1))
    decoder = Decoder(TwoLevelDrafter(0.1, lazy=True), FixedLength(3))
    p_value, rate = goodness_of_fit(decoder, params, SETTINGS["top-p"], 5, batch=500, prompt=[3, 1, 3])
    assert p_value > 1e-3
    assert 0.3 < rate < 0.95


def test_bad_levels_are_named():
    for message, call in {
        "lookup must be": lambda: QuantizedDrafter(lookup=ModelDrafter()),
        "guesses must be": lambda: QuantizedDrafter(guesses=0),
    }.items():
        with pytest.raises(specjax.SpecjaxError, match=message):
            call()


def test_places_that_were_not_drafted_have_no_distribution(params):
    """Memory that is used again would hold an earlier round's, which would bias tokens that a caller adds."""
    decoder = Decoder(WARY, FixedLength(5))

    def undrafted(state, _):
        state, proposal = specjax.draft(decoder, params, state)
        stray = jnp.where(proposal.offered, False, (proposal.probs != 0).any(-1))
        return specjax.verify(decoder, params, state, proposal)[0], (stray, proposal.counts)

    state = prefill(decoder, params, *pad(PROMPTS), SAMPLING, max_tokens=40)
    stray, counts = jax.lax.scan(undrafted, state, length=20)[1]
    assert {0, 3, 5} <= set(counts.ravel().tolist())
    assert not stray.any()


def test_mistakes_in_making_a_copy_are_named(tiny, params):
    for message, call in {
        "takes a model": lambda: specjax.with_draft_weights(params),
        "already in int4": lambda: specjax.with_draft_weights(params.target.for_drafts()),
        '"int4" or "int8"': lambda: specjax.with_draft_weights(tiny(), jnp.int8),
        "outside jit": lambda: jax.jit(lambda model: specjax.with_draft_vocabulary(model, 16))(tiny()),
    }.items():
        with pytest.raises(specjax.SpecjaxError, match=message):
            call()
    assert specjax.with_draft_weights(tiny(), "int8").for_drafts().weight_dtype.name == "int8"
