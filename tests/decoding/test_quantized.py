"""The target's rounded copy drafts, and leaves no trace in the output or in the kept KV."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Decoder, Params, QuantizedDrafter, with_draft_weights
from specjax.drafters.drafts import certainty
from specjax.drafters.head import RESCORED, draft_logits, top_tokens
from specjax.engine.repeatability import drafts_vary
from specjax.models.transformer import unembed
from specjax_kernels import INT8
from tests.decoding.test_greedy import RAGGED
from tests.decoding.test_sampling import EIGHT, SETTINGS, goodness_of_fit
from tests.helpers import SMALL_PAGES, ids, outputs, pad, prefill, run, step

SELF = Decoder(QuantizedDrafter())
TEXT = np.zeros((5, 2), np.int32)


@pytest.fixture(scope="module")
def rounded(tiny):
    return Params(with_draft_weights(tiny()))


def test_greedy_output_is_plains_and_the_copy_is_mostly_right(tiny, rounded):
    result = run(SELF, rounded, RAGGED, 24)
    assert outputs(result) == outputs(run("plain", Params(tiny()), RAGGED, 24))
    assert result.drafted.sum() < 3 * result.accepted.sum() < 3 * result.drafted.sum()


def test_the_copy_is_required(tiny):
    with pytest.raises(specjax.SpecjaxError, match="with_draft_weights"):
        run(SELF, Params(tiny()), RAGGED, 24)


def test_the_real_head_gives_the_copys_highest_logits(rounded):
    target, live = rounded.target, np.ones(5, bool)
    hidden = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    real, screen = (np.asarray(jax.jit(unembed)(each, hidden, live)) for each in (target, target.for_drafts()))
    highest = screen >= np.sort(screen)[:, -RESCORED, None]
    assert abs(real - screen)[highest].mean() > 0.05
    np.testing.assert_allclose(
        jax.jit(draft_logits)(target, hidden, live, TEXT, TEXT[:, 0]),
        np.where(highest, real, screen),
        atol=1e-5,
    )


@pytest.mark.parametrize("vocabulary", [67, 72, 4096])
def test_the_top_tokens_are_found_wherever_they_lie(vocabulary):
    logits = np.random.default_rng(0).standard_normal((9, vocabulary), np.float32)
    logits[0, :8] += 10  # all in one block
    np.testing.assert_array_equal(jax.jit(top_tokens, static_argnums=1)(logits, 8), np.argsort(-logits)[:, :8])


def test_certainty_is_the_top_probability_and_the_entropy():
    logits = np.array([[1, 1, 1 + np.log(2), -np.inf], [0, 1, np.nan, 2], [0, np.inf, 0, 0]], np.float32)
    expected = [0.5, 0, 0], np.log([2**1.5, 4, 4])
    np.testing.assert_allclose(jax.jit(certainty)(logits), expected, rtol=1e-6)


def test_a_drafts_work_follows_its_weights(tiny, rounded):
    def work(drafter, params):
        return drafter.drafting_work(params, jnp.array([10]))[0][:2]

    int4 = pytest.approx((4.5 / 32, 0.4))
    assert work(SELF.drafter, rounded) == work(specjax.WindowDrafter(), rounded) == int4
    assert work(specjax.WindowDrafter(), Params(tiny())) == (1, 1)
    assert work(specjax.ModelDrafter(), Params(tiny(), with_draft_weights(tiny(), INT8))) == (0.25, 0.6)


def test_seeded_requests_are_coupled_where_other_rows_choose_the_drafts_weights(tiny, rounded):
    mixed, apart = (Decoder(specjax.TopPageDrafter(synchronized=each)) for each in (False, True))
    assert drafts_vary(mixed, rounded)
    assert not (drafts_vary(mixed, Params(tiny())) or drafts_vary(apart, rounded) or drafts_vary(SELF, rounded))


@pytest.mark.thorough
def test_the_kept_kv_is_plains_bit_for_bit(rounded):
    def kept(decoder):
        state = prefill(decoder, rounded, *pad([[9, 3]]), max_tokens=30)
        while state.active.any():
            state, _ = step(decoder, rounded, state)
        pages = np.stack([pool.pages[state.page_tables.target.pages[0]] for pool in state.kv.pools])
        return np.concatenate(list(pages.swapaxes(0, 1)), axis=2)[:, :, : state.cached[0]]

    np.testing.assert_array_equal(kept(SELF), kept(Decoder()))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "drafter",
    [specjax.WindowDrafter(), specjax.TopTokenDrafter(), specjax.TopPageDrafter(synchronized=True)],
    ids=lambda each: type(each).__name__,
)
def test_a_sparse_drafter_whose_budget_holds_everything_drafts_as_the_copy_does(rounded, drafter):
    ours, whole = (run(each, rounded, RAGGED, 24) for each in (Decoder(drafter), SELF))
    assert (outputs(ours), ours.accepted.tolist()) == (outputs(whole), whole.accepted.tolist())


@pytest.mark.thorough
def test_guessing_and_stopping_early_keep_the_distribution(tiny):
    decoder = Decoder(QuantizedDrafter(0.3, lookup=specjax.NgramDrafter(1)))
    p_value, rate = goodness_of_fit(decoder, Params(with_draft_weights(tiny(**EIGHT))), SETTINGS["top-p"], 5)
    assert p_value > 1e-3
    assert 0.5 < rate < 0.97


@pytest.mark.thorough
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_split_copy_drafts_what_one_devices_does(tiny_folder, rounded):
    """Each device's share of the inputs is whole groups, so the two are rounded alike."""
    split = with_draft_weights(specjax.load_model(tiny_folder(), dtype="float32", tensor_parallel=2))
    ours, solo = (run(SELF, each, RAGGED, 24) for each in (Params(split), rounded))
    assert (outputs(ours), ours.accepted.tolist()) == (outputs(solo), solo.accepted.tolist())


@pytest.mark.thorough
def test_a_seed_repeats_on_pages_that_another_request_drafted_in(tiny_folder):
    engine = specjax.Engine(tiny_folder(), method="self", draft_length=4, **SMALL_PAGES)
    (earlier,) = engine.generate([ids([9, 3], max_tokens=30, cache_salt="shared")])
    prompt, options = [9, 3, *earlier.token_ids], {"max_tokens": 24, "temperature": 1.0, "seed": 5}
    warm, cold = (engine.generate([ids(prompt, cache_salt=salt, **options)])[0] for salt in ("shared", "own"))
    assert cold.stats.cached_tokens == 0 < 24 < warm.stats.cached_tokens
    assert (warm.token_ids, warm.stats.accepted) == (cold.token_ids, cold.stats.accepted)
    assert cold.stats.accepted > 5
