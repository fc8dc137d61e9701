"""Refuses a model whose leaves `jax.tree.map` has turned into something other than weights."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from specjax.models.transformer import Model
from specjax.utils.arrays import is_known
from specjax.utils.errors import SpecjaxError
from specjax_kernels import Quantized

REMEDY = "change the arrays under Transformers' names instead, and give them to load_model as weights="


def check_leaves(model: Model) -> None:
    """Checks dtypes always, and the canary's values unless they are traced."""
    if canary := model.canary:
        is_readable = canary.has_its_dtypes and is_known(canary.word) and is_known(canary.hashed)
        if not canary.has_its_dtypes or (is_readable and not jax.device_get(canary).is_intact):
            raise SpecjaxError(
                f"this model's int4 or int8 matrices went through arithmetic or a cast; {REMEDY}"
            )
    weight = model.embedding.weight
    if not isinstance(weight, Quantized) and not jax.tree_util.all_leaves([weight]):  # It is packed.
        for leaf in jax.tree.leaves(weight):
            if leaf.dtype != model.dtype:
                raise SpecjaxError(
                    f"this model was packed in {model.dtype}, but cast to {leaf.dtype}; {REMEDY}"
                )


def failing_if_broken(model: Model) -> Model:
    """Makes the logits NaN if the canary is broken, since under `jit` nothing can raise."""
    if model.canary is None:
        return model
    return replace(model, norm=jnp.where(model.canary.is_intact, model.norm, jnp.nan))
