"""One request's progress on the host."""

import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

from specjax.engine.account import Account
from specjax.engine.request import Request
from specjax.engine.results import Completion, Stats, Update
from specjax.sampling import Sampling
from specjax.state import Info
from specjax.text.stream import TextStream

# The updates for one caller's requests. None means that they were lost.
Outbox: TypeAlias = deque[Update | None]


class Job:
    """Turns a row's tokens into updates, which it appends to `outbox`."""

    def __init__(
        self,
        index: int,
        request: Request,
        prompt: list[int],
        horizon: int,
        limit: int,
        eos_ids: Collection[int],
        text: TextStream,
        stats: Stats,
        outbox: Outbox,
        account: Account | None,
    ) -> None:
        self.index, self.request, self.prompt, self.limit, self.stats = index, request, prompt, limit, stats
        self.horizon, self.prefilled = horizon, 0
        self.output: list[int] = []
        self.finished = False
        self._eos_ids = () if request.ignore_eos else eos_ids
        self._text, self._outbox, self._account = text, outbox, account
        self._first_token_time = 0.0

    def sampling(self, default_seed: int, lengths_vary: bool) -> Sampling:
        """Where clocks or other rows decide the drafts, only coupling lets a seed repeat its tokens."""
        request = self.request
        return Sampling(
            temperature=request.temperature,
            top_k=min(request.top_k, 2**31 - 1),
            top_p=request.top_p,
            min_p=request.min_p,
            repetition_penalty=request.repetition_penalty,
            seed=default_seed if request.seed is None else int(request.seed) % 2**32,
            ignore_eos=request.ignore_eos,
            coupled=lengths_vary and request.seed is not None,
        )

    def abort(self) -> None:
        if not self.finished:
            self.finished = True
            self._outbox.append(None)

    def add_prefill(self, count: int, seconds: float, tokens: Sequence[int]) -> None:
        self.prefilled += count
        self.stats = replace(self.stats, prefill_seconds=self.stats.prefill_seconds + seconds)
        if tokens:
            self._first_token_time = time.perf_counter()
            self._publish(self._keep(tokens))

    def add_round(self, info: Info, row: int) -> None:
        before, stats = len(self.output), self.stats
        text = self._keep(info.tokens[row, : info.emitted[row]].tolist())
        drafted, accepted = int(info.drafted[row]), len(self.output) - before - 1
        if self._account and info.decision:
            self._account.add(info.decision, row, drafted, accepted)
        histogram = [*stats.acceptance_histogram, *[0] * (drafted + 1 - len(stats.acceptance_histogram))]
        histogram[accepted] += 1
        self.stats = replace(
            stats,
            acceptance_histogram=tuple(histogram),
            rounds=stats.rounds + 1,
            drafted=stats.drafted + drafted,
            accepted=stats.accepted + accepted,
            kv_bytes_read=stats.kv_bytes_read + int(info.kv_bytes_read[row]),
            host_bytes_read=stats.host_bytes_read + int(info.host_bytes_read[row]),
            decode_seconds=time.perf_counter() - self._first_token_time,
        )
        self._publish(text)

    @property
    def _stopped(self) -> bool:
        return self._text.stopped or self.output[-1] in self._eos_ids

    def _keep(self, tokens: Sequence[int]) -> str:
        """Takes tokens one at a time, so that nothing past a stop reaches the text, ids or counters."""
        text = ""
        for token in tokens:
            self.output.append(token)
            if token not in self._eos_ids:
                text += self._text.push(token)
            if self._stopped:
                break
        return text

    def _publish(self, text: str) -> None:
        completion = None
        if self._stopped or len(self.prompt) + len(self.output) >= self.limit:
            self.finished = True
            text += self._text.flush()
            completion = Completion(
                text=self._text.text,
                token_ids=self.output,
                finish_reason="stop" if self._stopped else "length",
                stats=replace(self.stats, choice=self._account.explain(self.stats) if self._account else None),
            )
        if text or completion:
            self._outbox.append(Update(index=self.index, text=text, completion=completion))
