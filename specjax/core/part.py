"""What drafters, schedules and verifiers have in common.

A part is a frozen dataclass, which is static under `jit`. It owns one slot of the state, and may own a tuner.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

from specjax.core.state import Params, Span, State
from specjax.core.tuner import Tuner
from specjax.kv.capacity import Capacity
from specjax.models.config import ModelConfig

if TYPE_CHECKING:
    from specjax.core.decoder import Decoder

WHOLE_PROMPT = 2**31  # tokens


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a part asks of an engine before any weights are loaded. `|` gives what several ask together."""

    draft_model: bool = False  # a smaller model, in `params.drafter`
    trained: str | None = None  # a drafter that was trained for this method, likewise
    resident_kv: str | None = None  # why the target's history cannot be streamed, if it cannot
    page_size: int | None = None  # one that suits the part
    prompt_tokens: int = 1  # a prompt's last tokens, which it must observe even if their pages are cached
    own_pages: bool = False  # The target's cached pages are of no use without the part's own.
    same_rounds: bool = False  # What it does depends on where earlier rounds ended, not only on the tokens.

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(
            self.draft_model or other.draft_model,
            self.trained or other.trained,
            self.resident_kv or other.resident_kv,
            min(filter(None, (self.page_size, other.page_size)), default=None),
            max(self.prompt_tokens, other.prompt_tokens),
            self.own_pages or other.own_pages,
            self.same_rounds or other.same_rounds,
        )


class Part:
    @property
    def needs(self) -> Needs:
        return Needs()

    def check(self, decoder: "Decoder") -> None:
        """Raises `SpecjaxError`, with the reason, if it cannot work beside the decoder's other parts."""

    def tuner(self, decoder: "Decoder", params: Params) -> Tuner | None:
        """Makes the part's half on the host, if it has one. Only an engine calls this."""
        return None

    def tune(self, state: State, values: Any) -> State:
        """Puts what its tuner planned into its slot."""
        return state


class Observer(Part):
    """A part that follows the tokens that the target keeps."""

    @property
    def needs(self) -> Needs:
        """One that observes is shown every prompt from its start, unless it says that it can do with less."""
        observes = type(self).observe is not Observer.observe
        return Needs(prompt_tokens=WHOLE_PROMPT, same_rounds=True) if observes else Needs()

    def init(self, params: Params, capacity: Capacity) -> Any:
        """Returns the first value of its slot in the state."""
        return None

    def observe(self, params: Params, state: State, span: Span) -> State:
        """Learns of tokens that the target kept, after each chunk of a prompt and after each round."""
        return state

    def hidden_layers(self, params: Params) -> tuple[int, ...]:
        """The target's layers whose inputs it needs in `span.hidden_states`. -1 is the last one's output."""
        return ()

    def query_layers(self, config: ModelConfig) -> tuple[int, ...]:
        """The target's layers whose queries it needs in `span.queries`."""
        return ()
