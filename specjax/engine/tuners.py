"""The tuners of all of a decoder's parts, driven as one."""

from collections.abc import Sequence
from typing import Any

from specjax.core.decoder import Decoder
from specjax.core.state import Info, Params
from specjax.core.tuner import Explainer, Load
from specjax.utils.hosts import host_count


class Tuners:
    def __init__(self, decoder: Decoder, params: Params) -> None:
        self.each = decoder.tuners(params)

    def plan(self, load: Load = Load()) -> list[Any]:
        """Returns what `Decoder.tune` takes."""
        return [tuner and tuner.plan(load) for tuner in self.each]

    def record(self, rounds: Sequence[Info], seconds: float) -> None:
        if rounds and host_count() == 1:  # Several hosts' clocks would disagree.
            for tuner in filter(None, self.each):
                tuner.record(rounds, seconds)

    def explainers(self) -> list[Explainer]:
        """Makes the explainers that follow one new request."""
        return [explainer for tuner in self.each if tuner and (explainer := tuner.explainer())]
