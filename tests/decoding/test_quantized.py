"""The target's rounded copy drafts, and leaves no trace in the output or in the kept KV."""

import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Decoder, Params, QuantizedDrafter, with_draft_weights
from specjax.engine.repeatability import drafts_vary
from specjax_kernels import INT8
from tests.decoding.test_greedy import RAGGED
from tests.helpers import outputs, pad, prefill, run, step

SELF = Decoder(QuantizedDrafter())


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
