"""The mutable state around the pure decoder: a core that batches token ids, and `Engine`, which adds text."""

from specjax.engine.engine import Engine
from specjax.engine.request import Request
from specjax.engine.results import Completion, Logprob, PromptLogprob, Stats, Update

__all__ = ["Completion", "Engine", "Logprob", "PromptLogprob", "Request", "Stats", "Update"]
