"""The interface of a drafter."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.costs import Work
from specjax.core.part import Observer
from specjax.core.state import Params, Proposal, State
from specjax.kv.capacity import Compression, OnDevice


class PagedCache(NamedTuple):
    """Describes a drafter's own KV, which grows with a request. It lies in `state.page_tables.drafter`."""

    entry_bytes: int  # on each device
    compression: Compression = Compression()
    # All that the entries depend on besides the tokens. If given, a prompt cache stores the slot's `PagedKV`.
    weights: Any = None


class Acceptance(NamedTuple):
    """What a schedule assumes of a drafter before it has counted any of its drafts."""

    first: float  # the chance of a round's first draft
    later: float  # that of each later one, if those before it are accepted
    weight: int  # the number of drafts that this belief is worth


class Drafter(Observer):
    """Guesses the next tokens. A bad guess costs time, never correctness.

    Subclass it as a frozen dataclass. Only `propose` is required.
    """

    description: ClassVar[str] = "the drafter"
    usual_acceptance: ClassVar[Acceptance] = Acceptance(0.7, 0.7, weight=6)

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        """Drafts up to `wanted` tokens for each row, in an array that is `width` wide."""
        raise NotImplementedError

    def forget(self, state: State, positions: Int[Array, " batch"]) -> State:
        """Drops what depends on its drafts from these positions on, which the caller has replaced."""
        return state

    def remember(self, state: State, row: Int[Array, ""]) -> State:
        """Receives a row whose request has ended. An engine calls it if `needs.output_cache` is set.

        What it keeps may guide only the drafts of rows that have the same `state.scopes`.
        """
        return state

    def paged_cache(self, params: Params) -> PagedCache | None:
        """Describes the drafter's own paged KV, if it has any.

        Whatever else `init` returns is counted as a fixed amount of memory for each row.
        """
        return None

    def on_device(self, params: Params) -> OnDevice:
        """Describes the target's KV that it reads, which a store that streams history keeps on the device."""
        return OnDevice()

    def cached(self, params: Params, state: State) -> Int[Array, " batch"]:
        """Returns how many of each row's committed tokens another request could reuse from its pages."""
        return state.cached

    # The rest is for schedules that weigh what drafts cost against the tokens that they expect.
    @property
    def can_pause(self) -> bool:
        """Whether the drafter still works after rounds in which it was not asked to draft."""
        return True

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        """Returns the work for each draft, and the work that is done once in a round."""
        return Work(), Work()

    def backlog(self, params: Params, state: State) -> Float[Array, " batch"]:
        """Returns how many tokens the drafter must read before it can draft, or infinity where it never can."""
        return jnp.zeros(len(state.tokens), jnp.float32)

    def catching_up_work(self, params: Params, backlog: Float[Array, " batch"]) -> Work:
        """Returns the work that a short backlog adds to a round."""
        return Work()


class Guesses(NamedTuple):
    """What a search of earlier text found for each row."""

    tokens: Int[Array, "batch width"]
    matched: Int[Array, " batch"]  # the length of the match that they followed, or 0 for none
    chances: Float[Array, "batch width"]  # that each is right if those before it are; 0 past the last guess
