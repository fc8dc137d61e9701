"""Names some of a model's attention heads."""

from typing import TypeAlias

import numpy as np

from specjax.models.config import ModelConfig
from specjax.utils.errors import SpecjaxError, quoted

HeadIds: TypeAlias = tuple[tuple[int, int], ...]  # (layer, query head), both from 0


def layers_of(heads: HeadIds) -> tuple[int, ...]:
    return tuple(sorted({layer for layer, _ in heads}))


def as_head_ids(pairs: object) -> HeadIds:
    """Checks and converts any sequence of (layer, head) pairs, such as lists read from JSON."""
    try:
        heads = np.array(pairs)
    except ValueError:
        heads = np.array(None)
    if heads.shape != (0,) and (heads.shape[1:] != (2,) or heads.dtype.kind not in "iu" or (heads < 0).any()):
        raise SpecjaxError(f"heads must be pairs of (layer, head), each from 0, not {quoted(pairs)}")
    return tuple((layer, head) for layer, head in heads.tolist())


def check_heads(heads: HeadIds, config: ModelConfig) -> None:
    for layer, head in heads:
        if layer >= config.num_layers or head >= config.num_heads:
            raise SpecjaxError(
                f"there is no head {head} in layer {layer} of a model with {config.num_layers} layers of "
                f"{config.num_heads} heads; calibrate for these models"
            )
