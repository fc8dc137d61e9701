"""A preset builds a method's decoder from an engine's settings. The store and the verifier are settings too."""

import dataclasses
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import jax

from specjax.attention.heads import HeadIds
from specjax.auto.one_of import OneOf
from specjax.calibration.results import Calibration, Retrieval
from specjax.core.costs import Costs
from specjax.core.decoder import Decoder
from specjax.core.drafter import Drafter
from specjax.core.part import Needs
from specjax.core.verifier import Verifier
from specjax.drafters import ModelDrafter, QuantizedDrafter, RunAhead, SuffixDrafter, TopTokenDrafter
from specjax.drafters.features import FeatureDrafter
from specjax.engine.rounding import Rounding
from specjax.engine.settings import Settings
from specjax.engine.sizing import MemoryBudget, tail_size
from specjax.kv.streamed import StreamedKV
from specjax.utils.errors import SpecjaxError
from specjax.verifiers.sparse import SparseVerifier
from specjax_kernels import INT4

if TYPE_CHECKING:
    from specjax.engine.footprint import Footprint

# An engine plans its memory with this, before it has weights to measure. A measured one needs no more memory.
UNMEASURED = Calibration(costs=Costs(), retrieval=Retrieval(target_heads=((0, 0),), draft_heads=()))
WINDOW, WINDOW_ON_A_CPU = 2048, 512  # tokens; a CPU pays far more for each one that a draft model reads
MOST_FOR_RINGS = 0.5  # of the KV budget


@dataclasses.dataclass(frozen=True)
class Preset:
    name: str
    parts: Callable[[Settings, Calibration], Decoder]  # gives the drafter and the schedule
    is_sparse: bool = False  # whether its drafter reads only `kv_budget` tokens
    calibrated: tuple[str, ...] = ()  # the fields of a `Calibration` that `parts` reads
    # These two hold unless the settings say otherwise.
    offload: str = "never"
    verifier: str | None = None
    is_automatic: ClassVar[bool] = False

    @property
    def needs(self) -> Needs:
        """What its parts declare at the default settings, such as which weights they take."""
        return self.parts(Settings(), UNMEASURED).needs

    def verifies_sparsely(self, settings: Settings) -> bool:
        return (settings.verifier or self.verifier) == "dustin"

    def uses_kv_budget(self, settings: Settings) -> bool:
        return self.is_sparse or self.is_automatic or self.verifies_sparsely(settings)

    def build(self, settings: Settings, calibration: Calibration) -> Decoder:
        """Returns the decoder with the verifier that the settings name. The memory plan chooses its store."""
        decoder = self.parts(settings, calibration)
        if settings.draft_window:
            decoder = replace(decoder, drafter=with_window(decoder.drafter, settings.draft_window))
        if not self.verifies_sparsely(settings):
            return decoder if settings.verifier is None else replace(decoder, verifier=Verifier())
        found = calibration.retrieval
        assert found is not None
        verifier = SparseVerifier(**kv_budget(settings), heads=found.target_heads, split=found.split)
        return replace(decoder, drafter=scoring_with(decoder.drafter, found.draft_heads), verifier=verifier)

    def to_calibrate(self, settings: Settings) -> list[str]:
        """Returns the fields of a `Calibration` that `build` reads at these settings."""
        settled = {"costs": settings.draft_length, "refresh_layer": settings.refresh_layer}
        fields = [field for field in self.calibrated if settled.get(field) is None]
        return [*fields, "retrieval"] if self.verifies_sparsely(settings) else fields

    def scores_drafts(self, settings: Settings) -> bool:
        """Whether a draft model's attention can guide a sparse verifier, so that its heads are calibrated."""
        drafter = self.parts(settings, UNMEASURED).drafter
        return scoring_with(drafter, ((0, 0),)) != drafter

    def settings(self, **given: Any) -> Settings:
        """Adds the method's defaults, and refuses settings with which its parts cannot work."""
        settings = Settings(**given)
        if settings.draft_window and (reason := self.refuses_window(settings)):
            raise SpecjaxError(f"method {self.name!r} takes no draft_window, since {reason}; leave it out")
        decoder = self.build(settings, UNMEASURED)
        if (reason := decoder.needs.resident_kv) and (settings.offload or self.offload) != "never":
            other = (
                ", or use method sparsespec-l, which drafts from what stays on the device" * decoder.lossless
            )
            raise SpecjaxError(
                f"method {self.name!r} cannot stream history, since {reason}; set offload=never{other}"
            )
        if decoder.needs.draft_weights and not self.rounding(settings).copy:
            key = "int8" if settings.int8 == "all" or not settings.int4 else "int4"
            given = getattr(settings, key)
            cause = "the target as coarse as the copy" if given == "all" else "it no copy"
            raise SpecjaxError(
                f"method {self.name!r} drafts with a rounded copy of the target, and {key}={given} "
                f"leaves {cause}; leave it out, or use another method"
            )
        return settings if "page_size" in given else replace(settings, page_size=decoder.page_size)

    def with_long_copies(self, settings: Settings) -> "Preset":
        """Lengthens the rounds where this device has arithmetic to spare, if the method leaves that open."""
        return self

    def for_device(self, settings: Settings, budget: MemoryBudget, footprint: "Footprint") -> "Preset":
        """Adds the parts that pay on this device, and that fit in the memory that the KV leaves."""
        return self

    def rounding(self, settings: Settings) -> Rounding:
        """Returns how the weights that its parts take are rounded, given the user's own settings."""
        needs, asked = self.needs, Rounding.asked(settings)
        target, small, copy = asked or Rounding(copy=INT4 if needs.draft_weights else None)
        return Rounding(target, small if needs.draft_model else None, copy if needs.self_drafts else None)

    def for_memory(self, settings: Settings, budget: MemoryBudget, context: int) -> Settings:
        """Settles what depends on the memory at hand."""
        settings = replace(settings, offload=self.offloading(settings, budget, context))
        if settings.draft_window is None:
            settings = replace(settings, draft_window=self.paying_window(settings, budget, context))
        return settings

    def offloading(self, settings: Settings, budget: MemoryBudget, context: int) -> str:
        """Where every row's whole context fits, `auto` would never stream, so it means `never`."""
        offload = settings.offload or self.offload
        everything_fits = budget.requests(context, settings.page_size) >= settings.batch_size
        return "never" if offload == "auto" and everything_fits else offload

    def refuses_window(self, settings: Settings) -> str | None:
        """Says why its drafter cannot have a window, if it cannot."""
        if self.needs.trained == "memory":
            return "the adaptor was trained with a window of its own"
        if self.needs.draft_model and self.verifies_sparsely(settings):
            return "dustin chooses tokens by the draft model's attention over the whole prompt"
        return None

    def paying_window(self, settings: Settings, budget: MemoryBudget, context: int) -> int:
        """Returns the default `draft_window`, given a budget that was measured without one."""
        if self.refuses_window(settings):
            return 0
        if not self.needs.draft_model:
            # H-Spec's window of the target's KV stays on the device, so without one nothing could stream.
            return WINDOW if self.needs.trained and (self.needs.own_pages or streams(settings)) else 0
        window = WINDOW_ON_A_CPU if jax.default_backend() == "cpu" else WINDOW
        # Every row has a ring of its own, however short its request, whereas pages are shared.
        held = ModelDrafter.sinks + window
        fits = settings.batch_size * held * budget.drafter_token <= MOST_FOR_RINGS * budget.device
        return window if context > held and fits else 0


def kv_budget(settings: Settings) -> dict[str, Any]:
    """Returns a sparse part's budget arguments. `kv_budget` without `kv_share` is the whole budget."""
    given: dict[str, Any] = {} if settings.kv_budget is None else {"tokens": settings.kv_budget, "share": 0.0}
    return given if settings.kv_share is None else given | {"share": settings.kv_share}


def streams(settings: Settings) -> bool:
    return settings.offload not in (None, "never")


def top_tokens(settings: Settings) -> TopTokenDrafter:
    """Where history streams, it also reads as many tokens as a row's tail holds."""
    tail = tail_size(settings, settings.offload_chunk or StreamedKV.chunk)
    return TopTokenDrafter(**kv_budget(settings), extra=tail if streams(settings) else 0)


def rounded_copy(settings: Settings, min_confidence: float | None) -> QuantizedDrafter:
    """Lookup guesses for the copy only in a small batch, where a few more tokens in its pass cost little."""
    return QuantizedDrafter(
        min_confidence, lookup=SuffixDrafter() if settings.batch_size <= 2 else None, guesses=2
    )


def with_window(drafter: Any, window: int) -> Drafter | None:
    """Gives the window to draft models and trained networks. Other drafters have no use for it."""
    if isinstance(drafter, OneOf):
        return replace(drafter, drafters=tuple(with_window(each, window) or each for each in drafter.drafters))
    return (
        replace(drafter, window=window)
        if isinstance(drafter, ModelDrafter | RunAhead | FeatureDrafter)
        else drafter
    )


def scoring_with(drafter: Any, heads: HeadIds) -> Drafter | None:
    """Makes a draft model report what these heads attend to. Other drafters have no heads to choose."""
    if isinstance(drafter, OneOf):
        return replace(drafter, drafters=tuple(scoring_with(each, heads) or each for each in drafter.drafters))
    return replace(drafter, heads=drafter.heads or heads) if type(drafter) is ModelDrafter else drafter
