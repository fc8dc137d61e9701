"""What drafters, schedules and verifiers have in common.

A part is a frozen dataclass, which is static under `jit`. It owns one slot of the state, and may own a tuner.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

from specjax.core.state import Params, Span, State
from specjax.core.tuner import Tuner
from specjax.kv.capacity import Capacity
from specjax.models.config import ModelConfig
from specjax_kernels import Scoring

if TYPE_CHECKING:
    from specjax.core.decoder import Decoder

WHOLE_PROMPT = 2**31  # tokens


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a part asks of an engine before any weights are loaded. `|` gives what several ask together."""

    draft_model: bool = False  # a smaller model, in `params.drafter`
    trained: str | None = None  # the method whose trained drafter must be in `params.drafter`
    resident_kv: str | None = None  # why the target's history cannot be streamed, if it cannot
    page_size: int | None = None  # one that suits the part
    prompt_tokens: int = 1  # a prompt's last tokens, which it must observe even if their pages are cached
    own_pages: bool = False  # The target's cached pages are of no use without the part's own.
    same_rounds: bool = False  # What it does depends on where earlier rounds ended, not only on the tokens.
    output_cache: bool = False  # It drafts from earlier requests' outputs, which `Drafter.remember` is given.
    self_drafts: bool = False  # It drafts with the target's weights, or with their rounded copy if any.
    draft_weights: bool = False  # It cannot work without that copy.
    mixed_passes: bool = False  # Some of its drafts come from the pass that verifies other rows.
    may_lag: bool = False  # It may go without drafts until it has read a backlog, in turn with other rows.
    lookahead: int = 0  # An entry of its own pages also depends on this many of the tokens after it.
    full_attention: str | None = None  # why the target cannot have a sliding window, if it cannot

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(
            self.draft_model or other.draft_model,
            self.trained or other.trained,
            self.resident_kv or other.resident_kv,
            min(filter(None, (self.page_size, other.page_size)), default=None),
            max(self.prompt_tokens, other.prompt_tokens),
            self.own_pages or other.own_pages,
            self.same_rounds or other.same_rounds,
            self.output_cache or other.output_cache,
            self.self_drafts or other.self_drafts,
            self.draft_weights or other.draft_weights,
            self.mixed_passes or other.mixed_passes,
            self.may_lag or other.may_lag,
            max(self.lookahead, other.lookahead),
            self.full_attention or other.full_attention,
        )


class Part:
    @property
    def needs(self) -> Needs:
        return Needs()

    def check(self, decoder: "Decoder") -> None:
        """Raises `SpecjaxError`, with the reason, if it cannot work beside the decoder's other parts."""

    def tuner(self, decoder: "Decoder", params: Params) -> Tuner | None:
        """Makes the part's `Tuner`, which runs on the host, if it has one. Only an engine calls this."""
        return None

    def tune(self, state: State, values: Any) -> State:
        """Stores the values from the tuner's `plan` in the part's slot of the state."""
        return state


class Observer(Part):
    """A part that follows the tokens that the target keeps."""

    @property
    def needs(self) -> Needs:
        """By default, a part that overrides `observe` needs to see every prompt from its first token.

        A part that can do with less overrides this property.
        """
        observes = type(self).observe is not Observer.observe
        return Needs(prompt_tokens=WHOLE_PROMPT, same_rounds=True) if observes else Needs()

    def init(self, params: Params, capacity: Capacity) -> Any:
        """Returns the first value of its slot in the state."""
        return None

    def observe(self, params: Params, state: State, span: Span) -> State:
        """Receives the tokens that the target kept, after each chunk of a prompt and after each round."""
        return state

    def hidden_layers(self, params: Params) -> tuple[int, ...]:
        """Names the target's layers whose inputs go in `span.hidden_states`. -1 is the last layer's output."""
        return ()

    def query_layers(self, config: ModelConfig) -> tuple[int, ...]:
        """Names the target's layers whose queries go in `span.queries`."""
        return ()

    def scoring(self, config: ModelConfig) -> dict[int, Scoring]:
        """Names the target's layers whose attention scores go in a round's `span.scores`."""
        return {}
