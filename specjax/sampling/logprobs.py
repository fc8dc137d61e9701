"""The target's own log-probabilities, before any bias, penalty, temperature or filter."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.sampling.filters import Scores, top_token

MOST_LOGPROBS = 20  # alternatives at one position


class Logprobs(NamedTuple):
    own: Float[Array, "batch width"]
    top_tokens: Int[Array, "batch width most"]
    top: Float[Array, "batch width most"]

    @classmethod
    def none(cls, batch: int, width: int) -> "Logprobs":
        top = jnp.zeros((batch, width, MOST_LOGPROBS), jnp.float32)
        return cls(top[..., 0], top.astype(jnp.int32), top)


def score(logits: Scores, tokens: Int[Array, "batch width"], alternatives: Int[Array, ""]) -> Logprobs:
    """Returns the log-probabilities of `tokens`, and of the likeliest `alternatives` tokens at each position.

    If `alternatives` is negative, nothing is computed.
    """
    none = Logprobs.none(*tokens.shape)

    def take_best(rank: Int[Array, ""], carry: tuple[Scores, Logprobs]) -> tuple[Scores, Logprobs]:
        rest, (own, top_tokens, top) = carry
        best = top_token(rest)
        found = Logprobs(own, top_tokens.at[..., rank].set(best), top.at[..., rank].set(rest.max(-1)))
        return jnp.where(jax.nn.one_hot(best, rest.shape[-1], dtype=jnp.bool_), -jnp.inf, rest), found

    def scored() -> Logprobs:
        everything = jax.nn.log_softmax(logits)
        own = jnp.take_along_axis(everything, tokens[..., None], axis=-1)[..., 0]
        # A few passes over the vocabulary, where `top_k` would sort it on some devices.
        return lax.fori_loop(0, alternatives, take_best, (everything, none._replace(own=own)))[1]

    return lax.cond(alternatives >= 0, scored, lambda: none)
