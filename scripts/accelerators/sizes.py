"""How large the report's measurements are."""

import dataclasses
from typing import Any, NamedTuple

from scripts.common.random_models import MODELS, shape
from specjax.auto.tuner import OPTIMISTIC_EVERY
from specjax.models.config import ModelConfig

CONFIGS: dict[str, ModelConfig] = MODELS | {
    "tiny": shape(512, 128, 256, 2, 4, 2, 64),
    "tiny-qwen": shape(512, 128, 256, 1, 4, 2, 64, qk_norm=True),
    "tiny-draft": shape(512, 64, 128, 1, 4, 2, 64, tied_head=True),
}


class Batch(NamedTuple):
    batch: int  # rows
    context: int  # tokens that each row starts with


class Pair(NamedTuple):
    target: str
    draft: str


class Training(NamedTuple):
    method: str
    recipe: str  # a file in configs/
    model: str
    changes: dict[str, Any]  # to the recipe


@dataclasses.dataclass(frozen=True)
class Sizes:
    contexts: tuple[int, ...]
    widths: tuple[int, ...]
    matrices: tuple[tuple[int, int], ...]  # columns and depth
    matmul_rows: tuple[int, ...]
    rotated_bytes: int  # of KV or weights that the timed calls cycle through, so that no cache holds it
    llama: Pair
    qwen: Pair
    qwen_methods: tuple[str, ...] | None  # None is all of them.
    prompts: tuple[int, ...]
    batched: tuple[Batch, ...]
    alone: tuple[Batch, ...]
    restored: tuple[Batch, ...]  # where the ways of streaming are compared
    short: tuple[Batch, ...]
    room: int  # the most tokens that a row can gain while it is timed
    chunk: int
    bursts: int  # of which the first third warm up
    auto_bursts: int  # enough to include one in which `auto` tries a dropped drafter again
    training: tuple[Training, ...]


FULL = Sizes(
    contexts=(32768, 131072, 4096),
    widths=(8, 1, 4, 33),
    matrices=((4096, 4096), (4096, 12288), (24576, 4096)),
    matmul_rows=(1, 16, 64, 512),
    rotated_bytes=2**31,
    llama=Pair("Llama-3.1-8B", "Llama-3.2-1B"),
    qwen=Pair("Qwen3-8B", "Qwen3-0.6B"),
    qwen_methods=None,
    prompts=(131072, 32768),
    batched=(Batch(2, 131072), Batch(8, 32768)),
    alone=(Batch(1, 131072), Batch(1, 32768)),
    restored=(Batch(1, 131072), Batch(1, 32768)),
    short=(Batch(1, 1024), Batch(16, 1024)),
    room=4096,
    chunk=2048,
    bursts=9,
    auto_bursts=OPTIMISTIC_EVERY * 9 // 8,
    training=(
        Training("hspec", "hspec-qwen3-8b.yaml", "Qwen3-8B", {}),
        Training("memory", "memory-llama-3.1.yaml", "Llama-3.2-3B", {}),
    ),
)
TINY_HSPEC = {"length": 32, "anchors": 4, "vocabulary": 64, "mask_token": 0, "markov_rank": 4, "mamba_heads": 4}
TINY_HSPEC_LAYERS = {"fusion_layers": [0], "kv_layers": [0], "pattern": "mamba attention mlp"}
SMALL = Sizes(
    contexts=(512,),
    widths=(4,),
    matrices=((960, 960),),
    matmul_rows=(1,),
    rotated_bytes=2**22,
    llama=Pair("tiny", "tiny-draft"),
    qwen=Pair("tiny-qwen", "tiny-draft"),
    qwen_methods=("plain",),
    prompts=(600,),
    batched=(Batch(2, 1024),),
    alone=(),
    restored=(Batch(2, 1024),),
    short=(Batch(1, 128),),
    room=512,
    chunk=256,
    bursts=3,
    auto_bursts=3,
    training=(
        Training("hspec", "hspec-qwen3-8b.yaml", "tiny-qwen", TINY_HSPEC | TINY_HSPEC_LAYERS),
        Training("memory", "memory-llama-3.1.yaml", "tiny-draft", {"length": 32, "sinks": 4, "window": 8}),
    ),
)
