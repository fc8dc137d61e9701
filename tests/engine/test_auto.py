"""What the engine adds to `auto`: measured costs, the choice of store, and an account of its choices."""

import jax
import numpy as np
import pytest

from scripts.common.random_models import BFLOAT16, MODELS
from specjax import AutoLength, Decoder, Engine, Info, ModelDrafter, OneOf, QuantizedDrafter, TopTokenDrafter
from specjax.auto.decision import Decision
from specjax.auto.pricing import CORRECTIONS, self_drafting_can_pay
from specjax.auto.tuner import OPTIMISTIC_EVERY, CostTuner
from specjax.core import costs
from specjax.core.tuner import Load
from specjax.drafters import TwoLevelDrafter
from specjax.engine.preset import UNMEASURED
from specjax.engine.presets import PRESETS
from specjax.engine.settings import Settings
from specjax.models.parallel import TensorParallel
from specjax_kernels import INT4
from tests.helpers import all_free, ids, tokens, traffic

SMALL_PAGES = {"dtype": "float32", "page_size": 4, "prefill_chunk": 8}


@pytest.mark.parametrize("slow_start", [1, 1000])
def test_the_filter_finds_relative_costs_through_drift_and_stalls(slow_start):
    random, learner = np.random.default_rng(0), CostTuner([])
    true = np.ones(CORRECTIONS)
    true[[1, 5]] = 0.5, 2.0  # a token's cost, and the first drafter's
    mixes = np.zeros((3, CORRECTIONS))
    mixes[:, 0], mixes[1:, 1], mixes[2, 5] = 1, 1, 0.5
    for burst in range(1, 200):
        mix, sent = mixes[burst % 3], np.exp(learner.plan(Load()))
        machine = (
            0.03 * (1 + 0.2 * np.sin(burst / 15)) * random.uniform(0.95, 1.05) * (5 if burst % 37 == 0 else 1)
        )
        machine *= slow_start if burst == 1 else 2 if 80 < burst < 120 else 1
        learner.record(
            [Info(*[None] * 5, schedule=Decision(*[None] * 4, mix @ sent, mix * sent))], machine * (mix @ true)
        )
        if burst > 12 and burst % OPTIMISTIC_EVERY:
            np.testing.assert_allclose(mixes @ sent / sent[0], mixes @ true, rtol=0.2, err_msg=str(burst))


def test_now_and_then_the_extra_costs_of_drafting_are_put_low():
    learner = CostTuner([])
    *usual, optimistic = (learner.plan(Load()) for _ in range(OPTIMISTIC_EVERY))
    assert not np.any(usual)
    assert (optimistic < 0).tolist() == [False, True, False, *[True] * (CORRECTIONS - 3)]


def test_auto_is_the_default_repeats_a_seed_and_explains_itself(tiny_folder, compilations):
    auto = Engine(tiny_folder(), draft_model=tiny_folder(), batch_size=2, self_draft="always", **SMALL_PAGES)
    requests = traffic(8, seed=0)
    expected = tokens(
        Engine(tiny_folder(), method="plain", **SMALL_PAGES).generate(requests, temperature=1.0, seed=3)
    )
    auto.warm_up()
    compilations.clear()
    completions = auto.generate(requests, temperature=1.0, seed=3)
    assert tokens(completions) == expected
    stats = max((each.stats for each in completions), key=lambda each: each.rounds)
    assert (stats.method, stats.lossless) == ("auto", True)
    assert stats.choice.startswith(f"Of {stats.rounds} rounds: suffix lookup in")
    assert "the draft model in" in stats.choice and "sparse self-drafting in" in stats.choice
    assert all_free(auto) and not compilations


@pytest.mark.parametrize(("kv_tokens", "streams"), [(2048, False), (1024, True)])
def test_history_streams_only_if_one_request_cannot_fit(tiny_folder, kv_tokens, streams):
    engine = Engine(tiny_folder(max_position_embeddings=2048), batch_size=4, kv_tokens=kv_tokens)
    assert engine.setup.plan.streams_history == streams


@pytest.mark.parametrize(
    ("platform", "rows", "context", "pays"),
    [("gpu", 8, 32768, True), ("gpu", 1, 32768, False), ("gpu", 64, 512, False), ("cpu", 8, 32768, False)],
)
def test_self_drafting_is_offered_where_reading_kv_dominates(monkeypatch, platform, rows, context, pays):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    assert (
        self_drafting_can_pay(TensorParallel(MODELS["Qwen3-8B"]), BFLOAT16, BFLOAT16, rows, rows * context)
        == pays
    )


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        ({"max_context": 64}, [QuantizedDrafter]),
        ({}, [TopTokenDrafter, QuantizedDrafter]),
        ({"offload": "auto"}, [TopTokenDrafter, QuantizedDrafter]),
        ({"int4": "none"}, []),
        ({"offload": "always"}, [TopTokenDrafter]),
        ({"kv_tokens": 1024}, []),
    ],
)
def test_the_copy_drafts_sparsely_too_where_contexts_are_long(tiny_folder, settings, kinds):
    folder = tiny_folder(max_position_embeddings=8192, hidden_size=256, intermediate_size=2048)
    setup = Engine(folder, **{"int4": "drafter"} | settings).setup
    assert [type(each) for each in setup.plan.decoder.drafter.drafters] == kinds
    assert bool(setup.rounding.copy) == bool(kinds)


@pytest.mark.parametrize(("small", "method"), [(True, "draft"), (False, "ngram")])
def test_a_draft_length_turns_auto_into_the_fixed_method_at_hand(tiny_folder, small, method):
    engine = Engine(tiny_folder(), draft_model=tiny_folder() if small else None, draft_length=3)
    assert (engine.setup.method, engine.setup.plan.decoder.max_drafts) == (method, 3)


@pytest.mark.parametrize(
    ("share", "verifier", "kind"),
    [(0.1, None, TwoLevelDrafter), (0.6, None, ModelDrafter), (0.1, "dustin", ModelDrafter)],
)
def test_only_a_small_draft_model_drafts_together_with_the_copy(share, verifier, kind):
    decoder = PRESETS["auto"].with_copy(INT4, share).build(Settings(verifier=verifier), UNMEASURED)
    assert [type(each) for each in decoder.drafter.drafters] == [kind, QuantizedDrafter]


@pytest.mark.parametrize(("platform", "rows", "most"), [("gpu", 4, 31), ("gpu", 8, 7), ("cpu", 1, 7)])
def test_copies_are_long_only_where_arithmetic_is_spare(monkeypatch, platform, rows, most):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    settings = Settings(batch_size=rows, offload="never")
    assert PRESETS["auto"].with_long_copies(settings).build(settings, UNMEASURED).max_drafts == most


@pytest.mark.thorough
def test_auto_copies_an_earlier_output_of_its_own_scope_in_long_rounds(tiny_folder, monkeypatch):
    monkeypatch.setattr(costs, "ON_A_CPU", costs.ON_AN_ACCELERATOR)
    monkeypatch.setattr(CostTuner, "record", lambda *_: None)  # No clock decides the test.
    engine = Engine(tiny_folder(), decoder=Decoder(OneOf(), AutoLength(31)), **SMALL_PAGES)
    options = {"max_tokens": 100, "ignore_eos": True, "temperature": 2.0, "seed": 1}
    first, stranger, again = (engine.generate(ids([9, 3], **options), cache_salt=salt) for salt in "aba")
    assert first.token_ids == stranger.token_ids == again.token_ids
    assert again.stats.rounds < 100 / 8 < 50 < first.stats.rounds == stranger.stats.rounds
