"""How many tokens a sparse pass may read, and which."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.utils.fields import check_fields, option
from specjax.utils.structs import part
from specjax_kernels import Backend

SINKS = 4
LEAST_TOKENS = 4


@part
class Budgeted:
    """A part that attends to only some of the context.

    It reads `tokens` of the context or a `share` of it, whichever is more, and the tokens of the current round.
    """

    tokens: int = option(256, LEAST_TOKENS, 2**24)
    share: float = option(0.1, 0, 1)

    def __post_init__(self) -> None:
        check_fields(self)

    def budget(self, lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
        share = (self.share * lengths.astype(jnp.float32)).astype(jnp.int32)
        return share.clip(self.tokens).clip(max=lengths)

    def largest_budget(self, context: int) -> int:
        return min(context, max(self.tokens, math.ceil(self.share * context)))


def sinks(budget: Int[Array, " batch"]) -> Int[Array, " batch"]:
    """Returns the number of attention sinks: the first tokens, to which most heads attend strongly.

    A tiny budget gets fewer, which leaves room for other tokens.
    """
    return (budget // 4).clip(max=SINKS)


def always_read(
    budget: Int[Array, " batch"], cached: Int[Array, " batch"], recent: int, context: int
) -> Bool[Array, "batch context"]:
    """Marks the tokens that are always read: the sinks, the `recent` tokens, and all that the round adds."""
    positions, first_recent = jnp.arange(context)[None], cached - (budget // 2).clip(max=recent)
    return (positions < sinks(budget)[:, None]) | (positions >= first_recent[:, None])


def best_positions(
    backend: Backend,
    scores: Float[Array, "batch context"],
    pinned: Bool[Array, "batch context"],
    ends: Int[Array, " batch"],
    counts: Int[Array, " batch"],
    size: int,
) -> Int[Array, "batch size"]:
    """Selects `counts` positions before each row's end, padded with -1.

    The pinned positions come first, and then those with the best scores.
    """
    scores = jnp.where(scores > 0, scores, 0.0)  # A draft's NaN would outrank the pinned ones.
    return backend.top_positions(jnp.where(pinned, jnp.inf, scores), ends, counts, size)
