"""Times `generate`'s prefill apart from its decoding."""

import functools

import jax
import numpy as np

import specjax
from scripts.common.timing import seconds

generate = jax.jit(specjax.generate, static_argnames="max_tokens")


def time_phases(
    model: specjax.Model, sampling: specjax.Sampling, length: int, tokens: int, seed: int
) -> tuple[float, float]:
    """Returns the seconds of prefill for a random prompt of that length, and of decoding `tokens` after it."""
    prompt = np.random.default_rng(seed).integers(model.config.vocab_size, size=(1, length))
    run = functools.partial(generate, specjax.Decoder(), specjax.Params(model), prompt, sampling=sampling)
    prefill = seconds(lambda: jax.block_until_ready(run(max_tokens=1)))
    return prefill, seconds(lambda: jax.block_until_ready(run(max_tokens=1 + tokens))) - prefill
