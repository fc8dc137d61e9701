"""A drafter's wrong values only cost time, and its wrong shapes are named."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Decoder, Params, Proposal, SpecjaxError
from tests.decoding.test_failures import EMBEDDING, damaged
from tests.decoding.test_sampling import EIGHT, PROMPT, SETTINGS, goodness_of_fit
from tests.helpers import outputs, run

PROMPTS = np.array([[9, 3], [3, 1], [20, 21]], np.int32)
TOKENS, COUNTS = np.zeros((3, 4), np.int32), np.ones(3, np.int32)
SPOILERS = {
    "NaN": lambda q, tokens: (q + jnp.nan, tokens),
    "log-probabilities": lambda q, tokens: (jnp.log(q), tokens),
    "a sum under 1": lambda q, tokens: (q / 4, tokens),
    "infinity": lambda q, tokens: (q.at[..., 0].set(jnp.inf), tokens),
    "negative with a sum of 1": lambda q, tokens: (q.at[..., 0].add(1).at[..., 1].add(-1), tokens),
    "no chance for the draft": lambda q, tokens: (jax.nn.one_hot((tokens + 1) % 8, 8, dtype=q.dtype), tokens),
    "NaN after some drafts": lambda q, tokens: (
        q.at[:, 1].add(jnp.where(tokens[:, :1] % 2 == 0, jnp.nan, 0)),
        tokens,
    ),
    "ids outside the vocabulary": lambda q, tokens: (
        q,
        jnp.where(tokens % 2 == 0, -1, 99999).astype(tokens.dtype),
    ),
}


@dataclass(frozen=True)
class Spoilt(specjax.Drafter):
    """Drafts with a model, and applies the spoiler that `params.drafter` numbers, so one program serves all."""

    def init(self, params, capacity):
        return specjax.ModelDrafter().init(Params(params.target, params.drafter[0]), capacity)

    def propose(self, params, state, wanted, width):
        model, which = params.drafter
        state, own = specjax.ModelDrafter().propose(Params(params.target, model), state, wanted, width)
        probs, tokens = jax.lax.switch(which, list(SPOILERS.values()), own.probs, own.tokens)
        return state, Proposal(tokens, own.counts, probs)


@pytest.mark.parametrize(
    "which",
    [0, *(pytest.param(each, marks=pytest.mark.thorough) for each in range(1, len(SPOILERS)))],
    ids=SPOILERS,
)
def test_probs_that_are_no_distribution_leave_the_output_the_targets_own(tiny, which):
    decoder, params = Decoder(Spoilt()), Params(tiny(**EIGHT), (tiny(**EIGHT, seed=1), which))
    assert goodness_of_fit(decoder, params, SETTINGS["top-p"])[0] > 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize("which", range(len(SPOILERS)), ids=SPOILERS)
def test_they_leave_greedy_rows_of_a_sampled_batch_alone(tiny, which):
    params, prompts = Params(tiny(**EIGHT), (tiny(**EIGHT, seed=1), which)), [PROMPT, PROMPT[::-1], PROMPT]
    spoilt, plain = (
        outputs(run(each, params, prompts, 24, temperature=np.array([0, 0, 1.0])))
        for each in (Decoder(Spoilt()), "plain")
    )
    assert spoilt[:2] == plain[:2]


@pytest.mark.thorough
def test_a_draft_model_with_a_nan_embedding_only_costs_time(tiny, tiny_folder, tmp_path):
    params = Params(tiny(**EIGHT), damaged(tiny_folder(**EIGHT, seed=1), tmp_path, EMBEDDING, 3))
    assert goodness_of_fit("draft", params, SETTINGS["top-p"])[0] > 1e-3


@pytest.mark.thorough
def test_its_nan_attention_leaves_a_sparse_verifier_the_recent_tokens(tiny, tiny_folder, tmp_path):
    verifier = specjax.SparseVerifier(24, heads=[(0, 0)], split=0.0)
    decoder = Decoder(specjax.ModelDrafter(heads=[(0, 1)]), specjax.FixedLength(1), verifier=verifier)
    params = Params(
        tiny("reference"), damaged(tiny_folder(), tmp_path, EMBEDDING, slice(None), backend="reference")
    )
    blind = replace(decoder, drafter=specjax.ModelDrafter())
    prompts = [list(range(10, 50))]
    assert outputs(run(decoder, params, prompts, 16)) == outputs(run(blind, params, prompts, 16))


@dataclass(frozen=True)
class Returns(specjax.Drafter):
    proposed: Callable = lambda state: (state, Proposal(TOKENS, COUNTS))
    observed: Callable = lambda state: state

    def init(self, params, capacity):
        return jnp.zeros(capacity.batch, jnp.int32)

    def propose(self, params, state, wanted, width):
        return self.proposed(state)

    def observe(self, params, state, span):
        return self.observed(state)


def proposing(*fields):
    return Returns(lambda state: (state, Proposal(*fields)))


@pytest.mark.parametrize(
    ("message", "drafter"),
    [
        (r"tokens .*\[3, 4\], not int32\[1, 4\]", proposing(TOKENS[:1], COUNTS)),
        (r"tokens .*\[3, width\], not int32\[4\]", proposing(TOKENS[0], COUNTS)),
        (r"tokens .*\[3, 4\], not \[3, 8\]", proposing(TOKENS.repeat(2, 1), COUNTS)),
        (r"tokens .*not float32", proposing(TOKENS.astype(np.float32), COUNTS)),
        (r"counts .*\[3\], not int32\[1\]", proposing(TOKENS, COUNTS[:1])),
        (r"counts .*\[3\], not int32\[3, 1\]", proposing(TOKENS, COUNTS[:, None])),
        (r"probs .*\[3, 4, 64\], not float64\[1, 4, 64\]", proposing(TOKENS, COUNTS, np.ones((1, 4, 64)))),
        (r"probs .*\[3, 4, 64\], not float64\[3, 4\]", proposing(TOKENS, COUNTS, np.ones((3, 4)))),
        (r"must return \(state, proposal\)", Returns(lambda state: Proposal(TOKENS, COUNTS))),
        ("must be a Proposal", Returns(lambda state: (state, TOKENS))),
        ("observe must return the State", Returns(observed=lambda state: state.drafter)),
        ("observe changed the structure", Returns(observed=lambda state: replace(state, drafter=None))),
        (
            r"observe changed state.drafter from int32\[3\] to int32\[1\]",
            Returns(observed=lambda state: replace(state, drafter=COUNTS[:1])),
        ),
    ],
)
def test_a_wrong_shape_is_named_with_its_drafter(tiny, message, drafter):
    with pytest.raises(SpecjaxError, match=f"Returns.*{message}"):
        jax.eval_shape(lambda: specjax.generate(Decoder(drafter), Params(tiny()), PROMPTS, max_tokens=8))


def among_others(drafter):
    return Decoder(specjax.OneOf((drafter,)), specjax.AutoLength(4))


def test_one_of_several_drafters_is_checked_too(tiny):
    decoder = among_others(proposing(TOKENS[:1], COUNTS))
    with pytest.raises(SpecjaxError, match=r"Returns.*not int32\[1, 4\]"):
        jax.eval_shape(lambda: specjax.generate(decoder, Params(tiny()), PROMPTS, max_tokens=8))


@pytest.mark.thorough
@pytest.mark.parametrize("build", [Decoder, among_others])
def test_fewer_drafts_than_the_width_and_other_dtypes_are_taken(tiny, build):
    drafter = proposing(TOKENS[:, :2].astype(np.uint8), 4, np.full((3, 2, 64), 1 / 64, jnp.bfloat16))
    result = run(build(drafter), Params(tiny()), PROMPTS, 16)
    assert outputs(result) == outputs(run("plain", Params(tiny()), PROMPTS, 16))
    assert 0 < result.drafted.sum() <= 2 * result.rounds.sum()
