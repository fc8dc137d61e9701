"""The built-in methods: which parts each name stands for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax

from specjax.calibration.results import Calibration
from specjax.core.costs import Costs
from specjax.core.decoder import Decoder
from specjax.core.drafter import Drafter
from specjax.core.schedule import FixedLength
from specjax.drafters import (
    BlockDrafter,
    EagleDrafter,
    HybridDrafter,
    MemoryDrafter,
    ModelDrafter,
    NgramDrafter,
    RunAhead,
    SuffixDrafter,
    TopPageDrafter,
    WindowDrafter,
)
from specjax.engine.auto_preset import AutoPreset
from specjax.engine.preset import Preset, kv_budget, rounded_copy, streams, top_tokens
from specjax.engine.settings import Settings
from specjax.engine.user_decoder import UserDecoder
from specjax.schedules import AcceptanceLength, EntropyLength, LookupLength, MeasuredLength, StreamedLength
from specjax.schedules.adaptive import NARROW, AdaptiveLength
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.fields import check_keys

NARROW_STREAMED = 11  # drafts, where arithmetic is scarce
GPU_STREAMED = 31  # With the newest token and 4 query heads for each KV head, they fill one tile of the kernel.


def fixed(settings: Settings, default: int = FixedLength.max_drafts) -> FixedLength:
    return FixedLength(default if settings.draft_length is None else settings.draft_length)


def has_spare_arithmetic(costs: Costs) -> bool:
    return costs.per_pass > 32 * costs.per_token


def with_costs(schedule: AdaptiveLength, calibration: Calibration) -> AdaptiveLength:
    """Gives a schedule its costs, and shortens its drafts where a few tokens cost as much as a whole pass.

    Long drafts never pay there, and compiling room for them slows every round.
    """
    costs = calibration.costs
    assert costs is not None
    return replace(
        schedule, costs=costs, max_drafts=schedule.max_drafts if has_spare_arithmetic(costs) else NARROW
    )


def while_confident(
    settings: Settings, _: Calibration, kind: Callable[[float | None], Drafter] = ModelDrafter
) -> Decoder:
    """Drafts with a model until it is unsure, unless the settings fix the length."""
    min_confidence = None if settings.draft_length is None else 0.0
    return Decoder(kind(min_confidence), fixed(settings, 5))


def longest_round(settings: Settings, most: int) -> int:
    """Every row's logits take memory for the longest round, so a large batch has shorter ones."""
    return min(most, max(7, 256 // settings.batch_size))


def streamed_length(settings: Settings, costs: Costs | None = None) -> StreamedLength | None:
    """Returns a self-drafter's schedule if history streams, unless the settings fix the length."""
    if not streams(settings) or settings.draft_length is not None:
        return None
    most = StreamedLength.max_drafts if costs is None or has_spare_arithmetic(costs) else NARROW_STREAMED
    if jax.default_backend() == "gpu":
        most = min(most, GPU_STREAMED)
    return StreamedLength(longest_round(settings, most), costs=costs)


def suffix(settings: Settings, _: Calibration) -> Decoder:
    longest = longest_round(settings, LookupLength.max_drafts)
    return Decoder(SuffixDrafter(), LookupLength(longest) if settings.draft_length is None else fixed(settings))


def specstream(settings: Settings, _: Calibration) -> Decoder:
    schedule = MeasuredLength() if settings.draft_length is None else fixed(settings)
    ahead = RunAhead(schedule.max_drafts, gated=settings.overlap == "auto")
    return Decoder(ModelDrafter() if settings.overlap == "never" else ahead, schedule)


def window(settings: Settings, _: Calibration) -> Decoder:
    return Decoder(WindowDrafter(**kv_budget(settings)), streamed_length(settings) or fixed(settings))


def sparsespec_l(settings: Settings, calibration: Calibration) -> Decoder:
    drafter = top_tokens(settings)
    if settings.draft_length is not None:
        return Decoder(drafter, fixed(settings))
    resident = with_costs(EntropyLength(fit_bias=settings.fit_bias), calibration)
    return Decoder(drafter, streamed_length(settings, calibration.costs) or resident)


def aspire(settings: Settings, calibration: Calibration) -> Decoder:
    layer = calibration.refresh_layer if settings.refresh_layer is None else settings.refresh_layer
    drafter = TopPageDrafter(
        **kv_budget(settings), refresh=settings.refresh, refresh_layer=layer, synchronized=settings.synchronized
    )
    if settings.draft_length is not None:
        return Decoder(drafter, fixed(settings))
    return Decoder(drafter, with_costs(AcceptanceLength(), calibration))


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("plain", lambda s, _: Decoder()),
        Preset("ngram", lambda s, _: Decoder(NgramDrafter(s.ngram_min, s.ngram_max), fixed(s))),
        Preset("suffix", suffix),
        Preset("self", lambda s, given: while_confident(s, given, partial(rounded_copy, s))),
        Preset("draft", while_confident),
        Preset("specstream", specstream, offload="auto"),
        Preset("window", window, is_sparse=True),
        Preset("sparsespec-l", sparsespec_l, is_sparse=True, calibrated=("costs",)),
        Preset("aspire", aspire, is_sparse=True, calibrated=("costs", "refresh_layer")),
        Preset("dustin", while_confident, verifier="dustin"),
        Preset("hspec", lambda s, _: Decoder(HybridDrafter(), fixed(s, 7))),
        Preset("dflash", lambda s, _: Decoder(BlockDrafter(), fixed(s, 7))),
        Preset("eagle3", lambda s, _: Decoder(EagleDrafter(), fixed(s, 3))),
        Preset("memory", partial(while_confident, kind=MemoryDrafter)),
    )
}
PRESETS["auto"] = AutoPreset.around(PRESETS["draft"])


def choose_preset(
    settings: Settings, has_draft_model: bool, trained_for: str | None = None, own: UserDecoder | None = None
) -> Preset:
    """Returns the method that the settings name, or the user's `own`, if the weights that it needs are given.

    `trained_for` is the method of the trained drafter, if there is one.
    """
    method = settings.method or "auto"
    if own is None and method == "auto":
        best = replace(settings, method=trained_for or ("draft" if has_draft_model else "ngram"))
        preset = choose_preset(best, has_draft_model, trained_for)
        return AutoPreset.around(preset) if settings.draft_length is None else preset
    if own is None and ":" in method:
        raise SpecjaxError(
            f"method {quoted(method)} is no preset; give MODULE:NAME on the command line, or pass decoder="
        )
    if own is None:
        check_keys([method], PRESETS, "method")
    preset = own.preset if own else PRESETS[method]
    name, needs = preset.name, preset.needs
    if trained_for is None and needs.trained:
        is_trainable = needs.trained != EagleDrafter.method
        remedy = f"make one with `specjax train {needs.trained}`" if is_trainable else "name a released EAGLE-3"
        raise SpecjaxError(f"method {name!r} needs --drafter; {remedy}")
    if trained_for not in (None, needs.trained):
        raise SpecjaxError(
            f"method {name!r} does not use --drafter, which is for {trained_for!r}; leave either out"
        )
    if needs.draft_model and not has_draft_model:
        raise SpecjaxError(f"method {name!r} needs a draft model; name one with --draft-model")
    return preset
