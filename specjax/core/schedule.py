"""What the decoder asks of a schedule."""

from typing import TYPE_CHECKING, Any, Protocol

from jaxtyping import Array, Int

from specjax.core.state import Decision, Info, Params, Proposal, State

if TYPE_CHECKING:
    from specjax.core.decoder import Decoder

MAX_DRAFTS = 64
WIDTHS = (1, 3, 5, 7)  # drafts that a controller chooses among; the target verifies one token more


class Schedule(Protocol):
    @property
    def max_drafts(self) -> int:
        """The width that a round is compiled for."""

    def plan(self, state: State) -> Int[Array, " batch"]:
        """How many drafts each row should make now."""


class LearningSchedule:
    """A schedule with a slot in the state, which holds at least each row's `lengths`."""

    def init(self, decoder: "Decoder", batch: int) -> Any:
        raise NotImplementedError

    def narrower_widths(self, batch: int) -> tuple[int, ...]:
        """That rounds are also compiled for."""
        raise NotImplementedError

    def restart(self, decoder: "Decoder", params: Params, state: State, rows: Int[Array, " rows"]) -> State:
        """For rows that hold new requests."""
        raise NotImplementedError

    def prepare(self, decoder: "Decoder", params: Params, state: State) -> State:
        """Before a round."""
        return state

    def plan(self, state: State) -> Int[Array, " batch"]:
        return state.schedule.lengths

    def observe(
        self, decoder: "Decoder", params: Params, state: State, proposal: Proposal, info: Info
    ) -> State:
        """After a verification."""
        raise NotImplementedError

    def decision(self, state: State) -> Decision | None:
        """For the last round's `Info`."""
        return None
