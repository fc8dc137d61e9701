"""The interface of a schedule, and the default one."""

from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.part import Part
from specjax.core.state import MAX_DRAFTS, Info, Params, Proposal, State
from specjax.kv.capacity import Capacity
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_fields
from specjax.utils.structs import part

if TYPE_CHECKING:
    from specjax.core.decoder import Decoder


class Schedule(Part):
    """Decides how many tokens each row drafts in a round. It cannot change the output's distribution.

    Subclass it as a frozen dataclass with a field `max_drafts`, the width that rounds are compiled for.
    Only `plan` is required.
    """

    max_drafts: int
    # If the length is not fixed, an engine sets `Sampling.coupled` for seeded requests, so that their tokens
    # repeat.
    is_fixed: ClassVar[bool] = False

    def plan(self, decoder: "Decoder", params: Params, state: State) -> tuple[State, Int[Array, " batch"]]:
        """Returns the state, and how many drafts each row should make now."""
        raise NotImplementedError

    def init(self, decoder: "Decoder", params: Params, capacity: Capacity) -> Any:
        """Returns the first value of `state.schedule`."""
        return None

    def restart(self, decoder: "Decoder", params: Params, state: State, rows: Int[Array, " rows"]) -> State:
        """Resets the schedule for rows that hold new requests.

        It is called after each chunk of their prompts.
        """
        return state

    def trim(
        self, decoder: "Decoder", params: Params, state: State, proposal: Proposal
    ) -> Int[Array, " batch"]:
        """Returns how many of the drafts that were made are worth verifying.

        It must not depend on the values of drafts that were drawn at random, or sampling is no longer exact.
        """
        return proposal.counts

    def update(self, decoder: "Decoder", params: Params, state: State, proposal: Proposal, info: Info) -> State:
        """Updates the schedule's state with the outcome of a round."""
        return state

    def report(self, state: State) -> Any:
        """Returns `Info.schedule` for the round that has just ended."""
        return None

    def narrower_widths(self, batch: int) -> tuple[int, ...]:
        """Returns smaller draft widths to compile as well, so that short rounds cost less.

        A width of 0 skips the drafter.
        """
        return ()


@part
class FixedLength(Schedule):
    """Drafts `max_drafts` tokens a round, or fewer where a request has no room for them."""

    max_drafts: int = 4
    is_fixed: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_fields(self)
        if not 0 <= self.max_drafts <= MAX_DRAFTS:
            raise SpecjaxError(f"the draft length must be from 0 to {MAX_DRAFTS}, not {self.max_drafts}")

    def plan(self, decoder: "Decoder", params: Params, state: State) -> tuple[State, Int[Array, " batch"]]:
        return state, jnp.full_like(state.lengths, self.max_drafts)
