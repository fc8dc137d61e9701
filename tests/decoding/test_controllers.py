"""The length rules, against the papers' formulas."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import AcceptanceLength, Costs, Decoder, EntropyLength, Info, Params, Proposal, WindowDrafter
from specjax.core.part import Needs
from specjax.utils.structs import part
from tests.helpers import pad, prefill


def a_round(drafted, accepted, entropies):
    info = dataclasses.replace(Info.idle(1, 5), drafted=jnp.array([drafted]), emitted=jnp.array([accepted + 1]))
    return Proposal(info.tokens[:, :4], info.drafted, entropies=jnp.array([entropies])), info


def test_the_efficiency_formula():
    assert specjax.expected_speedup(0.75, 8, 0.125) == 3.5
    gains = np.diff(specjax.expected_speedup(np.array([[0.4], [0.2]]), np.arange(5), 0.3))
    assert (gains[0] > 0).all() and (gains[1] < 0).all()


@pytest.mark.parametrize(
    ("drafted", "accepted", "seen"), [(4, 4, 1.0), (4, 1, 0.5), (4, 0, 0.0), (3, 2, 2 / 3)]
)
def test_the_acceptance_rate_counts_only_drafts_that_were_tried(drafted, accepted, seen):
    rule = AcceptanceLength()
    assert rule.updated(rule.prior(1), *a_round(drafted, accepted, [0.0] * 4))[0] == pytest.approx(
        0.72 + 0.2 * seen
    )


def test_entropies_are_judged_by_their_distance_to_two_running_means():
    rule, entropies = EntropyLength(6, fit_bias=False), np.array([0.2, 0.4, 3.0, 9.0])
    beliefs = rule.updated(rule.prior(1), *a_round(4, 2, entropies.tolist()))
    accepted, rejected = 0.81 + 0.19 * 0.3, 0.9 + 0.1 * 3.0
    chances = 1 / (1 + np.exp(abs(entropies - accepted) - abs(entropies - rejected)))
    np.testing.assert_allclose(rule.chances(beliefs)[0], [*chances, *[chances.mean()] * 2], rtol=1e-5)


@pytest.mark.parametrize(("accepted", "rate"), [(4, 1.0), (3, 0.75), (1, 0.5)])
def test_the_bias_brings_the_chances_to_the_real_rate(accepted, rate):
    rule, seen = EntropyLength(4), a_round(4, accepted, [1.0] * 4)
    beliefs = rule.prior(1)
    for _ in range(40):
        beliefs = rule.updated(beliefs, *seen)
    assert rule.chances(beliefs).mean() == pytest.approx(rate, abs=0.03)


@part
class InMixedPasses(WindowDrafter):
    needs = Needs(mixed_passes=True)


@pytest.mark.parametrize(("rows", "drafter"), [(1, WindowDrafter), (4, WindowDrafter), (4, InMixedPasses)])
def test_a_length_maximises_expected_tokens_over_the_batchs_cost(tiny, rows, drafter):
    costs = Costs(per_pass=1.0, per_token=0.01, per_key=0.05, per_pair=0.001)
    decoder = Decoder(drafter(4, 0.0), AcceptanceLength(costs=costs))
    prompts = ([[1] * 60, [1] * 30, [1] * 8, [1] * 15][:rows] + [[]] * 3)[:4]
    state = prefill(decoder, Params(tiny()), *pad(prompts), max_tokens=4)
    drafts, keys = np.arange(1, 17), np.asarray(state.lengths)[:rows, None]
    draft = 1 + rows * (0.01 + 0.051 * 4)
    verification = 1 + rows * (0.01 * (drafts + 1) + 0.05 * keys + 0.001 * keys * (drafts + 1))
    tokens, seconds = (1 - 0.9 ** (drafts + 1)) / 0.1, drafts * draft + verification
    speeds = tokens / seconds
    best = speeds.argmax(1) if decoder.needs.mixed_passes else (tokens / seconds.mean(0)).argmax().repeat(rows)
    assert decoder.schedule.plan(decoder, None, state)[1][:rows].tolist() == (1 + best).tolist()
    assert len(set(speeds.argmax(1))) == rows


def test_nan_in_a_row_that_has_ended_leaves_the_batchs_length_alone(tiny):
    """Logits that are not finite end a row, and leave it with chances that are NaN."""
    costs = Costs(per_pass=1.0, per_token=0.01, per_key=0.05, per_pair=0.001)
    decoder, params = Decoder(WindowDrafter(4, 0.0), AcceptanceLength(costs=costs)), Params(tiny())
    state = prefill(decoder, params, *pad([[1] * 60, [], [], []]), max_tokens=4)
    beliefs, lengths = state.schedule
    spoilt = dataclasses.replace(state, schedule=state.schedule._replace(beliefs=beliefs.at[1].set(jnp.nan)))
    chosen = decoder.schedule.restart(decoder, params, spoilt, jnp.array([0])).schedule.lengths
    assert chosen[0] == lengths[0] > 1
