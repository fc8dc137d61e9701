"""Corrects `auto`'s predicted costs with the measured times of the rounds that requests run anyway."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from specjax.auto.explanation import Explanation
from specjax.auto.pricing import CORRECTIONS, RATES
from specjax.core.state import Info
from specjax.core.tuner import Load, Tuner

# Standard deviations, all of logarithms.
FIRST_DOUBT, NOISE = 0.5, 0.08
MACHINE_DRIFT, COST_DRIFT = 0.05, 0.01  # in a burst
SURPRISING = 2.0  # deviations
MOST_CORRECTION = 5.0
OPTIMISTIC_EVERY = 32  # bursts
# Plain decoding pays these, so they are never in doubt for long.
ALWAYS_PAID = [RATES.index(name) for name in ("per_pass", "per_key")]


class CostTuner(Tuner):
    """Estimates the corrections to the predicted costs with an extended Kalman filter.

    The filter's last variable is the machine's overall speed, which drifts and has no effect on the choice of
    plan.
    """

    def __init__(self, sources: Sequence[str]) -> None:
        self._sources = sources
        self._mean = np.zeros(CORRECTIONS + 1)
        self._covariance = np.diag([FIRST_DOUBT**2] * CORRECTIONS + [1e4])
        self._drift = np.diag([COST_DRIFT**2] * CORRECTIONS + [MACHINE_DRIFT**2])
        self._sent, self._bursts = np.zeros(CORRECTIONS), 0

    def explainer(self) -> Explanation:
        return Explanation(self._sources)

    def plan(self, load: Load) -> Any:
        """Returns the corrections for the next burst of rounds.

        Now and then they are optimistic, since a drafter whose cost was overestimated would otherwise never be
        measured again.
        """
        self._bursts += 1
        doubt = np.sqrt(self._covariance.diagonal()[:-1]).clip(max=FIRST_DOUBT)
        doubt[ALWAYS_PAID] = 0
        self._sent = self._mean[:-1] - doubt * (self._bursts % OPTIMISTIC_EVERY == 0)
        return self._sent.astype(np.float32)

    def record(self, rounds: Sequence[Info], seconds: float) -> None:
        costs = np.array([info.schedule.cost for info in rounds], np.float64)
        if self._bursts <= 1 or not costs.all():  # The first burst also touches its memory for the first time.
            return
        shares = np.append(np.sum([info.schedule.gradient for info in rounds], axis=0) / costs.sum(), 1.0)
        error = np.log(seconds / costs.sum()) - shares @ (self._mean - np.append(self._sent, 0.0))
        covariance = self._covariance + self._drift
        expected = shares @ covariance @ shares + NOISE**2
        # What no cost could explain is put down to the machine: a stall, or another program taking a core.
        surprise = max(0.0, error**2 - SURPRISING**2 * expected)
        covariance[-1, -1] += surprise
        gain = covariance @ shares / (expected + surprise)
        self._mean += gain * error
        self._mean[:-1] = self._mean[:-1].clip(-MOST_CORRECTION, MOST_CORRECTION)
        self._covariance = covariance - np.outer(gain, shares @ covariance)
