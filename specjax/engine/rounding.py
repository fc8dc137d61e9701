"""Which of an engine's weights are rounded, and to what."""

from dataclasses import replace
from typing import NamedTuple

from specjax.core.state import Params
from specjax.engine.settings import Settings
from specjax.models.quantize import with_draft_weights
from specjax.models.transformer import Model
from specjax_kernels import INT4, INT8, Quantization

ROUNDING_KEYS = {"int4": INT4, "int8": INT8}


class Rounding(NamedTuple):
    """None keeps a model in the engine's dtype, and makes no copy."""

    target: Quantization | None = None
    draft_model: Quantization | None = None
    copy: Quantization | None = None  # the target's `draft_weights`

    @classmethod
    def asked(cls, settings: Settings) -> "Rounding | None":
        """Returns what `int4` and `int8` ask for, or None if neither is set.

        A rounded target gets no copy, since it is already as fast as one.
        """
        for key, kind in ROUNDING_KEYS.items():
            if (whose := getattr(settings, key)) == "all":
                return cls(target=kind, draft_model=kind)
            if whose == "drafter":
                return cls(draft_model=kind, copy=kind)
        return cls() if settings.int4 or settings.int8 else None

    def describe(self) -> str | None:
        """Returns such a text as "int8 draft model, int4 copy", or None if nothing is rounded."""
        kinds = zip(self, self._fields, strict=True)
        return ", ".join(f"{kind.name} {whose.replace('_', ' ')}" for kind, whose in kinds if kind) or None


def with_copy_of(old: Params, new: Params) -> Params:
    """Gives new weights the old ones' copy, so that the two can be compared. Other values pass unchanged."""
    if not (isinstance(new, Params) and isinstance(new.target, Model)):
        return new
    return replace(new, target=replace(new.target, draft_weights=old.target.draft_weights))


def with_fresh_copy(params: Params) -> Params:
    """Rounds the target's copy again, if it has one. A stale one would draft badly, and raise no error."""
    if params.target.draft_weights is None:
        return params
    quantization = params.target.for_drafts().weight_dtype
    assert isinstance(quantization, Quantization)
    return replace(params, target=with_draft_weights(params.target, quantization))
