"""Sampled output is distributed exactly as the target's, whatever drafts it."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import specjax
from specjax import Decoder, FixedLength, Params, Sampling
from specjax.sampling.acceptance import accept
from specjax.sampling.filters import draw, probabilities, top_token
from specjax.sampling.settings import for_rows
from specjax.utils.structs import part
from tests.helpers import DECODERS, all_logits, outputs, run, sparse_decoders

VOCABULARY, LENGTH, SAMPLES, BATCH = 8, 4, 10_000, 2_000
PROMPT = [0, 1, 2, 3, 4, 5, 6, 7, 3, 1]  # Whatever comes next has an n-gram match.
EIGHT = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_key_value_heads": 1, "num_attention_heads": 2}
SETTINGS = {
    "top-k": {"temperature": 0.7, "top_k": 3},
    "top-p": {"temperature": 1.5, "top_p": 0.8},
    "min-p and penalty": {"temperature": 2.0, "min_p": 0.2, "repetition_penalty": 1.5},
}


def expected_probabilities(
    logits, seen=(), temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0
):
    """The textbook filters, by sorting, in float64."""
    logits = np.array(logits, np.float64)
    for token in set(seen):
        logits[token] *= repetition_penalty ** -np.sign(logits[token])
    order = np.argsort(-logits)
    weights = np.exp((logits[order] - logits.max()) / temperature)
    weights[top_k if top_k > 0 else len(weights) :] = 0
    weights[1:][(np.cumsum(weights)[:-1] >= top_p * weights.sum()) & (top_p < 1)] = 0
    weights[weights < min_p] = 0
    return (weights / weights.sum())[np.argsort(order)]


def exact_distribution(model, prompt, sampling, length):
    """The probability of every possible output, by enumeration."""
    texts = np.array([[*prompt, *tail] for tail in itertools.product(range(VOCABULARY), repeat=length - 1)])
    distribution = []
    for text, logits in zip(texts, np.asarray(all_logits(model, texts)), strict=True):
        steps = [
            expected_probabilities(logits[n - 1], text[:n], **sampling)
            for n in range(len(prompt), len(text) + 1)
        ]
        distribution.append(
            np.prod([p[t] for p, t in zip(steps, text[len(prompt) :], strict=False)]) * steps[-1]
        )
    return np.concatenate(distribution)


def goodness_of_fit(decoder, params, sampling, length=LENGTH, batch=BATCH, prompt=PROMPT):
    """A chi-square p-value, 0 if an impossible output occurred; and the share of drafts accepted."""
    batches = [
        run(decoder, params, [prompt] * batch, length, seed=s, **sampling) for s in range(0, SAMPLES, batch)
    ]
    result = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    codes = np.ravel_multi_index(result.tokens.T, (VOCABULARY,) * length)
    expected = exact_distribution(params.target, prompt, sampling, length) * SAMPLES
    observed = np.bincount(codes, minlength=len(expected))
    rate = result.accepted.sum() / max(result.drafted.sum(), 1)
    if observed[expected == 0].any():
        return 0.0, rate
    cells = np.where(expected >= 10, np.arange(len(expected)), expected.argmax())  # Pools the rare outputs.
    observed, expected = np.bincount(cells, observed), np.bincount(cells, expected)
    assert np.count_nonzero(expected) >= 10
    return stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue, rate


@pytest.fixture(scope="module")
def unlike(tiny):
    return Params(tiny(**EIGHT), tiny(**EIGHT, seed=1))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("method", DECODERS)
def test_samples_follow_the_targets_exact_distribution(unlike, method, setting):
    p_value, rate = goodness_of_fit(method, unlike, SETTINGS[setting])
    assert p_value > 1e-3
    assert method == "plain" or 0.02 < rate < 0.9


@pytest.mark.thorough
def test_suffix_drafts_of_varying_length_keep_the_distribution(unlike):
    decoder = Decoder(specjax.SuffixDrafter(), specjax.LookupLength(3))
    p_value, rate = goodness_of_fit(decoder, unlike, SETTINGS["top-p"], 5, batch=1000)
    assert p_value > 1e-3
    assert 0.02 < rate < 0.9


@pytest.mark.thorough
def test_stopping_on_low_confidence_keeps_the_distribution(unlike):
    wary, settings = Decoder(specjax.ModelDrafter(min_confidence=0.4)), SETTINGS["top-p"]
    assert goodness_of_fit(wary, unlike, settings, length=5)[0] > 1e-3
    drafted = [run(each, unlike, [PROMPT] * BATCH, 5, seed=0, **settings).drafted for each in (wary, "draft")]
    assert 0 < (drafted[0] < drafted[1]).mean() < 1


@pytest.mark.thorough
def test_streaming_and_drafting_ahead_keep_the_distribution(unlike):
    """With one draft a round, those made ahead are used from the second round on."""
    decoder = Decoder(specjax.RunAhead(), FixedLength(1), specjax.StreamedKV(chunk=4, tail=1))
    p_value, rate = goodness_of_fit(decoder, unlike, SETTINGS["top-p"], length=5, batch=100)
    assert p_value > 1e-3
    assert 0.02 < rate < 0.9


@pytest.mark.thorough
@pytest.mark.parametrize("method", sparse_decoders(4))
def test_sparse_drafts_and_their_controllers_keep_the_distribution(unlike, method):
    """The prompt is longer than the least that any of them reads."""
    decoder = sparse_decoders(4)[method]
    if not decoder.schedule.is_fixed:
        decoder = dataclasses.replace(decoder, schedule=dataclasses.replace(decoder.schedule, max_drafts=3))
    p_value, rate = goodness_of_fit(decoder, unlike, SETTINGS["top-p"], 5, batch=100, prompt=PROMPT * 4)
    assert p_value > 1e-3
    assert 0.02 < rate < 0.9


@part
class Understating(specjax.ModelDrafter):
    """Reports a flatter distribution than it drew from, so its likely drafts are accepted too often."""

    def propose(self, *arguments):
        state, proposal = super().propose(*arguments)
        return state, dataclasses.replace(proposal, probs=0.8 * proposal.probs + 0.2 / VOCABULARY)


def test_a_wrong_acceptance_ratio_fails_that_test(unlike):
    assert goodness_of_fit(Decoder(Understating()), unlike, SETTINGS["top-p"])[0] < 1e-9


def test_the_acceptance_rate_is_the_overlap_of_the_two_distributions():
    p, q, rows = np.array([0.2, 0.5, 0.3]), np.array([0.6, 0.1, 0.3]), 50_000
    drafts = np.random.default_rng(0).choice(3, (rows, 1), p=q).astype(np.int32)
    ones, tiled = jnp.ones(rows, jnp.int32), lambda row, width: jnp.tile(jnp.asarray(row), (rows, width, 1))
    proposal = specjax.Proposal(drafts, ones, tiled(q, 1))
    kept, following, _ = jax.jit(accept)(
        tiled(np.log(p), 2), proposal, for_rows(Sampling(temperature=1.0), rows), ones
    )
    assert np.mean(np.asarray(kept)) == pytest.approx(np.minimum(p, q).sum(), abs=0.01)
    np.testing.assert_allclose(np.bincount(np.where(kept, drafts[:, 0], following)) / rows, p, atol=0.01)


@pytest.mark.parametrize("counts", [[3], [0, 1, 2, 3]], ids=["full", "ragged"])
def test_block_verification_keeps_more_than_the_token_wise_rule(counts):
    """Neither distribution depends on the text, so that rule's mean is a geometric sum."""
    p, q, rows = np.array([0.2, 0.5, 0.3]), np.array([0.5, 0.2, 0.3]), 40_000
    drafts = np.random.default_rng(0).choice(3, (rows, 3), p=q).astype(np.int32)
    counts = np.resize(np.array(counts, np.int32), rows)
    proposal = specjax.Proposal(drafts, counts, np.tile(q.astype(np.float32), (rows, 3, 1)))
    logits, sampling = np.tile(np.log(p, dtype=np.float32), (rows, 4, 1)), Sampling(temperature=1.0)
    kept, *_ = jax.device_get(jax.jit(accept)(logits, proposal, for_rows(sampling, rows), counts))

    def survival(block):
        return functools.reduce(lambda w, token: min(1, w * p[token] / q[token]), block, 1.0)

    assert (kept <= counts).all()
    for count in set(counts.tolist()):
        blocks = [list(each) for n in range(count) for each in itertools.product(range(3), repeat=n + 1)]
        block_wise = sum(q[each].prod() * survival(each) for each in blocks)
        token_wise = sum(np.minimum(p, q).sum() ** (n + 1) for n in range(count))
        assert kept[counts == count].mean() == pytest.approx(block_wise, abs=0.03)
        assert count < 2 or kept[counts == count].mean() > token_wise + 0.02


@pytest.mark.parametrize("method", ["ngram", "draft"])
def test_coupled_rows_get_plains_tokens_beside_rows_that_do_not(unlike, method):
    coupled = np.arange(BATCH) % 2 == 0
    plain, drafted = (
        run(each, unlike, [PROMPT] * BATCH, LENGTH, coupled=coupled, **SETTINGS["top-p"])
        for each in ("plain", method)
    )
    same = np.asarray(plain.tokens == drafted.tokens).all(1)
    assert same[coupled].all()
    assert not same[~coupled].all()
    accepted = np.asarray(drafted.accepted)
    assert accepted[coupled].sum() > 0.7 * accepted[~coupled].sum() > 0


@settings(max_examples=100)
@given(
    seed=st.integers(0, 1000),
    temperature=st.floats(0.05, 5),
    top_k=st.integers(-1, 60),
    top_p=st.sampled_from([0, 0.1, 0.5, 0.9, 1]),
    min_p=st.sampled_from([0, 0.01, 0.3, 1]),
)
def test_filters_match_their_sorted_definitions(seed, **sampling):
    logits = 3 * np.random.default_rng(seed).standard_normal(50, np.float32)
    actual = jax.jit(probabilities)(logits[None, None], for_rows(Sampling(**sampling), 1))[0, 0]
    np.testing.assert_allclose(actual, expected_probabilities(logits, **sampling), atol=1e-5)


@pytest.mark.parametrize("vocabulary", [67, 72, 512])
def test_the_top_token_is_the_first_of_the_highest(vocabulary):
    logits = np.random.default_rng(0).integers(0, 40, (9, 3, vocabulary)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(top_token)(logits), logits.argmax(-1))


def test_a_draw_from_many_groups_of_tokens_follows_the_weights():
    weights, likely = np.zeros((SAMPLES, 700), np.float32), [0, 256, 512, 3, 259, 255, 699]
    weights[:, likely] = np.arange(1, 8)
    counts = np.bincount(jax.jit(draw)(jax.random.split(jax.random.key(0), SAMPLES), weights))[likely]
    assert counts.sum() == SAMPLES
    assert stats.chisquare(counts, np.arange(1, 8) * SAMPLES / 28).pvalue > 1e-3


def test_a_twin_drafter_is_accepted_under_every_filter(tiny):
    sampling = {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3}
    result = run("draft", Params(tiny(), tiny()), [[1, 2]] * 8, 21, **sampling)
    assert result.accepted.tolist() == [16] * 8


def test_every_spelling_of_no_top_k_is_no_filter_beside_a_greedy_row(tiny):
    params, top_k = Params(tiny(), tiny(num_hidden_layers=1)), np.array([-1, 0, 64, 1000, 0])
    temperature, seed = np.array([1.0, 1, 1, 1, 0]), np.full(5, 3)
    *sampled, greedy = outputs(
        run("draft", params, [[1, 2]] * 5, 21, temperature=temperature, top_k=top_k, seed=seed)
    )
    assert all(row == sampled[0] != greedy for row in sampled)
    assert [greedy] == outputs(run("plain", params, [[1, 2]], 21))


@pytest.mark.parametrize("sampling", [{"temperature": 1e-6}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1.0}])
def test_agreement_at_the_greedy_limit_gives_no_nan(tiny, sampling):
    params = Params(tiny(), tiny())
    result = run("draft", params, [[1, 2]], 21, **{"temperature": 1.0} | sampling)
    assert outputs(result) == outputs(run("plain", params, [[1, 2]], 21))

    # Outside jit, every intermediate value is checked.
    logits, rows = (
        jnp.array([[[0.0, 3.0, 1.0]] * 2]),
        for_rows(Sampling(**{"temperature": 1.0} | sampling), 1),
    )
    with jax.debug_nans(), jax.disable_jit():
        proposal = specjax.Proposal(jnp.array([[1]]), jnp.array([1]), probabilities(logits[:, :1], rows))
        assert [int(each[0]) for each in accept(logits, proposal, rows, jnp.array([5]))] == [1, 1, 0]


def test_one_seed_gives_each_row_its_own_stream(tiny):
    decoder = Decoder(specjax.NgramDrafter(), FixedLength(2))
    rows = outputs(run(decoder, Params(tiny()), [[1, 2]] * 8, 32, temperature=1.0, seed=40))
    assert len(set(map(tuple, rows))) == 8
    assert outputs(run(decoder, Params(tiny()), [[1, 2]], 32, temperature=1.0, seed=40)) == rows[:1]
    assert not set(map(tuple, rows)) & set(
        map(tuple, outputs(run(decoder, Params(tiny()), [[1, 2]] * 8, 32, temperature=1.0, seed=41)))
    )
