"""Methods by name. This is the only file that knows which parts make which method."""

import dataclasses
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from specjax.auto.one_of import OneOf
from specjax.auto.schedule import AutoLength
from specjax.calibration.results import Calibration, Retrieval
from specjax.core.costs import Costs
from specjax.core.decoder import Decoder
from specjax.core.schedule import FixedLength
from specjax.drafters import (
    BlockDrafter,
    HybridDrafter,
    MemoryDrafter,
    ModelDrafter,
    NgramDrafter,
    RunAhead,
    TopPageDrafter,
    TopTokenDrafter,
    WindowDrafter,
)
from specjax.engine.settings import Settings
from specjax.schedules import AcceptanceLength, EntropyLength, MeasuredLength
from specjax.schedules.adaptive import NARROW, AdaptiveLength
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_keys
from specjax.verifiers.sparse import SparseVerifier

# No calibration needs more memory than this one, so an engine plans with it before it has weights to measure.
UNMEASURED = Calibration(costs=Costs(), retrieval=Retrieval(target_heads=((0, 0),), draft_heads=()))


@dataclasses.dataclass(frozen=True)
class Preset:
    name: str
    build: Callable[[Settings, Calibration], Decoder]
    uses_draft_model: bool = False
    is_trained: bool = False  # it takes a drafter from `specjax train`
    is_sparse: bool = False
    calibrated: tuple[str, ...] = ()  # the fields of a `Calibration` that it reads
    offload: str = "never"  # unless the settings say otherwise
    is_automatic: bool = False  # it settles for itself what the settings leave open

    def needs(self, settings: Settings) -> list[str]:
        """The fields to calibrate, less those that the settings make needless."""
        settled = {"costs": settings.draft_length, "refresh_layer": settings.refresh_layer}
        return [part for part in self.calibrated if settled.get(part) is None]

    def settings(self, **given: Any) -> Settings:
        """Checked by the method's parts too, and with its own defaults."""
        settings = Settings(**given)
        decoder = self.build(settings, UNMEASURED)
        if decoder.needs.resident_kv and settings.offload not in (None, "never"):
            raise SpecjaxError(
                f"method {self.name!r} reads the whole cache in place on the device; set offload=never"
            )
        return settings if "page_size" in given else replace(settings, page_size=decoder.page_size)


def fixed(settings: Settings, default: int = FixedLength.max_drafts) -> FixedLength:
    return FixedLength(default if settings.draft_length is None else settings.draft_length)


def budget(settings: Settings) -> dict[str, Any]:
    """A number of tokens that is given alone is the whole budget."""
    given: dict[str, Any] = {} if settings.kv_budget is None else {"tokens": settings.kv_budget, "share": 0.0}
    return given if settings.kv_share is None else given | {"share": settings.kv_share}


def with_costs(controller: AdaptiveLength, calibration: Calibration) -> AdaptiveLength:
    """Where few tokens cost as much as a pass, long drafts never pay, and room for them slows every round."""
    costs = calibration.costs
    assert costs is not None
    has_spare_arithmetic = costs.per_pass > 32 * costs.per_token
    return replace(
        controller, costs=costs, max_drafts=controller.max_drafts if has_spare_arithmetic else NARROW
    )


def with_draft_model(settings: Settings, _: Calibration, kind: type[ModelDrafter] = ModelDrafter) -> Decoder:
    min_confidence = None if settings.draft_length is None else 0.0
    return Decoder(kind(min_confidence), fixed(settings, 5))


def specstream(settings: Settings, _: Calibration) -> Decoder:
    schedule = MeasuredLength() if settings.draft_length is None else fixed(settings)
    ahead = RunAhead(schedule.max_drafts, gated=settings.overlap == "auto")
    return Decoder(ModelDrafter() if settings.overlap == "never" else ahead, schedule)


def sparsespec_l(settings: Settings, calibration: Calibration) -> Decoder:
    drafter = TopTokenDrafter(**budget(settings))
    if settings.draft_length is not None:
        return Decoder(drafter, fixed(settings))
    return Decoder(drafter, with_costs(EntropyLength(fit_bias=settings.fit_bias), calibration))


def aspire(settings: Settings, calibration: Calibration) -> Decoder:
    layer = calibration.refresh_layer if settings.refresh_layer is None else settings.refresh_layer
    drafter = TopPageDrafter(
        **budget(settings), refresh=settings.refresh, refresh_layer=layer, synchronized=settings.synchronized
    )
    if settings.draft_length is not None:
        return Decoder(drafter, fixed(settings))
    return Decoder(drafter, with_costs(AcceptanceLength(), calibration))


def dustin(settings: Settings, calibration: Calibration) -> Decoder:
    dense, found = with_draft_model(settings, calibration), calibration.retrieval
    assert found is not None and isinstance(dense.drafter, ModelDrafter)
    verifier = SparseVerifier(**budget(settings), heads=found.target_heads, split=found.split)
    return replace(dense, drafter=replace(dense.drafter, heads=found.draft_heads), verifier=verifier)


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("plain", lambda s, _: Decoder()),
        Preset("ngram", lambda s, _: Decoder(NgramDrafter(s.ngram_min, s.ngram_max), fixed(s))),
        Preset("draft", with_draft_model, uses_draft_model=True),
        Preset("specstream", specstream, uses_draft_model=True, offload="auto"),
        Preset("window", lambda s, _: Decoder(WindowDrafter(**budget(s)), fixed(s)), is_sparse=True),
        Preset("sparsespec-l", sparsespec_l, is_sparse=True, calibrated=("costs",)),
        Preset("aspire", aspire, is_sparse=True, calibrated=("costs", "refresh_layer")),
        Preset("dustin", dustin, uses_draft_model=True, is_sparse=True, calibrated=("retrieval",)),
        Preset("hspec", lambda s, _: Decoder(HybridDrafter(), fixed(s, 7)), is_trained=True),
        Preset("dflash", lambda s, _: Decoder(BlockDrafter(), fixed(s, 7)), is_trained=True),
        Preset("memory", partial(with_draft_model, kind=MemoryDrafter), uses_draft_model=True, is_trained=True),
    )
}


def automatic(best: Preset) -> Preset:
    """`auto`, where `best` is the method that uses all of the weights at hand."""

    def build(settings: Settings, calibration: Calibration) -> Decoder:
        own = best.build(settings, calibration).drafter
        own = replace(own, lazy=True) if isinstance(own, ModelDrafter) else own
        drafters = [] if own is None or isinstance(own, NgramDrafter) else [own]
        if settings.self_draft == "always":
            drafters.append(TopTokenDrafter(**budget(settings)))
        return Decoder(OneOf(tuple(drafters)), AutoLength())

    return replace(best, name="auto", build=build, is_automatic=True)


PRESETS["auto"] = automatic(PRESETS["draft"])


def choose_preset(settings: Settings, has_draft_model: bool, trained_for: str | None = None) -> Preset:
    """`trained_for` is the method of the trained drafter, if one is given."""
    method = settings.method or "auto"
    check_keys([method], PRESETS, "method")
    if method == "auto":
        best = replace(settings, method=trained_for or ("draft" if has_draft_model else "ngram"))
        preset = choose_preset(best, has_draft_model, trained_for)
        return automatic(preset) if settings.draft_length is None else preset
    if trained_for is None and PRESETS[method].is_trained:
        raise SpecjaxError(f"method {method!r} needs --drafter; make one with `specjax train {method}`")
    if trained_for not in (None, method):
        raise SpecjaxError(
            f"method {method!r} does not use --drafter, which is for {trained_for!r}; leave either out"
        )
    if PRESETS[method].uses_draft_model and not has_draft_model:
        raise SpecjaxError(f"method {method!r} needs a draft model; name one with --draft-model")
    return PRESETS[method]
