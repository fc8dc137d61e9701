"""`kv_dtype=int8`: what it rounds, how it is counted and marked, and that speculation adds no loss to it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Engine, SpecjaxError
from specjax.calibration import cache
from specjax.calibration.results import Calibration
from specjax.engine.presets import PRESETS
from specjax.engine.rounding import with_copy_of
from specjax.engine.source import Source
from specjax.evaluation.methods import applicable
from specjax.kv.paged import PagedKV
from specjax.kv.sizes import bytes_per_token
from tests.expected import TINY
from tests.helpers import REPETITIVE, all_logits, ids, sparse_settings, tokens

LONG = {"max_position_embeddings": 128}
SMALL_RINGS = {"dtype": "float32", "page_size": 2, "prefill_chunk": 6, "offload_chunk": 4, "offload_tail": 2}
TOKEN_BYTES = 2 * 2 * 2 * (16 + 4)  # layers, KV heads, a key and a value, and their channels and scale
REQUESTS = [ids([*range(61), *REPETITIVE], max_tokens=40, logprobs=3)]


def test_logits_move_a_little(tiny_folder):
    case = TINY["llama"]
    logits = all_logits(specjax.load_model(tiny_folder(), kv_dtype="int8"), np.array([case.prompt_ids]))
    assert 1e-3 < abs(logits[0] - case.logits).max() < 0.15


def test_only_the_targets_kv_is_rounded_and_it_is_as_small_as_planned(tiny_folder):
    source = Source(tiny_folder())
    settings = {"method": "draft", "page_size": 1, "device_kv_bytes": 30 * (TOKEN_BYTES + 512)}
    setup = Engine(source, draft_model=source, kv_dtype="int8", **settings).setup
    params = setup.load().params
    assert (params.target.kv_dtype, params.drafter.kv_dtype, setup.lossless) == (jnp.int8, jnp.float32, False)
    assert params.target.layers is params.drafter.layers and setup.plan.capacity.pages == 30
    pools = jax.tree.leaves(jax.eval_shape(lambda: PagedKV.allocate(params.target, 1, 1)))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in pools) == TOKEN_BYTES
    assert bytes_per_token(params.target.parallel, params.target.kv_dtype) == TOKEN_BYTES
    assert with_copy_of(params, specjax.Params(params.drafter)).target.kv_dtype == jnp.int8


@pytest.mark.parametrize("open_model", [specjax.load_model, Engine])
def test_another_kv_dtype_and_an_awkward_head_are_refused(tiny_folder, open_model):
    with pytest.raises(SpecjaxError, match=r"kv_dtype .*int4"):
        open_model(tiny_folder(), kv_dtype="int4")
    with pytest.raises(SpecjaxError, match="a head size that 4 divides, not 10"):
        open_model(tiny_folder(head_dim=10), kv_dtype="int8")


def test_an_evaluations_baseline_stays_exact():
    shared = {"kv_dtype": "int8"}
    assert (applicable("plain", shared, {}), applicable("ngram", shared, {})) == ({}, shared)


def test_costs_of_int8_kv_are_stored_apart(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(cache, "measure_costs", lambda model: specjax.Costs(per_key=model.kv_dtype.itemsize))
    for kv_dtype, cost in [("int8", 1), ("auto", 4)]:
        params = specjax.Params(specjax.load_model(tiny_folder(), kv_dtype=kv_dtype))
        calibrator = cache.Calibrator(params, None, ["0" * 12])
        assert calibrator.complete(Calibration(), ["costs"]).costs.per_key == cost


@pytest.fixture(scope="module")
def complete(tiny_folder, tiny_drafter, tmp_path_factory):
    sparse = sparse_settings(tmp_path_factory.mktemp("calibration")) | {"batch_size": 1}

    @functools.cache
    def run(method, **settings):
        needs, small = PRESETS[method].needs, {"num_hidden_layers": 1, **LONG}
        engine = Engine(
            tiny_folder(**LONG),
            draft_model=tiny_folder(**small),
            drafter=needs.trained and tiny_drafter(method, small if needs.draft_model else LONG),
            method=method,
            kv_dtype="int8",
            **SMALL_RINGS | sparse | settings,
        )
        return engine.generate(REQUESTS)[0]

    return run


@pytest.mark.thorough
def test_stats_say_that_it_is_lossy_and_count_the_scales(complete):
    stats = complete("plain").stats
    assert (stats.lossless, stats.rounded) == (False, "int8 KV")
    assert stats.kv_bytes_read == TOKEN_BYTES * sum(range(74, 74 + 39))


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["sparsespec-l", "aspire", "hspec", "dflash"])
def test_a_lossless_method_gives_the_bits_of_plain(complete, method):
    own = complete(method)
    assert own.logprobs == complete("plain").logprobs
    assert own.stats.accepted < own.stats.drafted
    assert own.stats.accepted > 0 or PRESETS[method].needs.trained  # A random network guesses badly.


@pytest.mark.thorough
def test_int8_history_streams_to_two_devices(complete):
    own = complete("specstream", offload="always", tensor_parallel=2)
    assert tokens([own]) == tokens([complete("plain")])
    assert 0 < own.stats.accepted < own.stats.drafted
    assert own.stats.host_bytes_read > 0 and own.stats.host_bytes_read % (4 * TOKEN_BYTES) == 0
