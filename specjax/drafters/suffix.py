"""Suffix decoding (arXiv:2411.04975): drafts what most often followed the last tokens, in this request and in
earlier outputs.

The paper walks counted suffix trees on the host. Here one scan on the device picks a few dozen occurrences, and
those vote.
"""

from dataclasses import replace
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.core.drafter import Drafter, Guesses
from specjax.core.part import Needs
from specjax.core.state import Params, Proposal, State
from specjax.drafters.output_cache import BLOCK, NO_TOKEN, OutputCache
from specjax.kv.capacity import Capacity
from specjax.utils.structs import part

SCANNED_MATCH = 8  # tokens compared at every position
MAX_MATCH = 64  # tokens compared at the occurrences that the scan picks
VOTED_DRAFTS = 3  # The later drafts follow the occurrence that won the vote on these.
# The odds that a match of n tokens goes on are about `ODDS_PER_TOKEN` n² / (n + doubt), in SmolLM2-360M's
# answers. A short match says less in another request's output than in the row's own text.
ODDS_PER_TOKEN, OWN_DOUBT, CACHED_DOUBT = 2.0, 6.0, 36.0
BEFORE_TEXT = -2  # It equals no token, nor `NO_TOKEN`.

Text: TypeAlias = Int[Array, "#batch size"]  # each row's own, or one for all


class Occurrences(NamedTuple):
    """Places in some text where a row's last tokens occurred."""

    matched: Int[Array, "batch places"]  # how many of those tokens, or 0 for no occurrence
    following: Int[Array, "batch places width"]
    odds: Float[Array, "batch places width"]  # that each following token is right, if those before it are


@part
class SuffixDrafter(Drafter):
    """Drafts by a vote among earlier occurrences of a row's last tokens, in which longer matches weigh more.

    It searches the row's own text and, in an engine, the outputs of earlier requests of the same scope.
    """

    description: ClassVar[str] = "suffix lookup"

    @property
    def needs(self) -> Needs:
        return Needs(output_cache=True)

    def init(self, params: Params, capacity: Capacity) -> OutputCache | None:
        return OutputCache.empty(capacity.output_cache_tokens) if capacity.output_cache_tokens else None

    def remember(self, state: State, row: Int[Array, ""]) -> State:
        return replace(state, drafter=state.drafter.with_output(state, row))

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        tokens, _, chances = self.look_up(state, width)
        return state, Proposal(tokens, (chances > 0).sum(1, dtype=jnp.int32), chances=chances)

    def look_up(self, state: State, width: int) -> Guesses:
        """Guesses the `width` tokens that follow each row's first `state.lengths`."""
        recent = tokens_before(state.tokens, state.lengths[:, None], BEFORE_TEXT)[:, 0]
        compared = max(width, VOTED_DRAFTS)
        found = [in_own_text(state, recent, compared)]
        if state.drafter is not None:
            found.append(in_output_cache(state, recent, compared))
        tokens, matched, chances = vote(jax.tree.map(lambda *each: jnp.concatenate(each, axis=1), *found))
        return Guesses(tokens[:, :width], matched, chances[:, :width])


def in_own_text(state: State, recent: Int[Array, "batch match"], width: int) -> Occurrences:
    tokens, lengths = state.tokens, state.lengths[:, None]
    padded = jnp.pad(tokens, ((0, 0), (BLOCK, -tokens.shape[1] % BLOCK)), constant_values=NO_TOKEN)
    ends = best_ends(padded, recent, jnp.arange(padded.shape[1] - BLOCK)[None] < lengths)
    # A copy that runs into the end of the text carries on with its own drafts.
    offsets = jnp.arange(width, dtype=jnp.int32)[None, None] % (lengths - ends).clip(1)[..., None]
    return occurrences(tokens, ends, recent, offsets, OWN_DOUBT)


def in_output_cache(state: State, recent: Int[Array, "batch match"], width: int) -> Occurrences:
    """Another scope's output may lie next to an occurrence, but matches and votes end at `NO_TOKEN`."""
    tokens, visible = state.drafter.tokens.reshape(1, -1), state.drafter.visible(state.scopes)
    ends = best_ends(tokens, recent, visible[:, 1:].repeat(BLOCK, axis=1))
    offsets = jnp.arange(width, dtype=jnp.int32)[None, None]
    return occurrences(tokens, jnp.where(ends > 0, ends + BLOCK, 0), recent, offsets, CACHED_DOUBT)


def best_ends(
    text: Text, recent: Int[Array, "batch match"], allowed: Bool[Array, "batch positions"]
) -> Int[Array, "batch block"]:
    """For each place in a block, returns where the longest and then latest match of `recent` ends, or 0.

    Positions count from the text's second block. A maximum over blocks is one pass of vector instructions,
    where picking the best positions overall would take a sort.
    """
    batch, size = allowed.shape
    matching, ranks = allowed, jnp.arange(size, dtype=jnp.int32)[None]
    for back in range(1, SCANNED_MATCH + 1):
        matching &= text[:, BLOCK - back : -back] == recent[:, -back, None]
        ranks += jnp.where(matching, size, 0)
    best = ranks.reshape(batch, -1, BLOCK).max(1)
    return jnp.where(best >= size, best % size, 0)


def occurrences(
    text: Text,
    ends: Int[Array, "batch places"],
    recent: Int[Array, "batch match"],
    offsets: Int[Array, "#batch #places width"],
    doubt: float,
) -> Occurrences:
    """Measures the matches that end at these positions, and reads what lies at `offsets` from their ends."""
    differs = tokens_before(text, ends, NO_TOKEN) != recent[:, None]
    matched = jnp.where(differs, jnp.arange(MAX_MATCH, dtype=jnp.int32)[None, None, ::-1], MAX_MATCH).min(-1)
    following = tokens_at(text, ends[..., None] + offsets)
    # Each guess that is right makes the next one's match longer.
    lengths = (matched[..., None] + jnp.arange(offsets.shape[2], dtype=jnp.int32)[None, None]).astype(
        jnp.float32
    )
    odds = ODDS_PER_TOKEN * lengths**2 / (lengths + doubt)
    return Occurrences(
        matched, following, jnp.where((matched > 0)[..., None] & (following != NO_TOKEN), odds, 0.0)
    )


def vote(found: Occurrences) -> Guesses:
    """Follows the occurrence with whose next tokens the others agree most.

    A guess's chance is the weight in its favour, over that of all the occurrences that have agreed so far and a
    weight of 1 for a token that none of them has.
    """
    matched, following, weights = found
    rows, places = jnp.arange(len(matched)), jnp.arange(following.shape[2], dtype=jnp.int32)[None, None]
    agree, support = (matched > 0)[..., None], jnp.float32(0)
    for place in range(VOTED_DRAFTS):
        tokens = following[..., place]
        agree &= (tokens[:, :, None] == tokens[:, None]) & (tokens != NO_TOKEN)[:, None]
        support += jnp.where(agree, weights[:, None, :, 0], 0.0)
    winner = (support.sum(-1) + weights[..., 0] / 64).argmax(1)  # The longest match breaks a tie.
    guesses = following[rows, winner]

    differs = (following != guesses[:, None]) | (following == NO_TOKEN)
    agreed = jnp.where(differs, places, places.size).min(-1, keepdims=True)
    in_favour, voting = (jnp.where(each, weights, 0.0).sum(1) for each in (places < agreed, places <= agreed))
    matched = jnp.where(in_favour[:, 0] > 0, matched[rows, winner], 0)
    return Guesses(jnp.where(in_favour > 0, guesses, 0), matched, in_favour / (voting + 1))


def tokens_before(
    text: Text, ends: Int[Array, "batch places"], padding: int
) -> Int[Array, "batch places match"]:
    positions = ends[..., None] + jnp.arange(-MAX_MATCH, 0, dtype=jnp.int32)[None, None]
    return jnp.where(positions < 0, padding, tokens_at(text, positions))


def tokens_at(text: Text, positions: Int[Array, "batch places width"]) -> Int[Array, "batch places width"]:
    return jnp.take_along_axis(text[:, None], positions, axis=2, mode="clip")
