"""Drafters guess the tokens that the target then verifies."""

from specjax.drafters.ahead import RunAhead
from specjax.drafters.model import ModelDrafter
from specjax.drafters.ngram import NgramDrafter

__all__ = ["ModelDrafter", "NgramDrafter", "RunAhead"]
