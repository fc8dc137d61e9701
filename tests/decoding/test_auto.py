"""`auto` as pure functions. Costs are set by hand, so that no clock decides a test."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import AutoLength, Decoder, ModelDrafter, OneOf, Params, SpecjaxError
from specjax.auto.evidence import Evidence
from specjax.auto.pricing import CORRECTIONS, RATES
from specjax.core.costs import ON_A_CPU, ON_AN_ACCELERATOR
from specjax.utils.structs import part
from tests.decoding.test_sampling import EIGHT, SETTINGS, goodness_of_fit
from tests.helpers import outputs, pad, prefill, run, step

AUTO = Decoder(OneOf((ModelDrafter(lazy=True),)), AutoLength())
LONG = {"max_position_embeddings": 1024}
LOOKUP, MODEL = 0, 1
PROMPTS = [list(np.random.default_rng(length).integers(0, 60, length)) for length in (3, 20, 300)]
TOKENS = 120


def trace(params, prompts=PROMPTS, drafter=-4.0, arithmetic=-4.0, most=TOKENS, **sampling):
    """Every round's info, and the outputs. The two costs are the logarithms of their corrections."""
    corrections = np.zeros(CORRECTIONS, np.float32)
    if jax.default_backend() != "cpu":  # The tests are written for a CPU's cost of arithmetic.
        arithmetic += np.log(ON_AN_ACCELERATOR / ON_A_CPU)
    corrections[[RATES.index(name) for name in ("per_token", "per_pair", "per_slot")]] = arithmetic
    corrections[len(RATES)] = drafter
    state = prefill(AUTO, params, *pad(prompts, 300), specjax.Sampling(**sampling), max_tokens=TOKENS)
    state = AUTO.schedule.tune(state, corrections)
    state, infos = dataclasses.replace(state, limits=state.prompt_lengths + most), []
    while state.active.any():
        state, info = step(AUTO, params, state)
        infos.append(jax.device_get(info))
    made = [
        row[len(prompt) :][:TOKENS].tolist()
        for row, prompt in zip(np.asarray(state.tokens), prompts, strict=True)
    ]
    return jax.tree.map(lambda *each: np.stack(each), *infos), made


def used(infos, source):
    return (infos.schedule.sources == source) & (infos.drafted > 0)


@pytest.fixture(scope="module")
def twins(tiny):
    return Params(tiny(**LONG), tiny(**LONG))


@pytest.fixture(scope="module")
def strangers(tiny):
    return Params(tiny(**LONG), tiny(**LONG, seed=1))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "coupled": True}], ids=["greedy", "seeded"])
def test_whatever_the_costs_the_tokens_are_plains(twins, strangers, sampling):
    expected, rounds = outputs(run("plain", twins, PROMPTS, TOKENS, **sampling)), set()
    for params, drafter, arithmetic in ((twins, -4, -4), (twins, -2, -1), (strangers, -4, -4), (twins, 3, 3)):
        infos, made = trace(params, drafter=drafter, arithmetic=arithmetic, **sampling)
        assert made == expected
        rounds.add(len(infos.emitted))
    assert len(rounds) == 4


def test_a_twin_that_joins_late_or_between_lookups_is_always_accepted(twins):
    infos, _ = trace(twins)
    by_model = used(infos, MODEL)
    assert (infos.accepted == infos.drafted)[by_model].all()
    assert infos.drafted[by_model].mean() > 5
    # On a CPU the long prompt takes two rounds to read.
    assert by_model[0].tolist() == [True, True, jax.default_backend() != "cpu"]
    assert by_model[1, 2]


def test_a_useless_drafter_is_dropped(strangers):
    infos, _ = trace(strangers, drafter=-1.5, temperature=0.3)
    assert used(infos, MODEL)[0].any()
    assert used(infos, MODEL)[15:].mean() < 0.1


def test_nothing_is_drafted_where_every_token_costs_in_full(twins):
    infos, _ = trace(twins, drafter=0.0, arithmetic=6.0)
    assert not infos.drafted.any()
    assert not infos.schedule.chances.any()  # Nor was anything looked up or planned.


def test_a_prompt_is_read_only_if_the_answer_can_pay_for_it(twins):
    short, long = (
        trace(twins, [[], [], PROMPTS[2]], -3.0, -1.0, most, temperature=2.0)[0] for most in (12, TOKENS)
    )
    assert not used(short, MODEL).any()
    assert used(long, MODEL).any()


def test_a_long_match_is_taken_over_the_models_draft(twins):
    """Each prompt is a cycle that the first new token continues, or breaks."""
    state = prefill(AUTO, twins, *pad([[5, 6, 7, 8] * 5] * 3, 300), specjax.Sampling(), max_tokens=TOKENS)
    corrections = jnp.zeros(CORRECTIONS).at[1:].set(-5.0)
    state = dataclasses.replace(state, tokens=state.tokens.at[:, 20].set(jnp.array([5, 9, 5])))
    _, info = step(AUTO, twins, AUTO.schedule.tune(state, corrections))
    assert info.schedule.sources.tolist() == [LOOKUP, MODEL, LOOKUP]
    assert info.drafted.all()


def test_evidence_fades_so_that_a_dropped_drafter_is_tried_again():
    guess, never = jnp.full((1, 1), 0.5), jnp.zeros((1, 2, 1), bool)

    @jax.jit
    def chance_after(rounds):
        failed = jax.lax.fori_loop(0, 8, lambda _, each: each.after(guess, never, ~never), Evidence.none(1, 1))
        rested = jax.lax.fori_loop(0, rounds, lambda _, each: each.after(guess, never, never), failed)
        return rested.chances(guess, [ModelDrafter.usual_acceptance])[0, MODEL, 0]

    assert chance_after(0) < 0.25 < 0.3 < chance_after(200) < 0.4
    assert chance_after(10_000) == pytest.approx(0.7, abs=0.01)


def test_lookups_chances_follow_its_own_requests_hits_and_no_others():
    guess, tried = jnp.full((4, 1), 0.5), jnp.array([True, True, True, False])[:, None, None]
    evidence = Evidence.none(4, 0)
    for turn in range(20):
        evidence = evidence.after(guess, jnp.array([True, False, turn % 2, False], bool)[:, None, None], tried)
    np.testing.assert_allclose(evidence.chances(guess, [])[:, LOOKUP, 0], [0.84, 0.16, 0.5, 0.5], atol=0.01)


@pytest.mark.thorough
def test_lookup_a_model_and_self_drafting_together_keep_the_distribution(tiny):
    @part
    class InTurn(AutoLength):
        def plan(self, decoder, params, state):
            state, _ = super().plan(decoder, params, state)
            sources = (jnp.arange(len(state.tokens)) + state.lengths) % 3
            return decoder.drafter.assign(state, sources, state.schedule.guesses), 2

    decoder = Decoder(OneOf((ModelDrafter(lazy=True), specjax.WindowDrafter(4))), InTurn(2))
    params = Params(tiny(**EIGHT), tiny(**EIGHT, seed=1))
    # With so short a prompt the model has no backlog, and drafts at once.
    p_value, rate = goodness_of_fit(decoder, params, SETTINGS["top-p"], 5, batch=500, prompt=[3, 1, 3])
    assert p_value > 1e-3
    assert 0.02 < rate < 0.9


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Decoder(OneOf()), "only together"),
        (lambda: Decoder(ModelDrafter(), AutoLength()), "only together"),
        (lambda: OneOf((ModelDrafter(),)), "lazy=True"),
        (lambda: OneOf(ModelDrafter(lazy=True)), "a tuple"),
    ],
)
def test_parts_that_do_not_fit_are_refused(make, cause):
    with pytest.raises(SpecjaxError, match=cause):
        make()
