"""The interface of a drafter."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.core.costs import Work
from specjax.core.part import Observer
from specjax.core.state import Params, Proposal, State
from specjax.kv.capacity import Compression


class PagedCache(NamedTuple):
    """Describes a drafter's own KV, which grows with a request. It lies in `state.page_tables.drafter`."""

    entry_bytes: int  # on each device
    compression: Compression = Compression()


class Drafter(Observer):
    """Guesses the next tokens. A bad guess costs time, never correctness.

    Subclass it as a frozen dataclass. Only `propose` is required.
    """

    description: ClassVar[str] = "the drafter"

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        """Drafts up to `wanted` tokens for each row, in an array that is `width` wide."""
        raise NotImplementedError

    def forget(self, state: State, positions: Int[Array, " batch"]) -> State:
        """Learns that the caller has replaced its drafts from these positions on."""
        return state

    def paged_cache(self, params: Params) -> PagedCache | None:
        """Declares its pages, if it has any. Whatever else `init` returns is counted as memory for each row."""
        return None

    def cached(self, params: Params, state: State) -> Int[Array, " batch"]:
        """The committed tokens for which its pages, if it has any, would serve another request."""
        return state.cached

    # The rest is for schedules that weigh what drafts cost against the tokens that they expect.
    @property
    def can_pause(self) -> bool:
        """Whether it keeps up through rounds in which it is not asked to draft."""
        return True

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        """Returns the work for each draft, and the work that is done once in a round."""
        return Work(), Work()

    def backlog(self, params: Params, state: State) -> Float[Array, " batch"]:
        """The tokens that it must read before it can draft, or infinity where it never can."""
        return jnp.zeros(len(state.tokens), jnp.float32)

    def catching_up_work(self, params: Params, backlog: Float[Array, " batch"]) -> Work:
        """The work that a short backlog adds to a round."""
        return Work()
