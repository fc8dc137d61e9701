"""What the benchmarks share. A state that they built wrongly would still give plausible figures."""

import functools

import jax
import numpy as np
import pytest

import specjax
from scripts import auto_grid, kv_quality
from scripts.common import long_prompts
from scripts.common.decoding import Decoding
from scripts.common.timing import Ratio, interleave
from specjax import Decoder, FixedLength, ModelDrafter
from tests.expected import TINY

TEXT, TOKENS = "the tide is out, and we walk to the island. " * 4, 24
DRAFT = Decoder(ModelDrafter(), FixedLength(3))


def test_sides_take_each_turn_in_alternating_order_and_ratios_are_paired():
    calls = []

    def side(name, turn):
        calls.append(f"{name}{turn}")
        return turn if name == "a" else 2

    results = interleave({name: functools.partial(side, name) for name in "ab"}, [9, 1, 8, 2], warm_up=1)
    assert " ".join(calls) == "a9 b9 b1 a1 a8 b8 b2 a2"
    assert str(Ratio.of(*results.values())) == "1.00 (0.50 to 4.00, of 3)"


@pytest.fixture
def models(tiny_folder, monkeypatch):
    monkeypatch.setattr(long_prompts, "CONTEXT", 384)
    folders = (tiny_folder(max_position_embeddings=1024, num_hidden_layers=layers) for layers in (2, 1))
    return long_prompts.Models(*map(str, folders), dtype="float32")


def generated(models, prompt):
    generate = jax.jit(specjax.generate, static_argnames="max_tokens")
    return generate(DRAFT, models.params, np.array([prompt]), max_tokens=TOKENS)


@pytest.mark.thorough
def test_a_copy_of_a_passages_kv_gives_the_tokens_and_the_drafts_of_a_whole_prefill(models):
    state = models.start(DRAFT, [models.prefill(TEXT, left_out=64)], ["why?"], TOKENS)
    method = Decoding(DRAFT, models.params, state)
    rounds, expected = method.compile().run_until(TOKENS), generated(models, models.prompt(TEXT, "why?"))
    assert method.outputs() == expected.tokens.tolist()
    assert 0 < rounds.total("accepted") == int(expected.accepted[0]) < rounds.total("drafted")


@pytest.mark.thorough
def test_methods_that_share_one_cache_do_not_disturb_each_other(models, monkeypatch):
    monkeypatch.setattr(auto_grid, "OPENINGS", "x y")
    methods = {"plain": (Decoder(), models.params), "draft": (DRAFT, models.params)}
    kv, started = auto_grid.start(models, methods, models.prefill(TEXT, left_out=0), batch=2, context=384)
    for name, tokens in ("plain", TOKENS // 2), ("draft", 4), ("plain", TOKENS), ("draft", 2 * TOKENS):
        kv.run_until(started[name], tokens)
    expected = [generated(models, models.prompt(TEXT) + models.tokenizer.encode(word)) for word in "xy"]
    for method in started.values():
        assert [row[1 : TOKENS + 1] for row in method.outputs()] == [
            each.tokens[0].tolist() for each in expected
        ]


def test_kv_quality_scores_a_text_that_leaves_the_last_as_a_whole_pass_would(tiny, monkeypatch):
    case, model = TINY["llama"], tiny()
    monkeypatch.setattr(type(model.backend), "prefill_chunk", 8)
    reader, ids = kv_quality.Reader(model, 64), case.prompt_ids
    reader.score(ids[:11] + ids[:20], first=1)
    exact, rounded = reader.score(ids, first=22).losses
    np.testing.assert_allclose(
        exact, -jax.nn.log_softmax(case.logits)[np.arange(21, 39), np.array(ids[22:])], atol=1e-3
    )
    assert 1e-3 < abs(rounded - exact).max() < 0.2
