"""One request's progress on the host."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from specjax.core.generate import NOT_FINITE
from specjax.core.state import Info
from specjax.core.tuner import Explainer
from specjax.engine.request import Request
from specjax.engine.results import Completion, Logprob, Stats, Update
from specjax.sampling.settings import RowSampling, Sampling, for_rows
from specjax.text.stream import TextStream
from specjax.utils.errors import NonFiniteLogits

# It takes a request's updates. None means that the rest are lost.
Deliver: TypeAlias = Callable[[Update | None], None]


class RequestState:
    """Turns a row's tokens into updates."""

    def __init__(
        self,
        index: int,
        request: Request,
        prompt: list[int],
        limit: int,
        eos_ids: Collection[int],
        text: TextStream,
        stats: Stats,
        deliver: Deliver,
        explainers: list[Explainer],
    ) -> None:
        self.index, self.request, self.prompt, self.limit, self.stats = index, request, prompt, limit, stats
        self.prefilled = 0
        self.output: list[int] = []
        self.finished = False
        self._eos_ids = () if request.ignore_eos else eos_ids
        self._text, self._deliver, self._explainers = text, deliver, explainers
        self._logprobs: list[Logprob] | None = None if request.logprobs is None else []
        self._published, self._decode_start, self._clock_restarted = 0, 0.0, False

    def sampling(self, default_seed: int, lengths_vary: bool) -> RowSampling:
        """Where clocks or other rows decide the drafts, only coupling lets a seed repeat its tokens."""
        request = self.request
        sampling = Sampling(
            temperature=request.effective_temperature,
            top_k=min(request.top_k, 2**31 - 1),
            top_p=request.top_p,
            min_p=request.min_p,
            repetition_penalty=request.repetition_penalty,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=request.logit_bias,
            seed=default_seed if request.seed is None else int(request.seed),
            ignore_eos=request.ignore_eos,
            coupled=lengths_vary and request.seed is not None,
        )
        logprobs: Any = np.array([-1 if request.logprobs is None else request.logprobs], np.int32)
        return replace(for_rows(sampling, 1, np), logprobs=logprobs)

    def abort(self) -> None:
        if not self.finished:
            self.finished = True
            self._deliver(None)

    def fail(self) -> None:
        """The target's logits were not finite, so the device has ended the row."""
        self._deliver(Update(index=self.index, text="", error=NonFiniteLogits(NOT_FINITE)))
        self.finished = True

    def skip_prefill(self, count: int) -> None:
        self.prefilled, self.stats = count, replace(self.stats, cached_tokens=count)

    def add_prefill(self, count: int, seconds: float, info: Info, row: int) -> None:
        self.prefilled += count
        self.stats = replace(self.stats, prefill_seconds=self.stats.prefill_seconds + seconds)
        if info.emitted[row]:
            self._decode_start = time.perf_counter()
            self._publish(self._keep(info, row))

    def restart_clock_once(self, now: float) -> None:
        """Leaves the wait for other rows' prompts out of `decode_seconds`."""
        if not self._clock_restarted:
            self._decode_start, self._clock_restarted = now, True

    def add_round(self, info: Info, row: int) -> None:
        before, stats = len(self.output), self.stats
        text = self._keep(info, row)
        drafted, accepted = int(info.drafted[row]), len(self.output) - before - 1
        for explainer in self._explainers:
            explainer.add(info, row, accepted)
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
            decode_seconds=time.perf_counter() - self._decode_start,
        )
        self._publish(text)

    @property
    def _stopped(self) -> bool:
        return self._text.stopped or self.output[-1] in self._eos_ids

    def _keep(self, info: Info, row: int) -> str:
        """Takes tokens one at a time, so that nothing past a stop reaches the text, ids or counters."""
        text = ""
        for place, token in enumerate(info.tokens[row, : info.emitted[row]].tolist()):
            self.output.append(token)
            if self._logprobs is not None and info.logprobs is not None:
                own, ids, values = (each[row, place] for each in info.logprobs)
                top = dict(zip(ids[: self.request.logprobs].tolist(), values.tolist(), strict=False))
                self._logprobs.append(Logprob(token_id=token, logprob=float(own), top=top))
            if token not in self._eos_ids:
                text += self._text.push(token)
            if self._stopped:
                break
        return text

    def _publish(self, text: str) -> None:
        completion = None
        if self._stopped or len(self.prompt) + len(self.output) >= self.limit:
            text += self._text.flush()
            is_cut = not self._stopped and len(self.output) < self.request.max_tokens
            notes = [
                self.stats.note,
                f"the answer was cut where the context of {self.limit} tokens ends" * is_cut,
            ]
            self.stats = replace(
                self.stats,
                choice=" ".join(filter(None, (each.explain() for each in self._explainers))) or None,
                note="; ".join(filter(None, notes)) or None,
            )
            completion = Completion(
                text=self._text.text,
                token_ids=self.output,
                finish_reason="stop" if self._stopped else "length",
                stats=self.stats,
                logprobs=self._logprobs,
            )
        if text or completion:
            logprobs = None if self._logprobs is None else self._logprobs[self._published :]
            self._published = len(self.output)
            self._deliver(Update(index=self.index, text=text, completion=completion, logprobs=logprobs))
        if completion:  # Only now, so that an interrupt before the delivery still aborts the job.
            self.finished = True
