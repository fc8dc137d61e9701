"""Training and decoding each give the logits of an independent implementation, and so each other's."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import specjax
from specjax import Decoder, FixedLength, Params
from specjax.core.part import Needs
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Pass, unembed
from specjax.networks.configs import MambaConfig
from specjax.networks.layers import with_values
from specjax.networks.mamba import Mamba
from specjax.utils.structs import part
from specjax_kernels import Backend
from specjax_train.batches import Batch
from specjax_train.blocks import BlockTask
from specjax_train.memory import hidden_states
from tests.expected import DRAFTERS
from tests.helpers import WITH_RELEASED, pad, prefill, step
from tests.networks import oracle
from tests.tiny_drafters import mamba_shapes, random_tensors

TOKENS, ANCHORS = DRAFTERS["dflash_tokens"].astype(np.int32), DRAFTERS["dflash_anchors"].astype(np.int32)
CLOSE = {"atol": 1e-4, "rtol": 0}
draft = jax.jit(specjax.draft)


def load(folder, model, backend="auto"):
    return specjax.load_drafter(folder, model, dtype="float32", backend=backend)


@jax.jit
def in_training(network, target, tokens):
    """The tokens are the second sequence of a packed run."""
    task = BlockTask(network.config, len(tokens), len(ANCHORS), 0.0, 1.0, False, "float32")
    batch = Batch(jnp.append(tokens[:5], tokens), jnp.array([5, len(tokens)]), 5 + ANCHORS[None, None])
    states = task.states(target, batch)
    given = task.context(network, batch, states), task.inputs(target, batch, states)
    return task.logits(network, *given, batch, batch.anchors[0])[0][0]


@part
class SmallPages(specjax.Verifier):
    """So that a window begins inside a page, and covers whole ones."""

    needs = Needs(page_size=4)


def in_decoding(method, params):
    """Each anchor is a row that has just been prefilled."""
    decoder = Decoder(WITH_RELEASED[method], FixedLength(3), verifier=SmallPages())
    state = prefill(decoder, params, *pad([TOKENS[:anchor] for anchor in ANCHORS], 24), max_tokens=8)
    state = dataclasses.replace(state, tokens=np.tile(np.pad(TOKENS, (0, 8)), (len(ANCHORS), 1)))

    @jax.jit
    def logits(params, state):
        own = decoder.drafter.logits(params, state, jnp.ones_like(ANCHORS), 3)
        previous = TOKENS[ANCHORS[:, None] + np.arange(3)]
        return params.drafter.biased(Pass(params.target.backend, state.active), own, previous)

    return logits(params, state)


def test_the_mamba_mixer_matches_transformers_and_the_recurrence():
    weights, inputs = random_tensors(mamba_shapes(16)), DRAFTERS["mamba_inputs"]
    mixer = jax.eval_shape(lambda: Mamba(16, MambaConfig(4, 8, 3, 2), nnx.Rngs(0)))
    mixer = with_values(mixer, lambda name, _: weights[name])
    run = jax.jit(lambda mixer, start: mixer(Pass(Backend(), jnp.ones(2, bool)), inputs, start))
    start = np.random.default_rng(0).standard_normal((2, 4, 8, 3), np.float32)
    np.testing.assert_allclose(run(mixer, 0 * start), DRAFTERS["mamba_outputs"], atol=1e-5)
    expected = [oracle.mamba(weights, *each) for each in zip(inputs, start, strict=True)]
    np.testing.assert_allclose(run(mixer, start), expected, atol=1e-5)
    assert np.abs(expected - DRAFTERS["mamba_outputs"]).max() > 0.1


def test_dflash_matches_the_speculators_package(tiny, tiny_folder, tiny_drafter):
    folder, expected = tiny_drafter("dflash", vocabulary=40), DRAFTERS["dflash_logits"]
    trained = in_training(load(folder, tiny_folder(), "reference"), tiny("reference"), TOKENS)
    np.testing.assert_allclose(trained, expected, **CLOSE)
    np.testing.assert_allclose(
        in_decoding("dflash", Params(tiny(), load(folder, tiny_folder()))), expected, **CLOSE
    )


@pytest.mark.parametrize(
    "variant", [{}, {"mamba_seed_mode": "per_layer", "fc_norm": True}, {"mamba_seed_mode": "once"}]
)
def test_hspec_matches_a_token_by_token_implementation(tiny, tiny_folder, tiny_drafter, variant):
    folder = tiny_drafter("hspec", vocabulary=40, **variant)
    expected = [oracle.hspec_logits(tiny_folder(), folder, TOKENS, anchor) for anchor in ANCHORS]
    trained = in_training(load(folder, tiny_folder(), "reference"), tiny("reference"), TOKENS)
    np.testing.assert_allclose(trained, expected, **CLOSE)
    if not variant:
        np.testing.assert_allclose(
            in_decoding("hspec", Params(tiny(), load(folder, tiny_folder()))), expected, **CLOSE
        )


@pytest.mark.parametrize("method", ["hspec", "dflash"])
def test_training_shows_a_block_nothing_past_its_anchor(tiny, tiny_folder, tiny_drafter, method):
    network, anchor = load(tiny_drafter(method, vocabulary=40), tiny_folder(), "reference"), 10
    changed = np.where(np.arange(len(TOKENS)) > anchor, (TOKENS + 1) % 64, TOKENS)
    before, after = (np.array(in_training(network, tiny("reference"), each)) for each in (TOKENS, changed))
    rows = slice(1 if method == "hspec" else None)  # The Markov head gives each later row its previous token.
    np.testing.assert_array_equal(before[anchor >= ANCHORS, rows], after[anchor >= ANCHORS, rows])
    assert (before != after)[anchor < ANCHORS].any((1, 2)).all()


LONG = {"max_position_embeddings": 128}


def test_memory_in_training_matches_a_token_by_token_implementation(tiny_folder, tiny_drafter):
    """Its first layer has no RoPE, and so neither have its slots there."""
    config = LONG | {"family": "smollm3", "no_rope_layers": [0, 1], "rope_theta": 1e4}
    folder, tokens = (
        tiny_drafter("memory", config),
        np.random.default_rng(0).integers(64, size=100, dtype=np.int32),
    )
    inputs = TokenBatch.of(np.stack([tokens] * 2), np.zeros(2, np.int32), *[np.array([100, 70], np.int32)] * 2)
    run = jax.jit(
        lambda model, adaptor: unembed(model, hidden_states(adaptor, model, inputs), inputs.unpack(inputs.live))
    )
    whole, short = run(*load(folder, tiny_folder(**config), "reference"))
    expected = oracle.memory_logits(tiny_folder(**config), folder, tokens, no_rope=[0])
    np.testing.assert_allclose(whole, expected, **CLOSE)
    np.testing.assert_allclose(short[:70], expected[:70], **CLOSE)


@pytest.mark.parametrize("chunk", [5, 40])
def test_memory_keeps_nothing_of_rejected_drafts(tiny, tiny_folder, tiny_drafter, chunk, monkeypatch):
    """Every draft's distribution is the one that the committed tokens and the drafts before it give afresh."""
    folder, decoder = tiny_drafter("memory", LONG), Decoder(specjax.MemoryDrafter(), FixedLength(11))
    params = Params(tiny(**LONG), load(folder, tiny_folder(**LONG)))
    monkeypatch.setattr(type(params.target.backend), "prefill_chunk", chunk)
    prompts, sampling = (
        pad([np.resize(TOKENS, length) for length in (1, 23, 38)], 40 + chunk),
        specjax.Sampling(temperature=1.0),
    )
    state, accepted = prefill(decoder, params, *prompts, sampling, max_tokens=80 - chunk), []
    for turn in range(10):
        drafted, proposal = draft(decoder, params, state)
        for row, length in enumerate(np.array(state.lengths) if turn % 3 == 0 else []):
            count = int(proposal.counts[row])
            tokens = np.array(drafted.tokens)[row, : length + count - 1]
            expected = jax.nn.softmax(oracle.memory_logits(tiny_folder(**LONG), folder, tokens)[length - 1 :])
            np.testing.assert_allclose(proposal.probs[row, :count], expected, **CLOSE)
        state, info = step(decoder, params, state)
        accepted += info.accepted.tolist()
    assert min(accepted) == 0 and max(accepted) > 2 and state.active.all()


@pytest.mark.parametrize("method", ["hspec", "dflash", pytest.param("eagle3", marks=pytest.mark.thorough)])
def test_networks_keep_nothing_of_rejected_drafts(tiny, tiny_folder, tiny_drafter, method):
    """After rounds with random rejected tails, the next drafts are those after a prefill of the same tokens."""
    decoder, params = (
        Decoder(WITH_RELEASED[method], FixedLength(3)),
        Params(tiny(), load(tiny_drafter(method), tiny_folder())),
    )
    sampling = specjax.Sampling(temperature=5.0, seed=np.arange(4))
    state, accepted = prefill(decoder, params, *pad([TOKENS[:3]] * 4, 30), sampling, max_tokens=30), []
    for _ in range(6):
        state, info = step(decoder, params, state)
        accepted += info.accepted.tolist()
    assert set(accepted) == {0, 1, 2, 3}
    fresh = prefill(
        decoder, params, np.array(state.tokens[:, :30]), np.array(state.cached), sampling, max_tokens=30
    )
    fresh = dataclasses.replace(fresh, tokens=state.tokens)
    np.testing.assert_allclose(*(draft(decoder, params, each)[1].probs for each in (state, fresh)), atol=1e-5)
