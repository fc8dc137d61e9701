"""How often each kind of draft has been accepted: for each request, and over all of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# A looked-up draft's kind follows from the length of its match: 1, 2, 3, 4-5, 6-7, 8-11, or more.
KIND_OF_MATCH = (0, 0, 1, 2, 3, 3, 4, 4, 5, 5, 5, 5, 6)
LOOKUP_PRIORS = (0.15, 0.35, 0.5, 0.6, 0.75, 0.85, 0.95)
DRAFTER_PRIOR = 0.7
PRIOR_WEIGHT = 6.0  # in drafts
# Evidence fades with each round, so that a drafter which was dropped is tried again.
OWN_FADE, SHARED_FADE = 1 - 1 / 50, 1 - 1 / 1000
MOST_SHARED = 200.0  # drafts


class Tally(NamedTuple):
    accepted: Float[Array, "rows kinds"]
    tried: Float[Array, "rows kinds"]

    def rates(self, prior: Float[Array, "1 kinds"]) -> Float[Array, "rows kinds"]:
        return (self.accepted + PRIOR_WEIGHT * prior) / (self.tried + PRIOR_WEIGHT)


class Evidence(NamedTuple):
    """Counts of tried and accepted drafts, by kind of draft.

    Lookup has a kind for each range of match lengths, and each other drafter has one kind.
    """

    own: Tally
    shared: Tally  # a new request starts from this

    @classmethod
    def none(cls, batch: int, drafters: int) -> "Evidence":
        shapes = ((rows, len(LOOKUP_PRIORS) + drafters) for rows in (batch, 1))
        return cls(*(Tally(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32)) for shape in shapes))

    def forget(self, rows: Int[Array, " rows"]) -> "Evidence":
        return self._replace(own=jax.tree.map(lambda counts: counts.at[rows].set(0), self.own))

    def kinds(self, matched: Int[Array, " batch"], width: int) -> Int[Array, "batch sources width"]:
        """Returns the kind of each source's draft at each position.

        Each looked-up draft that is accepted makes the next one's match longer.
        """
        lengths = matched[:, None] + jnp.arange(width)[None]
        looked_up = jnp.take(jnp.array(KIND_OF_MATCH), lengths, mode="clip")
        others = range(len(LOOKUP_PRIORS), self.own.tried.shape[1])
        return jnp.stack([looked_up, *(jnp.full_like(looked_up, kind) for kind in others)], axis=1)

    def chances(self, kinds: Int[Array, "batch sources width"]) -> Float[Array, "batch sources width"]:
        """Returns the chance that each draft is accepted, if those before it are."""
        priors = [*LOOKUP_PRIORS, *[DRAFTER_PRIOR] * (kinds.shape[1] - 1)]
        return jax.vmap(jnp.take)(self.own.rates(self.shared.rates(jnp.array([priors], jnp.float32))), kinds)

    def after(
        self,
        kinds: Int[Array, "batch sources width"],
        accepted: Bool[Array, "batch sources width"],
        tried: Bool[Array, "batch sources width"],
    ) -> "Evidence":
        of_kind = jax.nn.one_hot(kinds, self.own.tried.shape[1], dtype=jnp.float32)
        new = Tally(*(jnp.where(each[..., None], of_kind, 0.0).sum((1, 2)) for each in (accepted, tried)))
        fade = jnp.minimum(SHARED_FADE, MOST_SHARED / self.shared.tried.clip(1))
        return Evidence(
            jax.tree.map(lambda old, more: OWN_FADE * old + more, self.own, new),
            jax.tree.map(lambda old, more: fade * old + more.sum(0, keepdims=True), self.shared, new),
        )
