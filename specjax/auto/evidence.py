"""How often each source's drafts have been accepted: for each request, and over all of them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# Against a request's own counts, the rate of all requests weighs this many drafts more than the drafter's prior.
OWN_WEIGHT = 10.0
LOOKUP_WEIGHT = 4.0  # hits, and as many misses
# Evidence fades with each round, so that a drafter which was dropped is tried again.
OWN_FADE, SHARED_FADE = 1 - 1 / 50, 1 - 1 / 1000
MOST_SHARED = 200.0  # drafts


class Tally(NamedTuple):
    accepted: Float[Array, "rows sources"]
    tried: Float[Array, "rows sources"]

    @classmethod
    def none(cls, rows: int, sources: int) -> "Tally":
        return cls(jnp.zeros((rows, sources), jnp.float32), jnp.zeros((rows, sources), jnp.float32))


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
        self, looked_up: Float[Array, "batch width"], priors: Sequence[tuple[int, int]]
    ) -> Float[Array, "batch sources width"]:
        """Returns the chance that each draft is accepted, if those before it are.

        `looked_up` are lookup's own estimates, and `priors` the other drafters' `usual_acceptance`.
        """
        (accepted, tried), prior = self.own, Tally(*jnp.array(priors, jnp.float32).reshape(-1, 2).T[:, None])
        usual = (self.shared.accepted + prior.accepted) / (self.shared.tried + prior.tried)
        weight = OWN_WEIGHT + prior.tried
        rates = (accepted[:, 1:] + weight * usual) / (tried[:, 1:] + weight)
        # Lookup's odds are scaled by how its hits and its misses have compared with those that it expected.
        hits = (accepted[:, 0] + LOOKUP_WEIGHT) / (self.expected + LOOKUP_WEIGHT)
        misses = (tried[:, 0] - accepted[:, 0] + LOOKUP_WEIGHT) / (tried[:, 0] - self.expected + LOOKUP_WEIGHT)
        right, wrong = looked_up * hits[:, None], (1 - looked_up) * misses[:, None]
        drafters = rates[..., None].repeat(looked_up.shape[1], axis=2)
        return jnp.concatenate([(right / (right + wrong))[:, None], drafters], axis=1)

    def after(
        self,
        looked_up: Float[Array, "batch width"],
        accepted: Bool[Array, "batch sources width"],
        tried: Bool[Array, "batch sources width"],
    ) -> "Evidence":
        new = Tally(accepted.sum(-1, dtype=jnp.float32), tried.sum(-1, dtype=jnp.float32))
        fade = jnp.minimum(SHARED_FADE, MOST_SHARED / self.shared.tried.clip(1))
        return Evidence(
            jax.tree.map(lambda old, more: OWN_FADE * old + more, self.own, new),
            OWN_FADE * self.expected + jnp.where(tried[:, 0], looked_up, 0.0).sum(-1),
            jax.tree.map(lambda old, more: fade * old + more[:, 1:].sum(0, keepdims=True), self.shared, new),
        )
