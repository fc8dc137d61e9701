"""An engine takes a trainer's weights between rollouts."""

import gc
import threading
import weakref

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from specjax import Engine, SpecjaxError
from specjax.engine import engine as engine_module
from specjax.engine.source import Source
from tests.helpers import SMALL_PAGES, all_free, ids

PROMPT = list(range(20, 40))
REQUEST = ids(PROMPT, max_tokens=30, logprobs=0)
DOWN = "model.layers.1.mlp.down_proj.weight"


def rollout(engine):
    done = engine.generate(REQUEST)
    return done.token_ids, [each.logprob for each in done.logprobs]


@pytest.fixture(scope="module")
def weights(tiny_folder):
    return [load_file(tiny_folder(seed=seed) / "model.safetensors") for seed in (0, 1)]


@pytest.fixture(scope="module")
def shared(tiny_folder):
    return Engine(tiny_folder(), method="suffix", **SMALL_PAGES)


@pytest.fixture
def engine(shared, weights):
    shared.update_weights(weights[0])
    return shared


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "self", "draft_length": 3, "draft_vocabulary": 32, "kv_dtype": "int8"},
        pytest.param({"method": "ngram", "int8": "all", "tensor_parallel": 2}, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_an_updated_engine_is_a_new_one_and_compiles_nothing(tiny_folder, weights, compilations, settings):
    engine, fresh = (Engine(tiny_folder(seed=seed), **settings, **SMALL_PAGES) for seed in (0, 1))
    expected, stale = rollout(fresh), rollout(engine)
    old = weakref.ref(engine.core.params.target.norm)
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("fsdp",)), jax.P("fsdp"))
    for new in (weights[1], jax.device_put(weights[1], sharding)):
        compilations.clear()
        engine.update_weights(new)
        assert rollout(engine) == expected != stale
        engine.sleep()
        engine.wake_up()
        assert not compilations
        jax.tree.map(np.testing.assert_array_equal, engine.core.params, fresh.core.params)
    gc.collect()
    assert old() is None


def test_the_kv_is_freed_first_and_the_output_cache_stays(engine, weights, monkeypatch):
    engine.sleep()
    first, pool = engine.generate(REQUEST), weakref.ref(engine.core.runner.state.kv.pools[0].pages)
    build, alive = engine_module.with_arrays, []
    monkeypatch.setattr(engine_module, "with_arrays", lambda *args: alive.append(pool()) or build(*args))
    engine.update_weights(weights[0])
    again = engine.generate(REQUEST)
    assert (alive, again.token_ids, again.stats.cached_tokens) == ([None], first.token_ids, 0)
    assert again.stats.accepted > first.stats.accepted + 10


def test_refused_weights_leave_the_old_ones_serving(engine, weights, monkeypatch):
    expected, updates = rollout(engine), engine.stream(REQUEST)
    next(updates)
    with pytest.raises(SpecjaxError, match=r"down_proj\.weight has shape"):
        engine.update_weights(weights[1] | {DOWN: weights[1][DOWN].T})
    assert not engine.core.waiting  # The request was not even preempted.
    monkeypatch.setattr("specjax.utils.free_memory.free_bytes", lambda devices: 1000)
    with pytest.raises(SpecjaxError, match="not enough memory for the new weights"):
        engine.update_weights(weights[1])
    assert list(updates)[-1].completion.token_ids == expected[0]


def test_a_tied_engine_refuses_a_head_of_its_own_before_it_loads(tiny_folder, weights):
    source = Source(tiny_folder(tie_word_embeddings=True))
    with pytest.raises(SpecjaxError, match="tied to its embedding"):
        Engine(source).update_weights(weights[0])


def test_an_update_gets_in_between_the_steps_of_a_serving_thread(engine, weights):
    frontend, updates, started, updated = engine.frontend, [], threading.Event(), threading.Event()
    old = rollout(engine)
    engine.update_weights(weights[1])
    new = rollout(engine)
    engine.update_weights(weights[0])

    def serve():
        """Keeps the batch full, with no break, until a request has begun after the update."""
        is_last = False
        while not is_last:
            is_last = updated.is_set()
            frontend.add([engine.make_request(REQUEST, PROMPT, updates.append)])
            while frontend.has_work:
                frontend.step()
                if updates:
                    started.set()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        started.wait()
        engine.update_weights(weights[1])
    finally:
        updated.set()
        thread.join()
    answers = [each.completion.token_ids for each in updates if each.completion]
    assert (answers[0][0], answers[-1]) == (old[0][0], new[0])
    assert {len(each) for each in answers} == {30}
    assert all_free(engine)


def test_sleep_frees_the_state_and_a_request_in_flight_goes_on(engine):
    expected, updates = rollout(engine), engine.stream(REQUEST)
    next(updates)
    pool = weakref.ref(engine.core.runner.state.kv.pools[0].pages)
    engine.sleep()
    assert pool() is None
    assert list(updates)[-1].completion.token_ids == expected[0]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"method": "self", "draft_length": 3, "tensor_parallel": 2},
        {"method": "plain", "offload": "always", "offload_chunk": 8, "offload_tail": 2},
    ],
    ids=str,
)
def test_an_accelerators_arrays_compile_only_at_the_first_update(
    tiny_folder, weights, compilations, monkeypatch, settings
):
    monkeypatch.setattr("specjax.models.in_memory.is_on_host", lambda array: False)
    engine = Engine(tiny_folder(), **settings, **SMALL_PAGES)
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("fsdp",)), jax.P("fsdp"))
    expected, (old, new) = rollout(engine), jax.device_put(weights, sharding)
    engine.update_weights(new)
    compilations.clear()
    assert rollout(engine) != expected
    engine.sleep()
    engine.update_weights(old)
    assert (rollout(engine), compilations) == (expected, [])
