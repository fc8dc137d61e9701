"""The settings of a training run. docs/training.md explains each key."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from specjax.core.state import MAX_DRAFTS
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_fields, choice, option

LAYER = re.compile(r"\d+|(\d?\d|100)%")
# They may change when a run resumes: they decide where and how fast it runs, not what it learns.
FREE_KEYS = (
    *("model", "init", "responses_file", "writing_batch", "micro_batch", "cache_bytes"),
    *("devices", "tensor_parallel", "backend", "checkpoint_minutes"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    model: str
    init: str | None = None
    seed: int = option(0, 0, 2**32 - 1)

    max_rows: int | None = option(None, 1)
    length: int = option(2048, 4, 2**20)
    held_out: int = option(64, 0)
    responses: str = choice("write", "write", "keep")
    response_tokens: int = option(1024, 2)
    temperature: float = option(0.0, 0, 1e6)
    responses_file: str | None = None
    writing_batch: int = option(32, 1, 4096)

    epochs: float = option(1.0, 1e-6, 1e6)
    steps: int | None = option(None, 1, 10**9)
    batch_size: int = option(8, 1, 2**16)
    micro_batch: int = option(1, 1, 2**16)
    cache_bytes: int = option(0, 0)
    optimizer: str = choice("adamw", "adamw", "muon")
    muon_rate: float | None = option(None, 1e-12, 1e30)
    muon_decay: float = option(0.1, 0, 1)
    learning_rate: float = option(6e-4, 1e-12, 1e30)
    warmup: float = option(0.04, 0, 1)
    weight_decay: float = option(0.01, 0, 1)
    clip: float = option(1.0, 1e-6, 1e30)
    evaluate_every: int = option(500, 1)
    checkpoint_minutes: float = option(30.0, 0, 1e6)

    dtype: str = choice("bfloat16", "bfloat16", "float32")
    devices: int | None = option(None, 1)
    tensor_parallel: int = option(1, 1)
    backend: str = "auto"

    def __post_init__(self) -> None:
        check_fields(self)
        for field in dataclasses.fields(self):
            if field.name.endswith("_layers") and (given := getattr(self, field.name)) is not None:
                object.__setattr__(self, field.name, layer_ids(field.name, given))


def settled_keys(recipe: Recipe) -> dict[str, Any]:
    """Returns the keys that a run keeps, with their values."""
    return {key: value for key, value in dataclasses.asdict(recipe).items() if key not in FREE_KEYS}


def layer_ids(key: str, given: object) -> tuple[int | str, ...]:
    """Reads layer numbers and shares of the depth from a list, or from text such as `[1, 9, 50%]`."""
    items = given.strip(" []").replace(",", " ").split() if isinstance(given, str) else given
    if (
        not isinstance(items, list | tuple)
        or not items
        or not all(LAYER.fullmatch(str(each)) for each in items)
    ):
        raise SpecjaxError(f"{key} must be a list of layer numbers, such as [1, 9, 50%], not {given!r}")
    return tuple(each if str(each).endswith("%") else int(each) for each in items)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockRecipe(Recipe):
    block_size: int = option(8, 2, MAX_DRAFTS + 1)
    anchors: int = option(512, 1, 2**20)
    vocabulary: int = option(32000, 2)
    fusion_layers: Sequence[int | str] | None = None
    mlp_size: int | None = option(None, 1, 2**20)
    window: int | None = option(None, 1, 2**24)
    mask_token: int | None = option(None, 0)
    cross_entropy: float = option(0.1, 0, 1)
    decay: float = option(4.0, 1e-3, 1e6)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HSpecRecipe(BlockRecipe):
    window: int | None = option(2048, 1, 2**24)
    pattern: str = "mamba mlp" + " mamba attention mlp" * 3
    kv_layers: Sequence[int | str] | None = None
    mamba_heads: int = option(48, 1, 4096)
    mamba_head_dim: int = option(64, 1, 4096)
    mamba_state: int = option(4, 1, 4096)
    mamba_groups: int = option(4, 1, 4096)
    markov_rank: int = option(256, 0, 2**14)
    confidence: float = option(0.0, 0, 1e6)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashRecipe(BlockRecipe):
    depth: int = option(5, 1, 256)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryRecipe(Recipe):
    sinks: int = option(128, 1, 2**16)
    window: int = option(128, 1, 2**16)
    ratio: int = option(4, 2, 2**16)
    reach: int | None = option(None, 4, 2**24)
    recompute: bool = True
    loss: str = choice("text", "text", "distill")


RECIPES: dict[str, type[Recipe]] = {"hspec": HSpecRecipe, "dflash": DFlashRecipe, "memory": MemoryRecipe}
