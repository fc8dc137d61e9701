"""Drafts that a model draws one at a time. They follow each row's committed tokens in the state."""

import math
import numbers
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from specjax.core.state import Params, Proposal, State
from specjax.sampling.filters import sample
from specjax.sampling.keys import Use, round_keys
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.tokens import read_tokens, write_tokens


class Drafts(NamedTuple):
    counts: Int[Array, " batch"]
    probs: Float[Array, "batch width vocabulary"]
    entropies: Float[Array, "batch width"]
    confidence: Float[Array, " batch"]  # the product of the model's top probabilities
    kv_bytes_read: Float[Array, " batch"]

    @classmethod
    def of(cls, counts: Int[Array, " batch"], probs: Float[Array, "batch width vocabulary"]) -> "Drafts":
        zeros = jnp.zeros(probs.shape[:2], jnp.float32)
        return cls(
            counts, probs, zeros, jnp.ones(len(counts), jnp.float32), jnp.zeros(len(counts), jnp.float32)
        )

    @classmethod
    def none(cls, params: Params, batch: int, width: int) -> "Drafts":
        probs = jnp.zeros((batch, width, params.target.config.vocab_size), jnp.float32)
        return cls.of(jnp.zeros(batch, jnp.int32), probs)

    @classmethod
    def for_round(cls, params: Params, state: State, wanted: Int[Array, " batch"], width: int) -> "Drafts":
        """Like `none`, but `probs` are undefined in the rows that want no drafts, which then cost nothing."""
        # Depending on the state keeps XLA from making the array before the round, and copying it.
        live = (wanted > 0) & (state.lengths > 0)
        probs = params.target.backend.zeros(live, (width, params.target.config.vocab_size))
        return cls.of(jnp.zeros_like(wanted), probs)

    def charged(self, kv_bytes: Float[Array, " batch"]) -> "Drafts":
        """Adds `kv_bytes` to the count of KV bytes that were read to make these drafts."""
        return self._replace(kv_bytes_read=self.kv_bytes_read + kv_bytes)

    def proposal(self, state: State) -> Proposal:
        tokens = read_tokens(state.tokens, state.lengths, self.probs.shape[1])
        return Proposal(
            tokens, self.counts, self.probs, kv_bytes_read=self.kv_bytes_read, entropies=self.entropies
        )


def draw_draft(
    state: State,
    drafts: Drafts,
    logits: Float[Array, "batch 1 vocabulary"],
    drawing: Bool[Array, " batch"],
    keys: Key[Array, " batch"],
) -> tuple[State, Drafts]:
    """Adds one draft to each `drawing` row, under the request's own sampling settings."""
    ends, made = state.lengths + drafts.counts, drawing.astype(jnp.int32)
    scores = state.penalized(logits, ends)[:, 0]
    token, distribution = sample(scores, state.sampling, keys)
    top, entropy = certainty(scores)
    place = jnp.arange(len(ends)), jnp.where(drawing, drafts.counts, drafts.probs.shape[1])
    return replace(state, tokens=write_tokens(state.tokens, ends, token[:, None], made)), drafts._replace(
        counts=drafts.counts + made,
        probs=drafts.probs.at[place].set(distribution, mode="drop"),
        entropies=drafts.entropies.at[place].set(entropy, mode="drop"),
        confidence=drafts.confidence * jnp.where(drawing, top, 1.0),
    )


def certainty(
    logits: Float[Array, "batch vocabulary"],
) -> tuple[Float[Array, " batch"], Float[Array, " batch"]]:
    """Returns the softmax's top probability and its entropy, without a logarithm for each token.

    Logits that give no distribution count as wholly unsure, so they spoil no schedule's running means.
    """
    highest = logits.max(-1)
    weights = jnp.exp(logits - highest[:, None])
    total = weights.sum(-1)
    entropy = jnp.log(total) + highest - (weights * logits.clip(-1e30)).sum(-1) / total  # Banned ones are -inf.
    lost = jnp.isnan(entropy)
    return jnp.where(lost, 0.0, 1 / total), jnp.where(lost, math.log(logits.shape[-1]), entropy)


def check_confidence(threshold: float | None) -> None:
    if not (threshold is None or (isinstance(threshold, numbers.Real) and 0 <= threshold <= 1)):
        raise SpecjaxError(f"min_confidence must be from 0 to 1, or None, not {quoted(threshold)}")


def draft_keys(
    state: State, lengths: Int[Array, " batch"], index: Int[Array, " batch"]
) -> Key[Array, " batch"]:
    """Returns the random keys for draft `index` of the round that starts at `lengths`.

    A coupled row gets the key that the target will use at that position.
    """
    own = round_keys(state.sampling, lengths, index + Use.DRAFT.value)
    return jnp.where(state.sampling.coupled, round_keys(state.sampling, lengths + index, Use.NEXT), own)
