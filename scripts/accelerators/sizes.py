"""How large the report's measurements are."""

import dataclasses
from typing import NamedTuple

from specjax.auto.tuner import OPTIMISTIC_EVERY


class Batch(NamedTuple):
    batch: int  # rows
    context: int  # tokens that each row starts with


@dataclasses.dataclass(frozen=True)
class Sizes:
    contexts: tuple[int, ...]
    widths: tuple[int, ...]
    matrices: tuple[tuple[int, int], ...]  # columns and depth
    matmul_rows: tuple[int, ...]
    rotated_bytes: int  # of KV or weights that the timed calls cycle through, so that no cache holds it
    models: tuple[str, str]
    layers: int | None
    long: Batch
    short: tuple[Batch, ...]
    streamed: tuple[Batch, ...]
    chunk: int
    bursts: int  # of which the first third warm up
    auto_bursts: int  # enough to include one in which `auto` tries a dropped drafter again


FULL = Sizes(
    contexts=(4096, 32768, 131072),
    widths=(1, 4, 8, 16, 33),
    matrices=((4096, 4096), (4096, 12288), (24576, 4096)),
    matmul_rows=(1, 16, 64, 512),
    rotated_bytes=2**31,
    models=("Qwen3-8B", "Qwen3-0.6B"),
    layers=None,
    long=Batch(1, 32768),
    short=(Batch(1, 1024), Batch(16, 1024)),
    streamed=(Batch(1, 16384), Batch(4, 16384)),
    chunk=2048,
    bursts=15,
    auto_bursts=OPTIMISTIC_EVERY * 3 // 2,
)
SMALL = Sizes(
    contexts=(512,),
    widths=(1, 4),
    matrices=((960, 960),),
    matmul_rows=(1,),
    rotated_bytes=2**22,
    models=("SmolLM2-360M", "SmolLM2-135M"),
    layers=1,
    long=Batch(1, 1024),
    short=(Batch(2, 128),),
    streamed=(Batch(1, 512),),
    chunk=256,
    bursts=6,
    auto_bursts=6,
)
