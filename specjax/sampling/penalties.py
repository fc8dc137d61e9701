"""Logit biases and penalties. Drafters and the verifier apply the same ones."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.sampling.filters import Scores
from specjax.sampling.settings import RowSampling
from specjax.utils.tokens import read_tokens


def penalize(
    logits: Scores,
    sampling: RowSampling,
    tokens: Int[Array, "batch context"],
    prompt_lengths: Int[Array, " batch"],
    starts: Int[Array, " batch"],
) -> Scores:
    """Applies biases and penalties to the logits for the positions from `starts` on.

    Each position is penalised for all the tokens before it.
    """
    _, width, vocabulary = logits.shape
    repetition, presence, frequency = (
        each[:, None, None]
        for each in (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
    )

    def totals(tokens: Int[Array, "batch some"], values: Array) -> Float[Array, "batch 1 vocabulary"]:
        zeros = jnp.zeros(vocabulary, jnp.float32)
        return jax.vmap(lambda ids, each: zeros.at[ids].add(each))(tokens, values.astype(jnp.float32))[:, None]

    def penalized() -> Scores:
        places = jnp.arange(tokens.shape[1])[None]
        is_prompt = places < prompt_lengths[:, None]
        drafts = jax.nn.one_hot(read_tokens(tokens, starts, width), vocabulary, dtype=jnp.float32)
        in_output = totals(tokens, ~is_prompt & (places < starts[:, None])) + drafts.cumsum(1) - drafts
        seen = totals(tokens, is_prompt) + in_output > 0
        biased = logits + totals(sampling.biased_tokens, sampling.biases)
        lowered = jnp.where(seen, jnp.where(biased > 0, biased / repetition, biased * repetition), biased)
        return lowered - frequency * in_output - presence * in_output.clip(max=1)

    return lax.cond(sampling.has_penalties, penalized, lambda: logits)


def without_early_stops(
    logits: Scores, sampling: RowSampling, eos_ids: Sequence[int], written: Int[Array, " batch"]
) -> Scores:
    """Bans the tokens that end a row, before `min_tokens`. The first logits follow `written` tokens."""
    batch, width, vocabulary = logits.shape
    early = written[:, None] + jnp.arange(width)[None] < sampling.min_tokens[:, None]
    stops = jnp.concatenate([sampling.stop_token_ids, jnp.tile(jnp.array(eos_ids, jnp.int32), (batch, 1))], 1)
    banned = jnp.where(early[..., None] & (stops >= 0)[:, None], stops[:, None], vocabulary)
    rows, places = jnp.indices((batch, width, 1))[:2]
    return logits.at[rows, places, banned].set(-jnp.inf, mode="drop")
