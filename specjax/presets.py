"""Methods by name. This is the only file that knows which parts make which method."""

import dataclasses
from collections.abc import Callable

from specjax.decoder import Decoder
from specjax.drafters import ModelDrafter, NgramDrafter
from specjax.errors import SpecjaxError
from specjax.fields import check_keys
from specjax.schedules import FixedLength
from specjax.settings import Settings


@dataclasses.dataclass(frozen=True)
class Preset:
    name: str
    build: Callable[[Settings], Decoder]
    uses_draft_model: bool = False


def fixed(settings: Settings) -> FixedLength:
    return FixedLength() if settings.draft_length is None else FixedLength(settings.draft_length)


def with_draft_model(settings: Settings) -> Decoder:
    if settings.draft_length is None:
        return Decoder(ModelDrafter(min_confidence=0.4), FixedLength(5))
    return Decoder(ModelDrafter(), fixed(settings))


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("plain", lambda s: Decoder()),
        Preset("ngram", lambda s: Decoder(NgramDrafter(s.ngram_min, s.ngram_max), fixed(s))),
        Preset("draft", with_draft_model, uses_draft_model=True),
    )
}


def choose_preset(method: str | None, has_draft_model: bool) -> Preset:
    if method is None:
        method = "draft" if has_draft_model else "plain"
    check_keys([method], PRESETS, "method")
    if PRESETS[method].uses_draft_model and not has_draft_model:
        raise SpecjaxError(f"method {method!r} needs a draft model; name one with --draft-model")
    return PRESETS[method]
