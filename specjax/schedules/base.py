"""What the decoder asks of a schedule."""

from typing import Protocol

from jaxtyping import Array, Int

from specjax.state import State

MAX_DRAFTS = 64
WIDTHS = (1, 3, 5, 7)  # drafts that a controller chooses among; the target verifies one token more


class Schedule(Protocol):
    @property
    def max_drafts(self) -> int:
        """The width that a round is compiled for."""

    def plan(self, state: State) -> Int[Array, " batch"]:
        """How many drafts each row should make now."""
