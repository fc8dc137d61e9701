"""Drafters guess the next tokens."""

from specjax.drafters.ahead import RunAhead
from specjax.drafters.block import BlockDrafter, HybridDrafter
from specjax.drafters.eagle import EagleDrafter
from specjax.drafters.levels import TwoLevelDrafter
from specjax.drafters.memory import MemoryDrafter
from specjax.drafters.model import ModelDrafter
from specjax.drafters.ngram import NgramDrafter
from specjax.drafters.quantized import QuantizedDrafter
from specjax.drafters.suffix import SuffixDrafter
from specjax.drafters.top_pages import TopPageDrafter
from specjax.drafters.top_tokens import TopTokenDrafter
from specjax.drafters.window import WindowDrafter

__all__ = [
    "BlockDrafter",
    "EagleDrafter",
    "HybridDrafter",
    "MemoryDrafter",
    "ModelDrafter",
    "NgramDrafter",
    "QuantizedDrafter",
    "RunAhead",
    "SuffixDrafter",
    "TopPageDrafter",
    "TopTokenDrafter",
    "TwoLevelDrafter",
    "WindowDrafter",
]
