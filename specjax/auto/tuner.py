"""Corrects `auto`'s predicted prices by the clock, from the rounds that requests run anyway."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from specjax.auto.roofline import CORRECTIONS, Roofline
from specjax.core.state import Decision

# Standard deviations, all of logarithms.
FIRST_DOUBT, NOISE = 0.5, 0.08
MACHINE_DRIFT, PRICE_DRIFT = 0.05, 0.01  # in a burst
SURPRISING = 2.0  # deviations
MOST_CORRECTION = 5.0
HOPEFUL_EVERY = 32  # bursts
# Plain decoding pays these, so they are never in doubt for long.
ALWAYS_PAID = [Roofline._fields.index(name) for name in ("weights", "key")]


class PriceFilter:
    """An extended Kalman filter. Its last variable is the machine's speed, which drifts and decides nothing."""

    def __init__(self) -> None:
        self._mean = np.zeros(CORRECTIONS + 1)
        self._covariance = np.diag([FIRST_DOUBT**2] * CORRECTIONS + [1e4])
        self._drift = np.diag([PRICE_DRIFT**2] * CORRECTIONS + [MACHINE_DRIFT**2])
        self._sent, self._bursts = np.zeros(CORRECTIONS), 0

    def corrections(self) -> Any:
        """Now and then they are hopeful, or a price that was once put too high would never be paid again."""
        self._bursts += 1
        doubt = np.sqrt(self._covariance.diagonal()[:-1]).clip(max=FIRST_DOUBT)
        doubt[ALWAYS_PAID] = 0
        self._sent = self._mean[:-1] - doubt * (self._bursts % HOPEFUL_EVERY == 0)
        return self._sent.astype(np.float32)

    def record(self, rounds: Sequence[Decision], seconds: float) -> None:
        costs = np.array([each.cost for each in rounds], np.float64)
        if not (costs.size and costs.all()):
            return
        shares = np.append(np.sum([each.gradient for each in rounds], axis=0) / costs.sum(), 1.0)
        error = np.log(seconds / costs.sum()) - shares @ (self._mean - np.append(self._sent, 0.0))
        covariance = self._covariance + self._drift
        expected = shares @ covariance @ shares + NOISE**2
        # What no price could explain is put down to the machine: a stall, or another program taking a core.
        surprise = max(0.0, error**2 - SURPRISING**2 * expected)
        covariance[-1, -1] += surprise
        gain = covariance @ shares / (expected + surprise)
        self._mean += gain * error
        self._mean[:-1] = self._mean[:-1].clip(-MOST_CORRECTION, MOST_CORRECTION)
        self._covariance = covariance - np.outer(gain, shares @ covariance)
