"""The shortlist, which only a GPU uses, keeps the same tokens as bisection."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import Sampling
from specjax.sampling.cutoffs import by_bisection, by_shortlist, largest, shortlist_cutoff, truncate
from specjax.sampling.settings import for_rows

VOCABULARY = 1100
# Each row's top-k, top-p and min-p, and whether the shortlist settles a peaked, a flat and a level position.
ROWS = [
    (0, 1.0, 0.0, [True, True, True]),
    (1, 1.0, 0.0, [True, True, True]),
    (64, 1.0, 0.0, [True, True, True]),
    (65, 0.9, 0.0, [False, False, False]),
    (20, 0.8, 0.0, [True, True, True]),
    (64, 0.9999, 0.0, [True, True, True]),
    (-1, 0.9, 0.0, [True, False, True]),
    (5000, 0.0, 0.0, [True, True, True]),
    (0, 0.9, 0.98, [True, True, True]),
]
TOP_K, TOP_P, MIN_P, SETTLED = map(np.array, zip(*ROWS, strict=True))
SAMPLING = for_rows(Sampling(temperature=1.0, top_k=TOP_K, top_p=TOP_P, min_p=MIN_P), len(ROWS), np)
EVERYWHERE = np.ones((len(ROWS), 3), bool)


def random_weights(seed, levels=None):
    draws = np.random.default_rng(seed).random((len(ROWS), 3, VOCABULARY))
    draws = draws if levels is None else (draws * levels).round() / levels
    return ((draws / draws.max(-1, keepdims=True)) ** np.array([[200], [1], [0]])).astype(np.float32)


def after_min_p(weights):
    return np.where(weights >= MIN_P[:, None, None], weights, 0)


@pytest.mark.parametrize("levels", [None, 7, 300], ids=["distinct", "long ties", "short ties"])
def test_the_shortlist_keeps_what_bisection_keeps(levels):
    for seed in range(10):
        weights = random_weights(seed, levels)
        actual, expected = (
            jax.jit(by_shortlist)(weights, SAMPLING, EVERYWHERE),
            jax.jit(by_bisection)(weights, SAMPLING),
        )
        np.testing.assert_array_equal(after_min_p(actual), after_min_p(expected))


def test_ordinary_settings_need_no_bisection():
    np.testing.assert_array_equal(jax.jit(shortlist_cutoff)(random_weights(0), SAMPLING)[1], SETTLED)


def test_a_position_is_the_same_whether_or_not_another_is_bisected():
    weights = random_weights(0)
    beside, alone = (jax.jit(by_shortlist)(weights, SAMPLING, needed) for needed in (EVERYWHERE, SETTLED))
    np.testing.assert_array_equal(beside[SETTLED], alone[SETTLED])
    assert np.count_nonzero(alone[~SETTLED]) > np.count_nonzero(beside[~SETTLED])


def test_the_largest_of_a_real_vocabulary_are_those_of_a_sort():
    x = np.random.default_rng(0).random((3, 151936), np.float32)
    x[1, -40:] += 1  # beside the padding
    x[2, 7::10130] += 1  # all in one group
    values, indices = jax.jit(largest)(x)
    np.testing.assert_array_equal(values, np.sort(x)[:, :-65:-1])
    np.testing.assert_array_equal(np.take_along_axis(x, np.asarray(indices), 1), values)


def test_only_a_gpu_makes_a_shortlist():
    traced = truncate.trace(jnp.ones((len(ROWS), 3, 100)), SAMPLING, EVERYWHERE)
    sorts = {each: "top_k" in traced.lower(lowering_platforms=(each,)).as_text() for each in ("cpu", "cuda")}
    assert sorts == {"cpu": False, "cuda": True}
