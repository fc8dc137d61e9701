"""Prompt lookup: drafts what followed the last few tokens when they occurred before."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.drafter import Drafter
from specjax.core.state import Params, Proposal, State
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_fields
from specjax.utils.structs import part
from specjax.utils.tokens import read_tokens

MAX_MATCH = 32


@part
class NgramDrafter(Drafter):
    """Drafts the tokens that followed an earlier occurrence of the row's last tokens.

    It takes the longest match of `min_match` to `max_match` tokens, and of those the latest.
    """

    min_match: int = 2
    max_match: int = 4
    description: ClassVar[str] = "n-gram lookup"

    def __post_init__(self) -> None:
        check_fields(self)
        if not 1 <= self.min_match <= self.max_match <= MAX_MATCH:
            raise SpecjaxError(
                f"n-gram matches need 1 <= minimum <= maximum <= {MAX_MATCH}, "
                f"not {self.min_match} and {self.max_match}"
            )

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        drafts, matched = self.look_up(state, width)
        return state, Proposal(drafts, jnp.where(matched > 0, wanted, 0))

    def look_up(self, state: State, width: int) -> tuple[Int[Array, "batch width"], Int[Array, " batch"]]:
        """Returns the tokens that followed each row's match, and the match's length (0 for none)."""
        tokens, lengths = state.tokens, state.lengths
        context = tokens.shape[1]
        sources = jnp.arange(context, dtype=jnp.int32)[None]  # where a continuation would be copied from
        matching = sources < lengths[:, None]
        matched, padded = (
            jnp.zeros_like(tokens),
            jnp.pad(tokens, ((0, 0), (self.max_match, 0)), constant_values=-1),
        )
        recent = read_tokens(padded, lengths, self.max_match)
        for place in reversed(range(self.max_match)):
            matching &= padded[:, place : place + context] == recent[:, place, None]
            matched += matching.astype(jnp.int32)
        longest, source = jnp.divmod((matched * context + sources).max(-1), context)

        # A copy that runs into the end of the text carries on with its own drafts.
        period = (lengths - source).clip(1)
        drafts = jnp.take_along_axis(tokens, source[:, None] + jnp.arange(width)[None] % period[:, None], 1)
        return drafts, jnp.where(longest >= self.min_match, longest, 0)
