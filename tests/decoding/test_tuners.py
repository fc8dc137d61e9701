"""SpecStream's two tuners, against a made-up clock."""

import collections

import numpy as np
import pytest

from specjax.core.state import Info
from specjax.core.tuner import Load
from specjax.drafters.overlap import OverlapGate
from specjax.schedules.measured import LengthTuner

LOAD, LINK = Load(rows=1, tokens=1000), 1e9


def simulate(tuner, bursts, seconds, rate=0.7, host_bytes=0.0):
    """The (width, drafts ahead) of each burst. A tuner decides one of them."""
    random, planned = np.random.default_rng(0), []
    for _ in range(bursts):
        value = int(tuner.plan(LOAD))
        width, ahead = (value, 0) if isinstance(tuner, LengthTuner) else (3, value)
        emitted = min(random.geometric(1 - rate), width + 1)
        info = Info(*map(np.array, ([[0]], [emitted], [width], [0.0], [host_bytes])))
        tuner.record([info], seconds(width, ahead) * random.uniform(0.99, 1.01))
        planned.append((width, ahead))
    return planned


def usual(planned):
    return collections.Counter(planned).most_common(1)[0][0]


@pytest.mark.parametrize(
    ("verify", "rate", "best"),
    [(1.0, 0.3, 1), (100.0, 0.9, 7), (4.0, 0.75, 3)],
    ids=["useless", "streaming", "even"],
)
def test_the_width_follows_costs_and_acceptance(verify, rate, best):
    planned = simulate(LengthTuner(), 200, lambda width, _: verify + width, rate)
    assert usual(planned[100:])[0] == best


def test_the_width_recovers_when_costs_change():
    tuner = LengthTuner()
    assert usual(simulate(tuner, 100, lambda width, _: width**2, 0.9))[0] == 1
    assert usual(simulate(tuner, 500, lambda width, _: 1 + width / 100, 0.9)[400:])[0] == 7


@pytest.mark.parametrize(("transfer", "ahead"), [(0.0, 0), (0.015, 0), (0.035, 2), (1.0, 3)])
def test_drafting_ahead_is_bounded_by_the_slack(transfer, ahead):
    """Apart from its transfers, a round of four passes takes 40 ms."""
    planned = simulate(OverlapGate(LINK), 30, lambda *_: transfer + 0.04, host_bytes=transfer * LINK)
    assert planned[0] == (3, 0)
    assert set(planned[10:]) == {(3, ahead)}


@pytest.mark.parametrize(("slowdown", "least", "most"), [(1.02, 0.95, 1), (1.08, 0.01, 0.05)])
def test_drafting_ahead_backs_off_if_rounds_slow_by_over_five_percent(slowdown, least, most):
    planned = simulate(
        OverlapGate(LINK), 500, lambda _, ahead: slowdown if ahead else 1.0, host_bytes=0.9 * LINK
    )
    assert least <= np.mean([ahead > 0 for _, ahead in planned]) <= most
