"""Which of an engine's weights are rounded, and to what."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax

from specjax.core.state import Params, networks_in
from specjax.drafters.vocabulary import with_draft_vocabulary
from specjax.engine.settings import Settings
from specjax.models.from_arrays import model_from_arrays
from specjax.models.in_memory import Arrays
from specjax.models.quantize import QUANTIZATIONS, with_draft_weights
from specjax.models.sizes import draft_weight_bytes, weight_bytes
from specjax.models.transformer import Model
from specjax.utils.errors import SpecjaxError
from specjax.utils.free_memory import require_memory
from specjax_kernels import Quantization

Weights = TypeVar("Weights")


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
        for key, kind in QUANTIZATIONS.items():
            if (whose := getattr(settings, key)) == "all":
                return cls(target=kind, draft_model=kind)
            if whose == "drafter":
                return cls(draft_model=kind, copy=kind)
        return cls() if settings.int4 or settings.int8 else None

    def describe(self, kv_dtype: str = "auto") -> str | None:
        """Returns such a text as "int8 draft model, int4 copy, int8 KV", or None if nothing is rounded."""
        kinds = zip(self, self._fields, strict=True)
        weights = [f"{kind.name} {whose.replace('_', ' ')}" for kind, whose in kinds if kind]
        return ", ".join(weights if kv_dtype == "auto" else [*weights, f"{kv_dtype} KV"]) or None


def with_copy_of(old: Params, new: Params) -> Params:
    """Gives new weights the old ones' KV dtype and what was derived from them, so that the two can be compared.

    Other values pass unchanged.
    """
    if not (isinstance(new, Params) and isinstance(new.target, Model)):
        return new
    heads = (each.likely_head for each in networks_in(old) if isinstance(each, Model))
    new = map_models(lambda model: replace(model, likely_head=next(heads, None)), new)
    has_copy = old.target.draft_weights is not None or new.target.draft_weights is not None
    canary = old.target.canary if has_copy else new.target.canary
    target = replace(
        new.target, draft_weights=old.target.draft_weights, canary=canary, kv_dtype=old.target.kv_dtype
    )
    return replace(new, target=target)


def with_fresh_copy(params: Params) -> Params:
    """Makes the target's copy and any likely heads again. Stale ones would draft badly, and raise no error."""

    def refreshed(model: Model) -> Model:
        head, rounding = model.likely_head, model.for_drafts().weight_dtype
        model = replace(model, likely_head=None)  # As it was at loading, so that the same programs serve.
        if model.draft_weights is not None:
            assert isinstance(rounding, Quantization)
            model = with_draft_weights(model, rounding)
        return with_draft_vocabulary(model, head.first + head.last) if head else model

    return map_models(refreshed, params)


def with_arrays(model: Model, arrays: Arrays) -> Model:
    """Returns a model that is stored and split like this one, with the arrays for its weights and no copy."""
    if form := model.config.format:
        raise SpecjaxError(
            f"the model came from a quantized checkpoint ({form.name}), which arrays cannot update; "
            "start the engine from the unquantized model"
        )
    rounding = model.weight_dtype if isinstance(model.weight_dtype, Quantization) else None
    parallel, drafts = model.parallel, model.for_drafts().weight_dtype
    needed = weight_bytes(parallel, model.weight_dtype)
    if model.draft_weights is not None and isinstance(drafts, Quantization):
        needed += draft_weight_bytes(parallel, drafts)
    remedy = "free the trainer's memory first, or use more devices"
    require_memory(needed, parallel.devices, "the new weights beside the old ones", remedy)
    return model_from_arrays(arrays, parallel, model.dtype, model.backend, rounding)


def map_models(function: Callable[[Model], Model], weights: Weights) -> Weights:
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, Model) else node,
        weights,
        is_leaf=lambda node: hasattr(node, "config"),
    )
