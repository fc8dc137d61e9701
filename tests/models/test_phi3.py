"""Phi-3's LongRoPE, for texts that stay within its original length of 32, cross it and begin past it."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import Engine, Params, SpecjaxError
from specjax.engine.core_request import CoreRequest
from specjax.models.config import parse_config
from specjax.networks.layout import describe_drafter, parse_drafter
from specjax_train.blocks import BlockTask
from specjax_train.memory import MemoryTask
from specjax_train.recipes import DFlashRecipe, HSpecRecipe, MemoryRecipe
from tests.expected import LONG_TEXTS, TINY
from tests.helpers import SMALL_PAGES, all_free, all_logits, ids, outputs, run, tokens
from tests.tiny import tiny_config

PHI3, TEXTS = TINY["phi3-longrope"].checkpoint, LONG_TEXTS["phi3-longrope"]
SMALL, SCALING = PHI3 | {"num_hidden_layers": 1}, PHI3["rope_scaling"]
PROMPTS, ANSWERS = ([each[key] for each in TEXTS] for key in ("prompt_ids", "greedy_ids"))
CROSSES = [len(prompt) <= 32 < len(prompt) + 19 for prompt in PROMPTS]


@pytest.mark.parametrize("name", [name for name in TINY if name.startswith(("phi3", "mistral", "ministral"))])
def test_logits_are_within_1e_4_of_transformers(tiny, name):
    logits = all_logits(tiny(**TINY[name].checkpoint), np.array([TINY[name].prompt_ids]))
    np.testing.assert_allclose(logits[0], TINY[name].logits, rtol=0, atol=1e-4)


def test_fused_arrays_in_memory_are_split_too(tiny_folder):
    folder, case = tiny_folder(**PHI3), TINY["phi3-longrope"]
    model = specjax.load_model(folder, weights=load_file(folder / "model.safetensors"), dtype="float32")
    np.testing.assert_allclose(
        all_logits(model, np.array([case.prompt_ids]))[0], case.logits, rtol=0, atol=1e-4
    )


def test_su_is_longrope():
    su = tiny_config(**PHI3 | {"rope_scaling": SCALING | {"type": "su"}})
    assert parse_config(su) == parse_config(tiny_config(**PHI3))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"rope_scaling": SCALING | {"short_mscale": 1.2}}, "short_mscale"),
        ({"rope_scaling": SCALING | {"long_factor": [2.0] * 8}}, "long_factor .* a list of 6"),
        ({"rope_scaling": SCALING | {"short_factor": None}}, "short_factor"),
        ({"rope_scaling": SCALING | {"short_factor": [0] * 6}}, "short_factor"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "'linear'"),
        *(({"partial_rotary_factor": bad}, "partial_rotary_factor") for bad in (0.01, 0.2, 1.5)),
        ({"auto_map": {"AutoModelForCausalLM": "modeling_phi4mm.Phi4MMForCausalLM"}}, "auto_map"),
    ],
)
def test_what_is_not_understood_is_refused(keys, named):
    with pytest.raises(SpecjaxError, match=named):
        parse_config(tiny_config(**PHI3 | keys))


def test_generate_equals_transformers_and_stops_where_the_factors_change(tiny):
    params, none = Params(tiny(**PHI3), tiny(**SMALL)), np.full((len(PROMPTS), 1), -1, np.int32)
    result = run("draft", params, PROMPTS, 20, stop_token_ids=none)
    assert outputs(result) == ANSWERS and 0 < result.accepted.sum() < result.drafted.sum()
    firsts = np.array(ANSWERS, np.int32)[:, :1]  # For the prompt of 32, it is the last with the short factors.
    assert outputs(run("draft", params, PROMPTS, 20, stop_token_ids=firsts)) == firsts.tolist()


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("ngram", {}),
        ("self", {}),
        pytest.param("draft", {"draft_window": 0}, marks=pytest.mark.thorough),
        pytest.param("draft", {"draft_window": 16}, marks=pytest.mark.thorough),
        pytest.param("auto", {}, marks=pytest.mark.thorough),
    ],
)
def test_an_engine_equals_transformers_and_shares_pages_only_under_the_same_factors(
    tiny_folder, method, settings
):
    small = tiny_folder(**SMALL) if method in ("draft", "auto") else None
    engine = Engine(
        tiny_folder(**PHI3), draft_model=small, method=method, batch_size=3, **SMALL_PAGES | settings
    )
    requests = [ids(prompt, max_tokens=20) for prompt in PROMPTS]  # Each prompt begins the one before it.
    alone = [engine.generate(each) for each in requests]
    assert tokens(alone) == tokens(engine.generate(requests)) == ANSWERS and all_free(engine)
    assert [each.stats.preemptions for each in alone] == CROSSES
    assert [each.stats.cached_tokens for each in alone[:4]] == [0, 32, 0, 20]
    if method != "auto":
        assert sum(each.stats.accepted for each in alone) < sum(each.stats.drafted for each in alone)
    # The room that a request has for its answer does not change the factors of its first tokens.
    assert engine.generate(ids(PROMPTS[-1], max_tokens=100)).token_ids[:20] == ANSWERS[-1]


@pytest.mark.thorough
def test_a_request_that_resumes_by_decoding_again_goes_back_only_to_where_the_factors_changed(tiny_folder):
    settings = {"method": "sparsespec-l", "draft_length": 3, "kv_budget": 16, "prefix_cache": False}
    engine = Engine(tiny_folder(**PHI3), **SMALL_PAGES | settings)
    sampling = specjax.Sampling(temperature=1.0, seed=3)

    def output(preempted_at):
        engine.core.add(request := CoreRequest(PROMPTS[3], 70, sampling, is_seeded=True))
        assert request.replays
        while engine.core.running or engine.core.waiting:
            engine.core.runner.burst_rounds = 1
            engine.core.step()
            if request.length >= preempted_at and request.preemptions == 1:
                engine.core.preempt(request)
                assert request.length == 33
        return request.output, request.preemptions

    expected, preemptions = output(preempted_at=100)
    assert preemptions == 1 and output(preempted_at=50) == (expected, 2)


@pytest.mark.thorough
def test_stored_prompts_are_kept_apart_by_their_factors(tiny_folder, tmp_path):
    folder = tiny_folder(**PHI3 | {"max_position_embeddings": 512, "original_max_position_embeddings": 300})
    settings = {"method": "plain", "dtype": "float32", "prefix_cache": False}
    text = np.random.RandomState(0).randint(62, size=320).tolist()
    requests = [ids(text[:length], max_tokens=20) for length in (270, 320, 290, 310)]
    stored = Engine(folder, prompt_cache=tmp_path, **settings)
    done = []
    for request in requests:
        done.append(stored.generate(request))
        stored.core.prompt_cache.folder.flush()
    assert [each.stats.cached_tokens for each in done] == [0, 0, 256, 256]
    assert tokens(done) == tokens(Engine(folder, **settings).generate(requests))


def test_dflash_is_trained_with_plain_rope_and_the_others_are_refused():
    model = parse_config(raw := tiny_config(**PHI3))
    config = BlockTask.of(DFlashRecipe(model="m"), model).config
    stored = parse_drafter(describe_drafter(config, "m", "", raw))
    assert stored.layers.rope == config.layers.rope and config.layers.rope.suits_drafters
    for task, recipe in [(BlockTask, HSpecRecipe(model="m")), (MemoryTask, MemoryRecipe(model="m"))]:
        with pytest.raises(SpecjaxError, match="LongRoPE"):
            task.of(recipe, model)
