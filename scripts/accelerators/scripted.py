"""Scripted acceptance: drafters and the target do their real work, and a die decides which drafts are kept."""

from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from scripts.accelerators.methods import expected_tokens
from specjax import Decoder, Info, Params, State
from specjax.core.commit import commit
from specjax.core.state import Proposal
from specjax.engine.programs import trace_program
from specjax.sampling.filters import Scores
from specjax.utils.structs import part

CERTAIN = 1e30  # a logit


@part
class Scripted(Decoder):
    """A decoder with its script, which is thereby part of the key to each of JAX's cached traces."""

    rates: tuple[float, ...] = (0.0,)  # one, or one for each source of `auto`
    alphabet: int = 2  # The target's own tokens are random ones below this.

    @classmethod
    def of(cls, decoder: Decoder, rates: tuple[float, ...], alphabet: int) -> "Scripted":
        return cls(**vars(decoder), rates=rates, alphabet=alphabet)

    def choices(self, state: State, proposal: Proposal) -> Int[Array, "batch drafts+1"]:
        """Returns the token that the target is to choose in each place: the draft, or else another."""
        drafts = jnp.pad(proposal.tokens, ((0, 0), (0, 1)))
        sources = state.drafter.sources[:, None] if len(self.rates) > 1 else 0

        def throw(row: Array, length: Array) -> Array:
            key = jax.random.fold_in(jax.random.key(row), length)
            return jax.random.uniform(key, (2, drafts.shape[1]), jnp.float32)

        dice = jax.vmap(throw, out_axes=1)(jnp.arange(len(drafts)), state.lengths)
        is_offered = jnp.arange(drafts.shape[1])[None] < proposal.counts[:, None]
        others = (drafts + 1 + (dice[1] * (self.alphabet - 1)).astype(jnp.int32)) % self.alphabet
        return jnp.where(is_offered & (dice[0] < jnp.array(self.rates, jnp.float32)[sources]), drafts, others)

    def trace_burst(self, params: Params, state: State) -> jax.stages.Traced:
        """Traces the engine's burst, with one logit raised in each place before the acceptance rule sees it."""

        def scripted(params: Params, state: State, logits: Scores, proposal: Proposal, *rest: Any) -> Any:
            rows, places = jnp.indices(logits.shape[:2])
            logits = logits.at[rows, places, self.choices(state, proposal)].set(CERTAIN)
            return commit(params, state, logits, proposal, *rest)

        # The decoder has no hook for this, since no part may change what the target accepts.
        with mock.patch("specjax.core.step.commit", scripted):
            return trace_program("burst", self, params, state, chunk=0)

    def expected_tokens(self, info: Info) -> float:
        """Returns what a round's drafts give on average, which a short run's own count only comes near."""
        sources = info.schedule.sources if len(self.rates) > 1 else 0
        return float(expected_tokens(np.array(self.rates)[sources], info.drafted)[info.emitted > 0].sum())
