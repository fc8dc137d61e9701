"""The stateful edge around the pure decoder: text, queues, pages and stop strings."""

from specjax.engine.engine import Engine
from specjax.engine.request import Request
from specjax.engine.results import Completion, Logprob, Stats, Update

__all__ = ["Completion", "Engine", "Logprob", "Request", "Stats", "Update"]
