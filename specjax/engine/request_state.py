"""One request's text, stop strings and counters."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from specjax.core.generate import NOT_FINITE
from specjax.core.tuner import Explainer
from specjax.engine.core_request import CoreOutput, CoreRequest
from specjax.engine.request import Request
from specjax.engine.results import Completion, Logprob, PromptLogprob, Stats, Update
from specjax.text.stream import TextStream
from specjax.utils.errors import NonFiniteLogits

# It is called with each of a request's updates, or with None if the request is aborted.
Deliver: TypeAlias = Callable[[Update | None], None]


class RequestState:
    """Turns the core's outputs for one request into updates.

    The core may run past a stop string. `output` and `stats` hold only what came up to it.
    """

    def __init__(
        self,
        index: int,
        request: Request,
        core_request: CoreRequest,
        text: TextStream,
        stats: Stats,
        deliver: Deliver,
        explainers: list[Explainer],
    ) -> None:
        self.index, self.request, self.core_request, self.stats = index, request, core_request, stats
        self.output: list[int] = []
        self.finished = False
        self.finish_reason: str | None = None  # unless it is aborted or fails
        self._text, self._deliver, self._explainers = text, deliver, explainers
        self._logprobs: list[Logprob] | None = None if request.logprobs is None else []
        self._text_offsets: list[int] = []  # one for each of the logprobs
        self._delivered = 0  # tokens

    @property
    def prompt_logprobs(self) -> list[PromptLogprob | None] | None:
        """They are whole by the first update."""
        return None if self.request.prompt_logprobs is None else [None, *self.core_request.scores]

    def abort(self) -> None:
        if not self.finished:
            self.finished = True
            self._deliver(None)

    def add(self, output: CoreOutput) -> None:
        """Takes the tokens of one pass, and delivers an update if they give text or end the request."""
        if output.tokens:
            before = len(self.output)
            text = self._keep(output)
            if before:
                self._count_round(output, accepted=len(self.output) - before - 1)
            else:
                own = output.request
                self.stats = replace(
                    self.stats,
                    cached_tokens=own.cached_tokens,
                    preemptions=own.preemptions,
                    prefill_seconds=own.prefill_seconds,
                )
            if self._text.stopped or output.finish_reason in ("stop", "length"):
                text += self._text.flush()
                self._send(text, self._complete(self._text.stopped or output.finish_reason == "stop"))
                self.finished = True  # Only now, so that an interrupt before the delivery still aborts it.
            elif text:
                self._send(text)
        if output.finish_reason == "error" and not self.finished:
            matcher = self.core_request.matcher
            error = (matcher and matcher.error) or NonFiniteLogits(NOT_FINITE)
            self._deliver(Update(index=self.index, text="", error=error))
            self.finished = True

    def _keep(self, output: CoreOutput) -> str:
        """Takes tokens one at a time, so that nothing past a stop reaches the text, ids or counters."""
        text, eos_place = "", len(output.tokens) - 1 if output.finish_reason == "stop" else None
        for place, token in enumerate(output.tokens):
            self.output.append(token)
            if self._logprobs is not None and output.info.logprobs is not None:
                own, ids, values = (each[output.row, place] for each in output.info.logprobs)
                top = dict(zip(ids[: self.request.logprobs].tolist(), values.tolist(), strict=False))
                self._logprobs.append(Logprob(token_id=token, logprob=float(own), top=top))
                self._text_offsets.append(self._text.offset(token))
            if place != eos_place or self.request.include_stop_str_in_output:
                text += self._text.push(token, may_stop=len(self.output) > self.request.min_tokens)
            if self._text.stopped:
                break
        return text

    def _count_round(self, output: CoreOutput, accepted: int) -> None:
        info, row, stats = output.info, output.row, self.stats
        for explainer in self._explainers:
            explainer.add(info, row, accepted)
        drafted = int(info.drafted[row])
        histogram = [*stats.acceptance_histogram, *[0] * (drafted + 1 - len(stats.acceptance_histogram))]
        histogram[accepted] += 1
        counters: dict[str, Any] = {
            "acceptance_histogram": tuple(histogram),
            "preemptions": output.request.preemptions,
            "rounds": stats.rounds + 1,
            "drafted": stats.drafted + drafted,
            "accepted": stats.accepted + accepted,
            "kv_bytes_read": stats.kv_bytes_read + int(info.kv_bytes_read[row]),
            "host_bytes_read": stats.host_bytes_read + int(info.host_bytes_read[row]),
            "decode_seconds": time.perf_counter() - output.request.decode_start,
        }
        self.stats = Stats(**vars(stats) | counters)  # `replace` is slower, and this runs in every round.

    def _complete(self, is_stopped: bool) -> Completion:
        notes = [self.stats.note]
        if not is_stopped and len(self.output) < self.request.max_tokens:
            notes.append(f"the answer was cut where the context of {self.core_request.max_length} tokens ends")
        self.stats = replace(
            self.stats,
            choice=" ".join(filter(None, (each.explain() for each in self._explainers))) or None,
            note="; ".join(filter(None, notes)) or None,
        )
        reason: Literal["stop", "length"] = "stop" if is_stopped else "length"
        self.finish_reason = reason
        return Completion(
            text=self._text.text,
            token_ids=self.output,
            finish_reason=reason,
            stats=self.stats,
            logprobs=self._logprobs,
            prompt_logprobs=self.prompt_logprobs,
        )

    def _send(self, text: str, completion: Completion | None = None) -> None:
        logprobs, offsets = None, None
        if self._logprobs is not None:
            logprobs, offsets = self._logprobs[self._delivered :], self._text_offsets[self._delivered :]
        ids, self._delivered = self.output[self._delivered :], len(self.output)
        self._deliver(
            Update(
                index=self.index,
                text=text,
                completion=completion,
                token_ids=ids,
                logprobs=logprobs,
                text_offsets=offsets,
            )
        )
