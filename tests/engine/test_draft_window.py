"""`draft_window`: where it is the default, and that an engine's caches and preemption change no draft."""

import pytest

from specjax import Engine, SpecjaxError
from specjax.engine.preset import WINDOW, WINDOW_ON_A_CPU
from specjax.engine.setup import Setup
from tests.engine.test_prefixes import preempted_often
from tests.helpers import SMALL_PAGES, ids

LONG = {"max_position_embeddings": 4096}
PROMPT = [7 * at % 61 for at in range(150)]


@pytest.mark.parametrize(
    ("settings", "window"),
    [
        ({"method": "draft"}, WINDOW_ON_A_CPU),
        ({"method": "auto"}, WINDOW_ON_A_CPU),
        ({"method": "specstream", "overlap": "always", "draft_window": 100}, 100),
        ({"method": "draft", "draft_window": 0}, 0),
        ({"method": "draft", "max_context": WINDOW_ON_A_CPU}, 0),
        ({"method": "draft", "batch_size": 64, "kv_tokens": 4096}, 0),
        ({"method": "dustin"}, 0),
        ({"method": "auto", "verifier": "dustin"}, 0),
    ],
)
def test_a_draft_model_gets_a_window_in_the_place_of_pages_where_it_pays(tiny_folder, settings, window):
    setup = Setup(tiny_folder(**LONG), draft_model=tiny_folder(), **settings)
    drafter = setup.plan.decoder.drafter
    assert getattr(drafter, "drafters", [drafter])[0].window == window
    assert (setup.plan.capacity.drafter_pages == 0) == (setup.note(500) is None) == (window > 0)


def test_of_the_trained_drafters_only_dflash_gets_one(tiny_folder, tiny_drafter):
    def window(method, **settings):
        setup = Setup(tiny_folder(), draft_model=tiny_folder(), drafter=tiny_drafter(method), **settings)
        return setup.plan.decoder.drafter.drafters[0].window

    assert [window(method) for method in ("dflash", "hspec", "memory")] == [WINDOW, 0, 0]
    with pytest.raises(SpecjaxError, match="a window of its own"):
        window("memory", draft_window=8)


def test_dustin_refuses_one(tiny_folder):
    with pytest.raises(SpecjaxError, match="attention over the whole prompt"):
        Setup(tiny_folder(), draft_model=tiny_folder(), method="dustin", draft_window=8)


@pytest.mark.thorough
def test_a_seed_repeats_from_a_cached_prompt_in_a_batch_and_after_preemption(tiny_folder, monkeypatch):
    settings = {"draft_window": 12, "draft_length": 3, "batch_size": 2, "max_context": 320, **SMALL_PAGES}
    engine = Engine(tiny_folder(**LONG), draft_model=tiny_folder(), method="draft", **settings)
    request = ids(PROMPT, max_tokens=150, temperature=1.0, seed=3)
    (alone,), (_, cached) = engine.generate([request]), engine.generate([ids([1, 2], max_tokens=9), request])
    assert (cached.token_ids, cached.stats.accepted) == (alone.token_ids, alone.stats.accepted)
    assert cached.stats.cached_tokens == 148
    assert alone.stats.accepted > 20
    monkeypatch.setattr("specjax.engine.runner.BURST_SECONDS", 0)
    (resumed,) = preempted_often(engine, [request])
    assert (resumed.token_ids, resumed.stats.accepted) == (alone.token_ids, alone.stats.accepted)
