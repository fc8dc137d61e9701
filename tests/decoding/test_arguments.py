"""A bad argument is refused by name, whenever its value or its shape is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Decoder, Params, Sampling, SpecjaxError
from tests.helpers import generate, outputs, run

PROMPTS = np.array([[9, 3, 5], [4, 1, 7]], np.int32)

BAD_SHAPES = [
    ("prompts .*float32", {"prompts": PROMPTS.astype(np.float32)}),
    ("prompts .*bool", {"prompts": PROMPTS > 0}),
    (r"lengths .*\[2\], not \[2, 3\]", {"lengths": np.ones_like(PROMPTS)}),
    (r"lengths .*bool\[2, 3\]", {"lengths": PROMPTS > 0}),
    (r"lengths .*\[2\], not \[3\]", {"lengths": [1, 2, 3]}),
    ("lengths .*float32", {"lengths": np.ones(2, np.float32)}),
    ("sampling=", {"lengths": Sampling()}),
    ("sampling must be a Sampling", {"sampling": {"temperature": 1.0}}),
    ("max_tokens .*2.5", {"max_tokens": 2.5}),
    ("max_tokens .*None", {"max_tokens": None}),
    ("params.target", {"params": Params({"weights": 1.0})}),
]
BAD_VALUES = [
    ("prompts .*0 to 63, not 99999", {"prompts": [[9, 99999]]}),
    ("prompts .*not -1", {"prompts": [[9, 3], [-1, 0]], "lengths": [2, 1]}),
    ("prompts .*not 4294967297", {"prompts": np.array([[2**32 + 1]])}),
    ("prompts .*one width", {"prompts": [[9, 3], [4]]}),
    ("prompts .*'Hello'", {"prompts": "Hello"}),
    ("lengths .*0 to 3, not 4", {"lengths": [3, 4]}),
    ("lengths .*not -1", {"lengths": -1}),
    ("no room", {"prompts": np.ones((2, 64), np.int32), "lengths": [3, 64]}),
]
BAD_SAMPLING = [
    ("temperature", -1),
    ("temperature", [1.0, np.nan]),
    ("temperature", np.ones(3)),
    ("top_k", None),
    ("top_k", 0.9),
    ("top_k", 2**32 + 1),
    ("top_p", 90),
    ("min_p", -0.1),
    ("repetition_penalty", 0),
    ("presence_penalty", np.inf),
    ("frequency_penalty", np.nan),
    ("logit_bias", {-1: 100}),
    ("logit_bias", {64: 100}),
    ("logit_bias", {1.5: 100}),
    ("logit_bias", {1: np.inf}),
    ("logit_bias", {1: np.ones(3)}),
    ("logit_bias", [1.0, 2.0]),
    ("seed", None),
    ("seed", 0.5),
    ("seed", np.arange(3)),
    ("ignore_eos", None),
]


@pytest.fixture
def good(tiny):
    return {"decoder": Decoder(), "params": Params(tiny()), "prompts": PROMPTS, "max_tokens": 8}


@pytest.mark.parametrize("function", [specjax.generate, generate], ids=["eager", "jit"])
@pytest.mark.parametrize(("message", "bad"), BAD_SHAPES)
def test_a_wrong_shape_or_dtype_is_refused(good, function, message, bad):
    with pytest.raises(SpecjaxError, match=message):
        function(**good | bad)


@pytest.mark.parametrize(("message", "bad"), BAD_VALUES)
def test_a_wrong_value_is_refused_unless_it_is_traced(good, message, bad):
    with pytest.raises(SpecjaxError, match=message):
        specjax.generate(**good | bad)
    with pytest.raises(SpecjaxError, match=message):
        jax.jit(lambda: specjax.prefill(**good | bad))()


@pytest.mark.parametrize("function", [specjax.generate, generate], ids=["eager", "jit"])
@pytest.mark.parametrize(("name", "value"), BAD_SAMPLING)
def test_a_wrong_sampling_setting_is_refused(good, function, name, value):
    with pytest.raises(SpecjaxError, match=name):
        function(**good, sampling=Sampling(**{name: value}))


def test_values_on_a_device_are_checked_too(good):
    given = good | {"prompts": jnp.array([[9, 64]]), "lengths": jnp.array([2])}
    with pytest.raises(SpecjaxError, match=r"prompts .*not 64"):
        jax.jit(lambda: specjax.generate(**given))()
    with pytest.raises(SpecjaxError, match=r"top_p .*not 2"):
        Sampling(top_p=jnp.array([1, 2], jnp.bfloat16))


def test_padding_and_every_valid_extreme_are_let_through(good):
    sampling = Sampling(temperature=[np.inf, 0], top_k=-1, top_p=0, logit_bias={np.int64(63): -np.inf}, seed=-1)
    given = good | {"prompts": [[9, 3, -100], [99999, 2**40, 0]], "lengths": [2, 0], "sampling": sampling}
    assert jax.eval_shape(lambda: specjax.generate(**given)).tokens.shape == (2, 8)
    assert jax.tree.map(lambda _: 0, Sampling()).repetition_penalty == 0  # as `in_axes` would be


def test_a_rounds_arguments_are_checked(good):
    decoder, params, state = good["decoder"], good["params"], jax.eval_shape(lambda: specjax.prefill(**good))
    for message, (function, *arguments) in {
        "a Decoder and a Params": (specjax.step, params, decoder, state),
        "state must be a State": (specjax.draft, decoder, params, (state, None)),
        "proposal must be a Proposal": (specjax.verify, decoder, params, state, PROMPTS),
        r"shape \[2, 3\], not int32\[1, 3\]": (
            specjax.verify,
            decoder,
            params,
            state,
            specjax.Proposal(PROMPTS[:1], 3),
        ),
    }.items():
        with pytest.raises(SpecjaxError, match=message):
            jax.eval_shape(function, *arguments)


@pytest.mark.parametrize(
    ("message", "build"),
    [
        ("max_drafts", lambda: specjax.FixedLength(2.5)),
        ("max_drafts", lambda: specjax.FixedLength(None)),
        ("min_match", lambda: specjax.NgramDrafter(1.5)),
        ("min_confidence", lambda: specjax.ModelDrafter("high")),
        (r"such as FixedLength\(4\)", lambda: Decoder(specjax.NgramDrafter(), specjax.FixedLength)),
    ],
)
def test_a_part_checks_its_fields(message, build):
    with pytest.raises(SpecjaxError, match=message):
        build()


def sampled(model, batch, seed):
    return outputs(run("plain", Params(model), [[9, 3]] * batch, 12, temperature=2.0, seed=seed))


def test_a_key_of_either_style_is_one_key_even_in_a_batch_of_two(tiny):
    old, new = (
        [sampled(tiny(), 2, make(i)) for i in range(3)] for make in (jax.random.PRNGKey, jax.random.key)
    )
    assert old == new
    assert len({tuple(row) for rows in old for row in rows}) == 6


@pytest.mark.thorough
@pytest.mark.parametrize("make", [jax.random.PRNGKey, jax.random.key])
def test_each_row_may_have_its_own_key(tiny, make):
    keys = jax.random.split(make(0), 2)
    assert sampled(tiny(), 2, keys) == [sampled(tiny(), 2, key)[0] for key in keys]


@pytest.mark.thorough
def test_one_seed_in_an_array_is_one_seed_and_two_integers_are_two(tiny):
    alone = sampled(tiny(), 2, 5)
    assert sampled(tiny(), 2, np.array([5])) == alone
    assert sampled(tiny(), 2, np.array([5, 5])) == [alone[0]] * 2
