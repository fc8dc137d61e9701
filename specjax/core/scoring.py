"""The log-probabilities of a prompt's own tokens, from the hidden states that prefill has left."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.models.transformer import Model, unembed
from specjax.sampling.logprobs import Logprobs, score

TOKENS_AT_ONCE = 64  # A whole pass's logits would take gigabytes.


def score_prompt(
    model: Model, hidden: Float[Array, "tokens hidden"], labels: Int[Array, " tokens"], alternatives: Array
) -> tuple[Logprobs, Int[Array, " tokens"]]:
    """Returns the log-probability and the rank, from 1, of each label. Those under 0 are skipped."""
    size = min(TOKENS_AT_ONCE, len(labels))
    padding = -len(labels) % size

    def scored(x: Array, labels: Array) -> tuple[Logprobs, Array]:
        logits, ids = unembed(model, x, labels >= 0)[None], labels.clip(0)[None]
        higher = logits > jnp.take_along_axis(logits, ids[..., None], axis=-1)
        return score(logits, ids, alternatives), 1 + higher.sum(-1, dtype=jnp.int32)

    def one_piece(piece: tuple[Array, Array]) -> tuple[Logprobs, Array]:
        nothing = Logprobs.none(1, size), jnp.zeros((1, size), jnp.int32)
        return lax.cond((piece[1] >= 0).any(), lambda: scored(*piece), lambda: nothing)

    pieces = (
        jnp.pad(hidden, ((0, padding), (0, 0))).reshape(-1, size, hidden.shape[1]),
        jnp.pad(labels, (0, padding), constant_values=-1).reshape(-1, size),
    )
    return jax.tree.map(lambda each: lax.collapse(each, 0, 3)[: len(labels)], lax.map(one_piece, pieces))
