"""Drafters guess the next tokens."""

from specjax.drafters.ahead import RunAhead
from specjax.drafters.model import ModelDrafter
from specjax.drafters.ngram import NgramDrafter
from specjax.drafters.own import WindowDrafter
from specjax.drafters.top_pages import TopPageDrafter
from specjax.drafters.top_tokens import TopTokenDrafter

__all__ = ["ModelDrafter", "NgramDrafter", "RunAhead", "TopPageDrafter", "TopTokenDrafter", "WindowDrafter"]
