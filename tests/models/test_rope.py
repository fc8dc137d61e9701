"""Properties of RoPE. The recorded logits of the tiny checkpoints compare it with Transformers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.models.rope import (
    DynamicScaling,
    LinearScaling,
    Llama3Scaling,
    Rope,
    YarnScaling,
    rotate,
    rotation,
)

PLAIN = Rope(theta=10000.0)
LINEAR = Rope(10000.0, LinearScaling(4.0, 2048))
LLAMA3 = Rope(10000.0, Llama3Scaling(4.0, 2048, low_freq_factor=1.0, high_freq_factor=4.0))
YARN = Rope(10000.0, YarnScaling(4.0, 2048, attention_factor=1.25))
DYNAMIC = Rope(10000.0, DynamicScaling(2.5, 2048))

jitted_rotation = jax.jit(rotation, static_argnums=(0, 1))


def rotated(rope, vector, positions):
    """`vector` as it is at each of `positions`."""
    x = jnp.broadcast_to(vector, (1, len(positions), 1, len(vector)))
    return np.asarray(
        rotate(x, *rotation(rope, len(vector), jnp.array([positions]), jnp.array([[8192]])))[0, :, 0]
    )


def test_a_channel_turns_towards_its_partner_in_the_other_half():
    [result] = rotated(PLAIN, np.array([1.0, 1.0, 0.0, 0.0]), [3])
    np.testing.assert_allclose(result, [math.cos(3), math.cos(0.03), math.sin(3), math.sin(0.03)], atol=1e-6)


@pytest.mark.parametrize("rope", [PLAIN, LINEAR, LLAMA3, YARN, DYNAMIC])
def test_scores_depend_on_distance_alone(rope):
    query, key = np.random.default_rng(0).standard_normal((2, 32))
    scores = (rotated(rope, query, [7, 107, 8]) * rotated(rope, key, [2, 102, 2])).sum(-1)
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)
    assert scores[2] != pytest.approx(scores[0], abs=1e-2)


def test_linear_scaling_divides_positions():
    np.testing.assert_allclose(rotated(LINEAR, np.ones(32), [40]), rotated(PLAIN, np.ones(32), [10]))


@pytest.mark.parametrize("rope", [LLAMA3, YARN])
def test_blended_scalings_keep_fast_pairs_and_slow_the_slow_ones(rope):
    ratios = rope.frequencies(128) / PLAIN.frequencies(128)
    assert (ratios[0], ratios[-1]) == (1, 0.25)
    assert (np.diff(ratios) <= 0).all()
    assert ((ratios > 0.3) & (ratios < 0.9)).any()


def test_yarn_lengthens_vectors_by_its_attention_factor():
    np.testing.assert_allclose(np.linalg.norm(rotated(YARN, np.ones(16), [0, 999]), axis=-1), 5, rtol=1e-6)


def test_dynamic_scaling_takes_the_prompts_length_and_then_each_tokens_own():
    prompts, positions = np.array([9, 5000, 16384]), np.tile([1, 2048, 6000], (3, 1))
    lengths = np.array([[2048, 2049, 6001], [5000, 5000, 6001], [16384] * 3])
    bases = 10000.0 * (2.5 * lengths / 2048 - 1.5) ** (128 / 126)
    angles = positions[:, :, None] * bases[:, :, None] ** (-np.arange(0, 128, 2) / 128)
    cos, sin = jitted_rotation(DYNAMIC, 128, positions, prompts[:, None])
    errors = np.abs(np.asarray(cos) + 1j * np.asarray(sin) - np.exp(1j * angles))
    assert (errors < 1e-6 * angles + 1e-7).all()


def test_dynamic_scaling_changes_no_bit_up_to_the_original_length():
    prompts, positions = np.array([0, 1, 2048, 2049]), np.tile(np.arange(2048), (4, 1))
    ours, plain = (
        np.array(jitted_rotation(rope, 128, positions, prompts[:, None])) for rope in (DYNAMIC, PLAIN)
    )
    assert (ours == plain).all(axis=(0, 2, 3)).tolist() == [True, True, True, False]


@pytest.mark.rounding
def test_a_dynamic_rotation_has_the_same_bits_in_any_batch_and_width():
    prompts, positions = np.arange(13401, 14784, 200), np.tile(np.arange(14000, 14009), (7, 1))
    together = np.array(jitted_rotation(DYNAMIC, 128, positions, prompts[:, None]))
    for row in range(7):
        alone = jitted_rotation(DYNAMIC, 128, positions[[row], -1:], prompts[[row], None])
        np.testing.assert_array_equal(alone, together[:, [row], -1:])


@pytest.mark.parametrize("rope", [PLAIN, LINEAR, LLAMA3, YARN])
def test_other_scalings_do_not_read_the_prompts_length(rope):
    positions = np.array([[5, 4000]])
    np.testing.assert_array_equal(
        rotation(rope, 8, positions, None), rotation(rope, 8, positions, np.array([[8192]]))
    )


def test_bfloat16_stays_bfloat16_under_strict_promotion():
    x, positions = jnp.ones((2, 3, 4, 8), jnp.bfloat16), jnp.ones((2, 3), jnp.int32)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        cos, sin = jitted_rotation(YARN, 8, positions, positions[:, :1])
        result = rotate(x, cos, sin)
    assert (cos.shape, cos.dtype, result.shape, result.dtype) == ((2, 3, 4), jnp.float32, x.shape, x.dtype)
