"""A head over the likely tokens drafts with its true probabilities, and the whole one covers rare tokens."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import specjax
from specjax import Decoder, Engine, Params, with_draft_vocabulary, with_draft_weights
from specjax.drafters import head
from specjax.drafters.vocabulary import likely_head_bytes
from specjax.models.transformer import Linear, unembed
from specjax_kernels import INT4
from tests.helpers import SMALL_PAGES, ids, run, tokens

FIRST, LAST = 14, 2  # of 16 likely tokens
LIKELY = np.r_[:FIRST, 64 - LAST : 64]
HIDDEN = np.random.default_rng(0).standard_normal((60, 64), np.float32)
LIVE, NO_TEXT, STARTS = np.ones(60, bool), np.zeros((60, 2), np.int32), np.zeros(60, np.int32)
draft_logits = jax.jit(head.draft_logits)


def sure(model):
    """Spreads the logits, so that some positions have all their probability on the likeliest ids."""
    return dataclasses.replace(model, norm=8 * model.norm)


@pytest.mark.parametrize(
    ("backend", "devices", "rounding"),
    [
        ("auto", 1, {}),
        pytest.param("reference", 1, {"int8": True}, marks=pytest.mark.thorough),
        pytest.param("auto", 3, {"int8": True}, marks=pytest.mark.thorough),
    ],
)
def test_each_token_reads_the_likely_head_or_the_whole_one(tiny_folder, backend, devices, rounding):
    if devices > jax.device_count():
        pytest.skip("needs more devices")
    model = sure(specjax.load_model(tiny_folder(), backend=backend, tensor_parallel=devices, **rounding))
    whole = np.asarray(jax.jit(unembed)(model.for_drafts(), HIDDEN, LIVE))
    trimmed = np.where(np.isin(np.arange(64), LIKELY), whole, -np.inf)
    falls_back = np.asarray(jax.nn.softmax(trimmed))[:, FIRST // 2 : FIRST].sum(-1) > head.RARE_SHARE
    assert 5 < falls_back.sum() < 55
    logits = draft_logits(with_draft_vocabulary(model, 16), HIDDEN, LIVE, NO_TEXT, STARTS)
    np.testing.assert_allclose(logits, np.where(falls_back[:, None], whole, trimmed), atol=1e-3)


def test_a_token_that_led_to_a_rare_one_earlier_in_the_text_expects_another(tiny):
    text = np.array([[3, 40, 5, 63, 3, 5, 7, 30, 7]])
    expected = head.led_to_rare(with_draft_vocabulary(tiny(), 16).likely_head, 64, text, np.arange(9)[None])
    assert np.flatnonzero(expected).tolist() == [4, 8]


@pytest.mark.thorough
def test_the_whole_head_is_neither_copied_nor_read_for_a_likely_token(tiny):
    model = with_draft_vocabulary(sure(tiny(vocab_size=4096)), 16)
    arguments = HIDDEN[:1], LIVE[:1], NO_TEXT[:1], STARTS[:1]
    memory = draft_logits.lower(model, *arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * 64  # a quarter of the head
    poisoned = dataclasses.replace(model, head=Linear(model.backend.pack(np.full((4096, 64), np.nan, "f"))))
    read = [np.isnan(draft_logits(poisoned, row[None], *arguments[1:])).any() for row in HIDDEN]
    assert 5 < sum(read) < 55


@pytest.mark.thorough
def test_sampling_is_exact_though_drafts_leave_tokens_out(tiny, monkeypatch):
    """The first drafted token is compared with plain decoding's, with the whole head kept out of it."""
    monkeypatch.setattr(head, "RARE_SHARE", 2.0)
    params, prompts = Params(tiny(), with_draft_vocabulary(tiny(), 16)), [[9, 3]] * 4000
    decoder = Decoder(specjax.ModelDrafter(), specjax.FixedLength(1))
    drafted, plain = (
        run(each, params, prompts, 3, temperature=2.0, seed=s) for s, each in enumerate((decoder, "plain"))
    )
    counts = [np.bincount(np.asarray(each.tokens)[:, 1], minlength=64) for each in (drafted, plain)]
    assert stats.chi2_contingency(counts).pvalue > 1e-3
    # The draft model is the target, so a draft is kept as often as the target's own token is a likely one.
    assert np.mean(np.asarray(drafted.accepted)) == pytest.approx(counts[1][LIKELY].sum() / 4000, abs=0.03)


@pytest.mark.thorough
def test_an_engine_gives_the_head_to_its_copy_and_makes_it_anew_for_new_weights(tiny, tiny_folder):
    engine = Engine(tiny_folder(), method="self", draft_length=4, draft_vocabulary=32, **SMALL_PAGES)
    for model in (tiny(), tiny(seed=1)):
        if model is not tiny():
            engine.core.set_params(Params(model))
        expected = with_draft_vocabulary(with_draft_weights(model), 32).likely_head
        jax.tree.map(np.testing.assert_array_equal, engine.core.params.target.likely_head, expected)
        (completion,) = engine.generate([ids([9, 3], max_tokens=40)])
        assert tokens([completion]) == run("plain", Params(model), [[9, 3]], 40).tokens.tolist()
        assert completion.stats.mean_accepted_length > 2
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(expected)) == likely_head_bytes(model.parallel, 32, INT4)


def test_a_vocabulary_too_small_is_refused_and_a_whole_one_adds_nothing(tiny):
    with pytest.raises(specjax.SpecjaxError, match="16 tokens or more"):
        with_draft_vocabulary(tiny(), 3)
    assert with_draft_vocabulary(tiny(), 64).likely_head is None
