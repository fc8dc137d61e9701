"""Tells a user what `auto` chose for a request, and why."""

from collections.abc import Sequence

import numpy as np

from specjax.core.state import Info

LONG_BACKLOG = 256  # tokens


class Explanation:
    """Collects statistics over one request's rounds, and turns them into a sentence."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._sources, self._rounds, self._planned, self._streamed = sources, 0, 0, False
        self._used = np.zeros((len(sources), 3), np.int64)  # rounds, drafted and accepted
        self._grounds = np.zeros((len(sources), 2))  # sums of forecast speed-ups, and of chances
        self._backlogs = np.zeros(len(sources))

    def add(self, info: Info, row: int, accepted: int) -> None:
        decision, drafted = info.schedule, int(info.drafted[row])
        self._rounds += 1
        self._streamed |= bool(info.host_bytes_read[row])
        self._used[decision.sources[row]] += drafted > 0, drafted, accepted
        self._planned += bool(decision.chances[row].any())
        self._grounds += np.stack([decision.speedups, decision.chances[row]], axis=1)
        self._backlogs = np.asarray(decision.backlogs[row])

    def explain(self) -> str | None:
        if not self._rounds:
            return None
        reasons = [self._reason(index) for index in range(len(self._sources))]
        if resting := self._rounds - self._used[:, 0].sum():
            reasons.append(f"no drafts in {resting}")
        streamed = " History was streamed from host memory." * self._streamed
        return f"Of {self._rounds} rounds: {'; '.join(reasons)}.{streamed}"

    def _reason(self, index: int) -> str:
        (rounds, drafted, accepted), (speedup, chance) = (
            self._used[index],
            self._grounds[index] / max(self._planned, 1),
        )
        name, backlog = self._sources[index], self._backlogs[index]
        if index == 0:  # Its forecast changes with each match, so the mean says little.
            outcome = f"{accepted} of {drafted} drafts kept" if rounds else "no match was expected to pay"
            return f"{name} in {rounds} ({outcome})"
        grounds = f"forecast {speedup:.2f}x at {chance:.0%} acceptance"
        if rounds:
            return f"{name} in {rounds} ({accepted} of {drafted} drafts kept, {grounds})"
        if np.isinf(backlog):
            return f"{name} in 0 (past its context)"
        if not self._planned:
            return f"{name} in 0 (no draft could pay)"
        unread = f", with {backlog:.0f} tokens to read first" if backlog > LONG_BACKLOG else ""
        return f"{name} in 0 ({grounds}{unread})"
