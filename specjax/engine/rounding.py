"""Which of an engine's weights are rounded, and to what."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax

from specjax.core.state import Params, networks_in
from specjax.drafters.vocabulary import with_draft_vocabulary
from specjax.engine.settings import Settings
from specjax.models.quantize import QUANTIZATIONS, with_draft_weights
from specjax.models.transformer import Model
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
    target = replace(new.target, draft_weights=old.target.draft_weights, kv_dtype=old.target.kv_dtype)
    return replace(new, target=target)


def with_fresh_copy(params: Params) -> Params:
    """Makes the target's copy and any likely heads again. Stale ones would draft badly, and raise no error."""

    def with_fresh_head(model: Model) -> Model:
        return with_draft_vocabulary(model, head.first + head.last) if (head := model.likely_head) else model

    if params.target.draft_weights is not None:
        quantization = params.target.for_drafts().weight_dtype
        assert isinstance(quantization, Quantization)
        params = replace(params, target=with_draft_weights(params.target, quantization))
    return map_models(with_fresh_head, params)


def map_models(function: Callable[[Model], Model], weights: Weights) -> Weights:
    return jax.tree.map(
        lambda node: function(node) if isinstance(node, Model) else node,
        weights,
        is_leaf=lambda node: hasattr(node, "config"),
    )
