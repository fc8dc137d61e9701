"""JAX's 64-bit mode and its NaN checks change no token, for any method."""

import contextlib
import re

import jax
import numpy as np
import pytest

import specjax
from specjax import Decoder, Engine, FixedLength, Params, Sampling
from tests.helpers import (
    DECODERS,
    REPETITIVE,
    WITH_RELEASED,
    generate,
    ids,
    outputs,
    pad,
    prefill,
    run,
    sparse_decoders,
    step,
    tokens,
)

METHODS = {
    **DECODERS,
    **sparse_decoders(8),
    **{name: Decoder(drafter) for name, drafter in WITH_RELEASED.items()},
    "streamed": Decoder(
        specjax.TopTokenDrafter(8), specjax.StreamedLength(3), specjax.StreamedKV(chunk=4, tail=1)
    ),
    "specstream": Decoder(specjax.RunAhead(2, window=8), FixedLength(2), specjax.StreamedKV(chunk=8, tail=2)),
    "dustin": Decoder(
        specjax.ModelDrafter(heads=[(0, 1)]), verifier=specjax.SparseVerifier(12, heads=[(0, 0)])
    ),
    "auto": Decoder(specjax.OneOf((specjax.ModelDrafter(lazy=True),)), specjax.AutoLength(3)),
}
PROMPTS = [REPETITIVE * 2, [9, 3], []]
SAMPLING = {"temperature": np.array([0, 1.5, 0]), "top_p": 0.9, "seed": 2**31 - 1, "coupled": True}

# JAX only warns where an int64 is stored in an int32, but means to refuse it.
pytestmark = pytest.mark.filterwarnings("error::FutureWarning")


@contextlib.contextmanager
def both_modes():
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.debug_nans(True):
        yield


@pytest.fixture
def params_for(tiny, tiny_folder, tiny_drafter):
    def params(method, backend="auto"):
        if method not in WITH_RELEASED:
            return Params(tiny(backend), tiny(backend, num_hidden_layers=1))
        options = {"dtype": "float32", "backend": backend}
        return Params(tiny(backend), specjax.load_drafter(tiny_drafter(method), tiny_folder(), **options))

    return params


def round_by_round(decoder, params):
    """Each state is a result of `jit`, so JAX checks all of it for NaN."""
    state = prefill(decoder, params, *pad(PROMPTS), Sampling(**SAMPLING), max_tokens=12)
    while state.active.any():
        state, _ = step(decoder, params, state)
    rows = jax.device_get((state.tokens, state.prompt_lengths, state.lengths))
    return [row[start:end].tolist() for row, start, end in zip(*rows, strict=True)]


@pytest.mark.parametrize(
    ("method", "backend"),
    [
        ("ngram", "auto"),
        *(pytest.param(each, "auto", marks=pytest.mark.thorough) for each in METHODS if each not in DECODERS),
        pytest.param("draft", "reference", marks=pytest.mark.thorough),
        ("sparsespec-l", "gpu-interpreted"),
    ],
)
def test_the_tokens_are_the_same_in_both_modes(params_for, method, backend):
    decoder, params = METHODS[method], params_for(method, backend)
    with jax.enable_x64(False):
        expected = outputs(
            run("plain" if decoder.lossless else decoder, params_for("plain"), PROMPTS, 12, **SAMPLING)
        )
    with both_modes():
        assert round_by_round(decoder, params) == expected


@pytest.mark.thorough
def test_64_bit_mode_widens_no_result_and_no_arithmetic(params_for):
    with both_modes():
        traced = generate.trace(
            METHODS["auto"], params_for("auto"), *pad(PROMPTS), Sampling(**SAMPLING), max_tokens=8
        )
    assert {leaf.dtype.name for leaf in jax.tree.leaves(traced.out_info)} == {"int32", "bool"}
    assert set(re.findall(r"f64\[[\d,]+\]", str(traced.jaxpr))) <= {"f64[3]"}  # the given temperatures


def test_the_nan_check_finds_none_in_memory_that_was_used_before(tiny):
    with jax.debug_nans(True):
        start = jax.jit(lambda params: specjax.prefill(Decoder(), params, [[9, 3]], max_tokens=2))
        for _ in range(4):
            state = start(Params(tiny()))
            assert not any(np.asarray(pool.pages)[:, :, 2:].any() for pool in state.kv.pools)
            del state
            [np.full(2**power, np.nan, np.float32) for power in range(10, 16) for _ in range(8)]


@pytest.mark.thorough
def test_an_engine_gives_the_same_tokens_in_both_modes(tiny_folder, params_for):
    expected = outputs(run("plain", params_for("plain"), PROMPTS, 12, **SAMPLING))[0]
    with both_modes():
        engine = Engine(tiny_folder(), draft_model=tiny_folder(), dtype="float32", batch_size=2)
        assert tokens(engine.generate([ids(PROMPTS[0], max_tokens=12)])) == [expected]
