"""A decoder is a choice of parts. Each part is static under `jit` and owns one slot of the state."""

from typing import Any

from jaxtyping import Array, Int

from specjax.errors import SpecjaxError
from specjax.kv.placement import Capacity
from specjax.kv.store import ResidentKV
from specjax.schedules import FixedLength, Schedule
from specjax.state import Params, Proposal, Span, State
from specjax.structs import part


class Drafter:
    """Guesses the next tokens. A bad guess costs time, never correctness.

    Subclass it as a frozen dataclass. Only `propose` is required.
    """

    def init(self, params: Params, capacity: Capacity) -> Any:
        """The first value of `state.drafter`."""
        return None

    def observe(self, params: Params, state: State, span: Span) -> State:
        """Learns of tokens that the target kept, after each prefill chunk and each round."""
        return state

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        """Drafts up to `wanted` tokens for each row, in an array `width` wide."""
        raise NotImplementedError


@part
class Decoder:
    """How to decode. Without a drafter it is plain decoding, through the same loop."""

    drafter: Drafter | None = None
    schedule: Schedule = FixedLength()
    store: ResidentKV = ResidentKV()

    def __post_init__(self) -> None:
        if not isinstance(self.drafter, Drafter | None):
            raise SpecjaxError(
                f"a decoder takes a Drafter, not a {type(self.drafter).__name__}; weights go in Params"
            )
        if not hasattr(self.schedule, "plan"):
            raise SpecjaxError(f"a schedule such as FixedLength(4) was expected, not {self.schedule!r}")
        if not isinstance(self.store, ResidentKV):
            raise SpecjaxError(f"a store such as StreamedKV() was expected, not {self.store!r}")

    @property
    def max_drafts(self) -> int:
        return 0 if self.drafter is None else self.schedule.max_drafts

    @property
    def lossless(self) -> bool:
        """Only the verifier decides what is emitted, and it reads the whole context."""
        return True
