"""Methods by name. This is the only file that knows which parts make which method."""

import dataclasses
from collections.abc import Callable

from specjax.decoder import Decoder
from specjax.drafters import ModelDrafter, NgramDrafter, RunAhead
from specjax.errors import SpecjaxError
from specjax.fields import check_keys
from specjax.schedules import FixedLength
from specjax.schedules.base import WIDTHS
from specjax.settings import Settings


@dataclasses.dataclass(frozen=True)
class Preset:
    name: str
    build: Callable[[Settings], Decoder]
    uses_draft_model: bool = False
    offload: str = "never"  # unless the settings say otherwise
    measures_width: bool = False  # the engine lowers the schedule's length as its clock advises


def fixed(settings: Settings, default: int = FixedLength.max_drafts) -> FixedLength:
    return FixedLength(default if settings.draft_length is None else settings.draft_length)


def with_draft_model(settings: Settings) -> Decoder:
    min_confidence = 0.4 if settings.draft_length is None else 0.0
    return Decoder(ModelDrafter(min_confidence), fixed(settings, 5))


def specstream(settings: Settings) -> Decoder:
    schedule = fixed(settings, max(WIDTHS))
    return Decoder(ModelDrafter() if settings.overlap == "never" else RunAhead(schedule.max_drafts), schedule)


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("plain", lambda s: Decoder()),
        Preset("ngram", lambda s: Decoder(NgramDrafter(s.ngram_min, s.ngram_max), fixed(s))),
        Preset("draft", with_draft_model, uses_draft_model=True),
        Preset("specstream", specstream, uses_draft_model=True, offload="auto", measures_width=True),
    )
}


def choose_preset(method: str | None, has_draft_model: bool) -> Preset:
    if method is None:
        method = "draft" if has_draft_model else "plain"
    check_keys([method], PRESETS, "method")
    if PRESETS[method].uses_draft_model and not has_draft_model:
        raise SpecjaxError(f"method {method!r} needs a draft model; name one with --draft-model")
    return PRESETS[method]
