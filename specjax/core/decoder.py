"""A decoder is a choice of parts. Each part is static under `jit` and owns one slot of the state."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.queries import Queries
from specjax.attention.views import View
from specjax.core.costs import Work
from specjax.core.fixed_length import FixedLength
from specjax.core.schedule import LearningSchedule, Schedule
from specjax.core.state import Params, Proposal, Span, State
from specjax.kv.paged import Reading
from specjax.kv.store import ResidentKV
from specjax.kv.tables import Capacity, Compression
from specjax.models.config import ModelConfig
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.structs import part


class Observer:
    """A part that follows the target's progress."""

    needs_resident_kv: ClassVar[bool] = False
    preferred_page_size: ClassVar[int | None] = None
    rereads: ClassVar[int] = 1  # a prompt's last tokens, which it must observe even if their pages are at hand

    def init(self, params: Params, capacity: Capacity) -> Any:
        """The first value of its slot in the state."""
        return None

    def observe(self, params: Params, state: State, span: Span) -> State:
        """Learns of tokens that the target kept, after each prefill chunk and each round."""
        return state

    def watched_layers(self, config: ModelConfig) -> tuple[int, ...]:
        """The target's layers whose queries it needs in each span."""
        return ()


class Drafter(Observer):
    """Guesses the next tokens. A bad guess costs time, never correctness.

    Subclass it as a frozen dataclass. Only `propose` is required.
    """

    description: ClassVar[str] = "the drafter"
    can_pause: ClassVar[bool] = True  # it keeps up through rounds in which it is not asked
    catches_up: ClassVar[bool] = True  # it can do without observing a prompt whose pages it lacks

    @property
    def sources(self) -> tuple["Drafter", ...]:
        """The drafters behind this one, if the schedule has to choose among several."""
        return ()

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        """Drafts up to `wanted` tokens for each row, in an array `width` wide."""
        raise NotImplementedError

    def tapped_layers(self, params: Params) -> tuple[int, ...]:
        """The target's layers whose inputs it needs in each span."""
        return ()

    def compression(self, params: Params) -> Compression:
        """How many tokens' room it needs in its own pages."""
        return Compression()

    def cached(self, params: Params, state: State) -> Int[Array, " batch"]:
        """The committed tokens for which its pages, if it has any, would serve another request."""
        return state.cached

    def resume_drafting(
        self,
        state: State,
        drafting: Bool[Array, " batch"],
        logits: Float[Array, "batch 1 vocabulary"],
        queries: Queries,
        kv_bytes_read: Float[Array, " batch"],
    ) -> State:
        """Takes what the target's pass gave for the rows that a `Mix` had still drafting."""
        raise NotImplementedError

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        """For each draft, and once a round. Controllers weigh it against the tokens that they expect."""
        return Work(), Work()

    def catching_up_work(self, params: Params, backlog: Float[Array, " batch"]) -> Work:
        """What a short backlog adds to a round."""
        return Work()

    def backlog(self, params: Params, state: State) -> Float[Array, " batch"]:
        """Tokens that it must read before it can draft, or infinity where it never can."""
        return jnp.zeros(len(state.tokens), jnp.float32)


@part
class Verifier(Observer):
    """Decides what the target reads when it verifies. This one reads everything."""

    lossless: ClassVar[bool] = True

    def view(self, params: Params, state: State, proposal: Proposal) -> tuple[View, Float[Array, " batch"]]:
        """What the pass reads, and the bytes read to choose it."""
        return View(), jnp.zeros(len(state.tokens), jnp.float32)


@part
class Decoder:
    """How to decode. Without a drafter it is plain decoding, through the same loop."""

    drafter: Drafter | None = None
    schedule: Schedule = FixedLength()
    store: ResidentKV = ResidentKV()
    verifier: Verifier = Verifier()

    def __post_init__(self) -> None:
        for each in (self.drafter, self.schedule, self.store, self.verifier):
            if isinstance(each, type):
                raise SpecjaxError(f"a decoder takes instances, such as {each.__name__}(), not their classes")
        if not isinstance(self.drafter, Drafter | None):
            raise SpecjaxError(
                f"a decoder takes a Drafter, not a {type(self.drafter).__name__}; weights go in Params"
            )
        if not hasattr(self.schedule, "plan"):
            raise SpecjaxError(f"a schedule such as FixedLength(4) was expected, not {quoted(self.schedule)}")
        if not isinstance(self.store, ResidentKV):
            raise SpecjaxError(f"a store such as StreamedKV() was expected, not {quoted(self.store)}")
        if not isinstance(self.verifier, Verifier):
            raise SpecjaxError(
                f"a verifier such as SparseVerifier(...) was expected, not {quoted(self.verifier)}"
            )
        if self.drafter is not None and bool(self.drafter.sources) != getattr(self.schedule, "chooses", False):
            raise SpecjaxError("several drafters and a schedule that chooses among them work only together")
        if self.needs_resident_kv and not self.store.is_resident:
            raise SpecjaxError(
                "this method reads the target's cache in place, so its history cannot be streamed"
            )
        if self.drafter is not None and self.drafter.needs_resident_kv and not self.lossless:
            raise SpecjaxError(
                "the target's cache cannot both draft and verify sparsely; draft with a smaller model"
            )

    @property
    def max_drafts(self) -> int:
        return 0 if self.drafter is None else self.schedule.max_drafts

    @property
    def lossless(self) -> bool:
        """Only the verifier decides what is emitted."""
        return self.verifier.lossless

    @property
    def observers(self) -> tuple[Observer, ...]:
        return (self.verifier,) if self.drafter is None else (self.verifier, self.drafter)

    @property
    def controller(self) -> LearningSchedule | None:
        return self.schedule if self.max_drafts and isinstance(self.schedule, LearningSchedule) else None

    @property
    def needs_resident_kv(self) -> bool:
        return any(each.needs_resident_kv for each in self.observers)

    @property
    def page_size(self) -> int:
        """One that suits the parts."""
        return min(each.preferred_page_size or self.store.page_size for each in self.observers)

    def watched_layers(self, config: ModelConfig) -> tuple[int, ...]:
        return tuple(sorted({layer for each in self.observers for layer in each.watched_layers(config)}))

    def reading(self, params: Params) -> Reading:
        """What each pass of the target must hand back."""
        tapped = () if self.drafter is None else self.drafter.tapped_layers(params)
        return Reading(watched=self.watched_layers(params.target.config), tapped=tapped)

    def compiled_widths(self, batch: int, drafts: int) -> tuple[int, ...]:
        """A controller's short rounds must not pay for its longest. Width 0 skips the drafter too."""
        narrower = self.controller.narrower_widths(batch) if self.controller else ()
        return (*(width for width in narrower if width < drafts), drafts)
