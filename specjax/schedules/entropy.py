"""SparseSpec-L's length rule (arXiv:2607.27735)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from specjax.core.state import MAX_DRAFTS, Info, Proposal
from specjax.schedules.adaptive import AdaptiveLength
from specjax.utils.fields import option
from specjax.utils.structs import part

DECAY = 0.9
FIRST_BIAS = 2.2  # a chance of 0.9
BIAS_STEP = 0.2


class Beliefs(NamedTuple):
    accepted: Float[Array, "batch 1"]  # the running entropy of accepted drafts, in nats
    rejected: Float[Array, "batch 1"]
    bias: Float[Array, "batch 1"]
    chances: Float[Array, "batch max_drafts"]

    def chance(self, entropies: Float[Array, "batch drafts"]) -> Float[Array, "batch drafts"]:
        return jax.nn.sigmoid(abs(entropies - self.rejected) - abs(entropies - self.accepted) + self.bias)


@part
class EntropyLength(AdaptiveLength):
    """Estimates acceptance from the entropies of the last round's drafts.

    A draft counts as likely if its entropy is nearer to the mean of accepted drafts than to that of rejected
    ones.

    Those distances alone cannot give a high chance, so `fit_bias` adds a logit that tracks the real rate.
    """

    max_drafts: int = option(20, 1, MAX_DRAFTS)
    _: dataclasses.KW_ONLY
    fit_bias: bool = True

    def prior(self, batch: int) -> Beliefs:
        ones = jnp.ones((batch, 1), jnp.float32)
        bias = ones * (FIRST_BIAS if self.fit_bias else 0.0)
        return Beliefs(ones, ones, bias, jax.nn.sigmoid(ones * FIRST_BIAS).repeat(self.max_drafts, axis=1))

    def updated(self, beliefs: Beliefs, proposal: Proposal, info: Info) -> Beliefs:
        places = jnp.arange(self.max_drafts)[None]
        entropies = jnp.zeros_like(beliefs.chances)  # A drafter that gives none is judged by the bias alone.
        if proposal.entropies is not None:
            entropies = jnp.take(proposal.entropies, places[0], axis=1, mode="clip")
        drafted, accepted = places < info.drafted[:, None], places < info.accepted[:, None]
        rejected = drafted & (places == info.accepted[:, None])  # Later drafts were never tried.

        # Against the chances that planned this round, since those are what the bias has to get right.
        errors = jnp.where(accepted | rejected, accepted.astype(jnp.float32) - beliefs.chances, 0.0)
        beliefs = beliefs._replace(
            accepted=running_mean(beliefs.accepted, entropies, accepted),
            rejected=running_mean(beliefs.rejected, entropies, rejected),
            bias=beliefs.bias + self.fit_bias * BIAS_STEP * errors.sum(1, keepdims=True),
        )
        chances = beliefs.chance(entropies)
        return beliefs._replace(chances=jnp.where(drafted, chances, mean(chances, drafted)))

    def chances(self, beliefs: Beliefs) -> Float[Array, "batch max_drafts"]:
        return beliefs.chances


def mean(values: Float[Array, "batch drafts"], counted: Bool[Array, "batch drafts"]) -> Float[Array, "batch 1"]:
    count = counted.sum(1, keepdims=True, dtype=jnp.float32)
    return jnp.where(counted, values, 0.0).sum(1, keepdims=True) / count.clip(1)


def running_mean(
    old: Float[Array, "batch 1"], values: Float[Array, "batch drafts"], counted: Bool[Array, "batch drafts"]
) -> Float[Array, "batch 1"]:
    kept = DECAY ** counted.sum(1, keepdims=True, dtype=jnp.float32)
    return kept * old + (1 - kept) * mean(values, counted)
