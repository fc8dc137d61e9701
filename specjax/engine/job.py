"""One request's progress on the host."""

import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

from specjax.engine.request import Request
from specjax.engine.results import Completion, Stats, Update
from specjax.sampling import Sampling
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
    ) -> None:
        self.index, self.request, self.prompt, self.limit, self.stats = index, request, prompt, limit, stats
        self.horizon, self.prefilled = horizon, 0
        self.output: list[int] = []
        self.finished = False
        self._eos_ids = () if request.ignore_eos else eos_ids
        self._text, self._outbox = text, outbox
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

    def add_round(self, tokens: Sequence[int], drafted: int, kv_bytes_read: int, host_bytes_read: int) -> None:
        before, stats = len(self.output), self.stats
        text = self._keep(tokens)
        self.stats = replace(
            stats,
            rounds=stats.rounds + 1,
            drafted=stats.drafted + drafted,
            accepted=stats.accepted + len(self.output) - before - 1,
            kv_bytes_read=stats.kv_bytes_read + kv_bytes_read,
            host_bytes_read=stats.host_bytes_read + host_bytes_read,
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
                stats=self.stats,
            )
        if text or completion:
            self._outbox.append(Update(index=self.index, text=text, completion=completion))
