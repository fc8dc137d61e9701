"""How often each source's drafts have been accepted: for each request, and over all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.core.drafter import Acceptance

# Against a request's own counts, the rate of all requests weighs this many drafts more than a drafter's prior.
OWN_WEIGHT = 10.0
LOOKUP_WEIGHT = 4.0  # hits, and as many misses
# Evidence fades with each round, so that a drafter which was dropped is tried again.
OWN_FADE, SHARED_FADE = 1 - 1 / 50, 1 - 1 / 1000
MOST_SHARED = 200.0  # drafts


class Tally(NamedTuple):
    """Counts a round's first draft apart from its later ones."""

    accepted: Float[Array, "rows sources 2"]
    tried: Float[Array, "rows sources 2"]

    @classmethod
    def none(cls, rows: int, sources: int) -> "Tally":
        return cls(*(jnp.zeros((rows, sources, 2), jnp.float32) for _ in cls._fields))


class Evidence(NamedTuple):
    """Counts of tried and accepted drafts. Source 0 is lookup."""

    own: Tally
    expected: Float[Array, " batch"]  # how many of the tried guesses lookup itself expected to be right
    shared: Tally  # A new request starts from this. It leaves out lookup, whose counts follow from users' text.

    @classmethod
    def none(cls, batch: int, drafters: int) -> "Evidence":
        return cls(Tally.none(batch, 1 + drafters), jnp.zeros(batch, jnp.float32), Tally.none(1, drafters))

    def forget(self, rows: Int[Array, " rows"]) -> "Evidence":
        own, expected = jax.tree.map(lambda counts: counts.at[rows].set(0), (self.own, self.expected))
        return Evidence(own, expected, self.shared)

    def chances(
        self, looked_up: Float[Array, "batch width"], priors: Sequence[Acceptance]
    ) -> Float[Array, "batch sources width"]:
        """Returns the chance that each draft is accepted, if those before it are.

        `looked_up` are lookup's own estimates, and `priors` the other drafters' `usual_acceptance`.
        """
        rates, weights = (
            jnp.array([(each.first, each.later) for each in priors], jnp.float32).reshape(1, -1, 2),
            jnp.array([each.weight for each in priors], jnp.float32).reshape(1, -1, 1),
        )
        rates = (self.shared.accepted + weights * rates) / (self.shared.tried + weights)
        weights += OWN_WEIGHT
        rates = (self.own.accepted[:, 1:] + weights * rates) / (self.own.tried[:, 1:] + weights)
        by_place = rates[..., jnp.arange(looked_up.shape[1]).clip(max=1)]
        return jnp.concatenate([self._corrected(looked_up)[:, None], by_place], axis=1)

    def _corrected(self, looked_up: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        """Scales lookup's odds by how its hits and its misses have compared with those that it expected."""
        accepted, tried = (each[:, 0].sum(-1) for each in self.own)
        hits = (accepted + LOOKUP_WEIGHT) / (self.expected + LOOKUP_WEIGHT)
        misses = (tried - accepted + LOOKUP_WEIGHT) / (tried - self.expected + LOOKUP_WEIGHT)
        right, wrong = looked_up * hits[:, None], (1 - looked_up) * misses[:, None]
        return right / (right + wrong)

    def after(
        self,
        looked_up: Float[Array, "batch width"],
        accepted: Bool[Array, "batch sources width"],
        tried: Bool[Array, "batch sources width"],
    ) -> "Evidence":
        def counts(flags: Bool[Array, "batch sources width"]) -> Float[Array, "batch sources 2"]:
            return jnp.stack([each.sum(-1, dtype=jnp.float32) for each in jnp.split(flags, [1], -1)], axis=-1)

        new = Tally(counts(accepted), counts(tried))
        fade = jnp.minimum(SHARED_FADE, MOST_SHARED / self.shared.tried.clip(1))
        return Evidence(
            jax.tree.map(lambda old, more: OWN_FADE * old + more, self.own, new),
            OWN_FADE * self.expected + jnp.where(tried[:, 0], looked_up, 0.0).sum(-1),
            jax.tree.map(lambda old, more: fade * old + more[:, 1:].sum(0, keepdims=True), self.shared, new),
        )
