"""Defines `Decoder`, which combines a drafter, a schedule, a KV store and a verifier."""

import functools
import numbers
import operator
from collections.abc import Sequence
from typing import Any

from specjax.core.drafter import Drafter, PagedCache
from specjax.core.part import Needs, Observer, Part
from specjax.core.schedule import FixedLength, Schedule
from specjax.core.state import MAX_DRAFTS, Params, State
from specjax.core.tuner import Tuner
from specjax.core.verifier import Verifier
from specjax.kv.capacity import OnDevice
from specjax.kv.paged import Taps
from specjax.kv.store import ResidentKV
from specjax.models.config import ModelConfig
from specjax.utils.arrays import describe
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.structs import part
from specjax_kernels import Scoring

NO_DRAFTS = FixedLength(0)
STREAMED_WHOLE = "streamed history is read whole"


@part
class Decoder:
    """Says how to decode. Without a drafter it is plain decoding, which runs through the same loop."""

    drafter: Drafter | None = None
    schedule: Schedule = FixedLength()
    store: ResidentKV = ResidentKV()
    verifier: Verifier = Verifier()

    def __post_init__(self) -> None:
        if not isinstance(self.drafter, Drafter | None):
            raise SpecjaxError(f"a decoder takes a Drafter, not {describe(self.drafter)}; weights go in Params")
        for name, kind, example in (
            ("schedule", Schedule, "FixedLength(4)"),
            ("store", ResidentKV, "StreamedKV()"),
            ("verifier", Verifier, "SparseVerifier(...)"),
        ):
            if not isinstance(given := getattr(self, name), kind):
                raise SpecjaxError(f"a {name} such as {example} was expected, not {describe(given)}")
        most = getattr(self.schedule, "max_drafts", None)
        if not (isinstance(most, numbers.Integral) and 0 <= int(most) <= MAX_DRAFTS):
            raise SpecjaxError(f"a schedule needs max_drafts, from 0 to {MAX_DRAFTS}, not {quoted(most)}")
        for each in self.parts:
            check_static(each)
            each.check(self)
        if (reason := self.needs.resident_kv) and not self.store.is_resident:
            raise SpecjaxError(f"history cannot be streamed, since {reason}")

    @property
    def observers(self) -> tuple[Observer, ...]:
        return (self.verifier,) if self.drafter is None else (self.verifier, self.drafter)

    @property
    def schedule_in_use(self) -> Schedule:
        """The schedule, or one of no drafts if there is no drafter."""
        return NO_DRAFTS if self.drafter is None else self.schedule

    @property
    def parts(self) -> tuple[Part, ...]:
        return *self.observers, self.schedule_in_use

    @property
    def max_drafts(self) -> int:
        return self.schedule_in_use.max_drafts

    @property
    def lossless(self) -> bool:
        """Whether the output is distributed exactly as the target's own. Only the verifier affects this."""
        return self.verifier.lossless

    @property
    def needs(self) -> Needs:
        return functools.reduce(operator.or_, (each.needs for each in self.parts))

    @property
    def page_size(self) -> int:
        """A page size that suits the parts and the store."""
        return min(self.needs.page_size or self.store.page_size, self.store.page_size)

    def check_target(self, config: ModelConfig) -> None:
        """Refuses a target that the parts or the store cannot serve."""
        reason = self.needs.full_attention or (None if self.store.is_resident else STREAMED_WHOLE)
        if config.window and reason:
            raise SpecjaxError(
                f"this method cannot run a model with a sliding window, since {reason}; "
                "use another, such as ngram or draft"
            )

    def paged_cache(self, params: Params) -> PagedCache | None:
        return None if self.drafter is None else self.drafter.paged_cache(params)

    def on_device(self, params: Params) -> OnDevice:
        return OnDevice() if self.drafter is None else self.drafter.on_device(params)

    def query_layers(self, config: ModelConfig) -> tuple[int, ...]:
        return tuple(sorted({layer for each in self.observers for layer in each.query_layers(config)}))

    def scoring(self, config: ModelConfig) -> tuple[tuple[int, Scoring], ...]:
        return tuple(pair for each in self.observers for pair in each.scoring(config).items())

    def taps(self, params: Params, with_scores: bool) -> Taps:
        """Returns the layers whose queries, hidden states and scores the target must give to the parts."""
        config = params.target.config
        layers, last = (
            {layer for each in self.observers for layer in each.hidden_layers(params)},
            config.num_layers,
        )
        if wrong := layers.difference(range(-last - 1, last + 1)):
            raise SpecjaxError(
                f"hidden_layers gave {quoted(wrong.pop())}, but the target's are 0 to {last}, or -1"
            )
        return Taps(
            self.query_layers(config), tuple(sorted(layers)), self.scoring(config) if with_scores else ()
        )

    def compiled_widths(self, batch: int, drafts: int) -> tuple[int, ...]:
        """Returns the numbers of drafts that a round is compiled for, up to `drafts`."""
        return (*(width for width in self.schedule_in_use.narrower_widths(batch) if width < drafts), drafts)

    def tuners(self, params: Params) -> list[Tuner | None]:
        """Makes a new tuner for each of the `parts` that has one."""
        return [each.tuner(self, params) for each in self.parts]

    def tune(self, state: State, plans: Sequence[Any]) -> State:
        """Gives each part what its tuner planned. A part with no tuner has None."""
        for each, values in zip(self.parts, plans, strict=True):
            state = state if values is None else each.tune(state, values)
        return state


def check_static(part: Part) -> None:
    try:
        hash(part)
    except TypeError:
        raise SpecjaxError(
            f"{type(part).__name__} must be a dataclass(frozen=True) that holds no array or list; "
            "weights go in Params"
        ) from None
