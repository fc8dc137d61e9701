"""The settings `int4` and `int8`, the method `self`, and the memory of the target's rounded copy."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import specjax
from scripts.common.random_models import MODELS
from specjax import Decoder, Engine, SpecjaxError
from specjax.calibration import cache
from specjax.calibration.results import Calibration
from specjax.cli.output import summary
from specjax.engine import auto_preset, sizing
from specjax.engine.auto_preset import LEAST_SPEEDUP, copy_speedup
from specjax.engine.source import Source
from specjax.evaluation.methods import applicable
from specjax.models.parallel import TensorParallel
from specjax.models.sizes import draft_weight_bytes, weight_bytes
from specjax.utils import free_memory
from specjax_kernels import INT4
from tests.helpers import ids, tokens

SMALL_PAGES = {"dtype": "float32", "page_size": 4, "prefill_chunk": 8}
REQUESTS = [ids([9, 3], max_tokens=40)]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512, "dtype": "bfloat16"}


def held_bytes(*trees):
    return sum({id(leaf): leaf.nbytes for leaf in jax.tree.leaves(trees)}.values())


@pytest.fixture(scope="module")
def plain(tiny_folder):
    return Engine(tiny_folder(), method="plain", **SMALL_PAGES).generate(REQUESTS)


@pytest.fixture(scope="module")
def drafting(tiny_folder):
    return Engine(tiny_folder(), method="self", draft_length=4, **SMALL_PAGES)


@pytest.fixture
def set_free_bytes(monkeypatch):
    def set_to(size):
        for module in (sizing, free_memory):
            monkeypatch.setattr(module, "free_bytes", lambda devices: int(size))

    return set_to


@pytest.mark.parametrize(
    ("method", "settings", "rounded"),
    [
        ("self", {}, "int4 copy"),
        ("self", {"int8": "drafter", "int4": "none"}, "int8 copy"),
        ("window", {}, None),
        ("window", {"int4": "drafter"}, "int4 copy"),
        ("aspire", {"int8": "all"}, "int8 target"),
        ("ngram", {"int4": "drafter"}, None),
        ("draft", {}, None),
        ("draft", {"int4": "all"}, "int4 target, int4 draft model"),
        ("auto", {}, "int8 draft model"),
        ("auto", {"int4": "none"}, None),
        ("auto", {"int4": "drafter"}, "int4 draft model"),
        ("auto", {"int4": "drafter", "self_draft": "always"}, "int4 draft model, int4 copy"),
    ],
)
def test_what_the_settings_round(tiny_folder, method, settings, rounded):
    setup = Engine(tiny_folder(), draft_model=tiny_folder(), method=method, **settings).setup
    assert (setup.rounding.describe(), setup.lossless) == (rounded, "all" not in settings.values())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"int4": "drafter", "int8": "drafter"}, "both round the drafter's weights"),
        ({"int4": "drafter", "int8": "all"}, "int4=drafter and int8=all both"),
        ({"method": "self", "int4": "none"}, "int4=none leaves it no copy"),
        ({"method": "self", "int8": "none"}, "int8=none leaves it no copy; leave it out"),
        ({"method": "self", "int8": "all", "int4": "none"}, "int8=all leaves the target as coarse"),
        ({"method": "self", "offload": "auto"}, "cannot stream history"),
        ({"decoder": Decoder(specjax.NgramDrafter()), "int4": "drafter"}, "takes none"),
    ],
)
def test_settings_that_conflict_are_refused(tiny_folder, settings, cause):
    with pytest.raises(SpecjaxError, match=cause):
        Engine(tiny_folder(), **settings)


def test_self_gives_plains_tokens_from_drafts_that_are_nearly_the_targets(plain, drafting):
    (own,) = drafting.generate(REQUESTS)
    assert tokens([own]) == tokens(plain)
    assert (own.stats.lossless, own.stats.rounded) == (True, "int4 copy")
    assert own.stats.mean_accepted_length > 2 and own.stats.accepted < own.stats.drafted
    assert "(self, lossless, cpu kernels, int4 copy)" in summary([own], 1.0)


def test_a_users_self_drafter_gets_the_copy_that_it_needs_or_is_asked_for(tiny_folder):
    def rounded(drafter, **settings):
        return Engine(tiny_folder(), decoder=Decoder(drafter), **settings).setup.rounding.describe()

    assert rounded(specjax.QuantizedDrafter()) == "int4 copy"
    assert (rounded(specjax.WindowDrafter()), rounded(specjax.WindowDrafter(), int8="drafter")) == (
        None,
        "int8 copy",
    )


def test_load_model_rounds_to_int4_but_not_to_both(tiny_folder):
    assert specjax.load_model(tiny_folder(), int4=True).weight_dtype == INT4
    with pytest.raises(SpecjaxError, match="both round the same weights"):
        specjax.load_model(tiny_folder(), int4=True, int8=True)


def test_a_calibration_of_rounded_weights_never_serves_the_exact_ones(tiny_folder, tmp_path, monkeypatch):
    layers = iter([1, 0])
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(cache, "find_refresh_layer", lambda *_: next(layers))

    def refresh_layer(**rounding):
        params = specjax.Params(specjax.load_model(tiny_folder(), **rounding))
        calibrator = cache.Calibrator(params, None, ["0" * 12], prompts=[[1]])
        return calibrator.complete(Calibration(), ["refresh_layer"]).refresh_layer

    found = [refresh_layer(**each) for each in ({"int4": True}, {}, {"int8": True}, {"int4": True})]
    assert found == [1, 0, 0, 1]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings", [{"method": "self", "tensor_parallel": 2}, {"method": "auto", "int4": "drafter"}], ids=str
)
def test_a_copy_drafts_on_a_split_model_and_under_auto(tiny_folder, plain, settings):
    engine = Engine(tiny_folder(), **settings, **SMALL_PAGES)
    (own,) = engine.generate(REQUESTS)
    assert (tokens([own]), own.stats.rounded) == (tokens(plain), "int4 copy")
    assert own.stats.accepted > 10
    for leaf in jax.tree.leaves(engine.core.params.target.draft_weights):
        assert leaf.addressable_shards[0].data.nbytes * settings.get("tensor_parallel", 1) == leaf.nbytes


def test_new_weights_get_a_new_copy(drafting, tiny, compilations):
    core, other = drafting.core, specjax.Params(tiny(seed=1))
    old = core.params
    stale = replace(other, target=replace(other.target, draft_weights=old.target.draft_weights))
    compilations.clear()
    try:
        for new in (other, stale):
            core.set_params(new)
            assert drafting.generate(REQUESTS)[0].stats.mean_accepted_length > 2
    finally:
        core.set_params(old)
    assert not compilations


@pytest.mark.parametrize(("tied", "devices"), [(True, 1), (False, 2)])
def test_the_copy_is_shared_and_as_small_as_planned(tiny_folder, tied, devices):
    source = Source(tiny_folder(tie_word_embeddings=tied, **WIDE))
    first, exact, second = (
        Engine(source, method=method, tensor_parallel=devices).setup.load().params.target
        for method in ("self", "plain", "self")
    )
    added = held_bytes(first, exact, second) - held_bytes(exact)
    assert exact.draft_weights is None and added <= 0.3 * held_bytes(exact)
    assert added == pytest.approx(devices * draft_weight_bytes(exact.parallel, INT4), rel=0.01)


def test_a_model_that_fits_only_without_its_copy(tiny_folder, set_free_bytes):
    source = Source(tiny_folder(**WIDE))
    set_free_bytes(1.2 * weight_bytes(TensorParallel(source.config), jnp.bfloat16))
    settings = {"page_size": 4, "max_context": 8, "output_cache_tokens": 0, "int4": "drafter"}
    with pytest.raises(SpecjaxError, match=r"their rounded copy .* use method auto"):
        Engine(source, method="self", **settings).warm_up()
    assert Engine(source, **settings).setup.rounding.copy is None


def test_autos_copy_never_costs_context_or_rows(tiny_folder, set_free_bytes, monkeypatch):
    monkeypatch.setattr(auto_preset, "LEAST_SPEEDUP", 0.0)
    source, made = Source(tiny_folder(max_position_embeddings=2048, **WIDE)), []
    for megabytes in (6, 9, 13, 14, 16):
        set_free_bytes(megabytes << 20)
        own, without = (Engine(source, batch_size=4, self_draft=each).setup for each in ("auto", "never"))
        assert own.plan.capacity == without.plan.capacity and without.rounding.copy is None
        made.append(own.rounding.copy)
    assert (made[0], made[-1]) == (None, INT4)
    for settings in ({"backend": "reference"}, {"int8": "none"}, {"int4": "all"}):
        assert Engine(source, **settings).setup.rounding.copy is None


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_copy_is_predicted_to_pay_for_a_large_model_and_not_for_a_tiny_one(tiny, monkeypatch, platform):
    layouts = tiny().parallel, TensorParallel(MODELS["Qwen3-8B"])
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    bfloat16 = jnp.dtype(jnp.bfloat16)
    small, large = (copy_speedup(each, bfloat16, bfloat16, INT4, rows=2) for each in layouts)
    assert small < 1 < LEAST_SPEEDUP < large


def test_a_methods_own_precision_replaces_the_shared_one_and_the_baseline_has_none():
    assert applicable("draft", {"int8": "drafter"}, {"int4": "drafter"}) == {}
    assert applicable("draft", {"int8": "drafter"}, {"int4": "none"}) == {"int8": "drafter"}
    assert applicable("plain", {"int4": "all"}, {}) == {}
