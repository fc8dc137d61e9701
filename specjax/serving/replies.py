"""Writes a call's answer in the OpenAI protocol, whole or in chunks."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from specjax.engine import Update
from specjax.engine.request_state import RequestState
from specjax.engine.results import accepted_length
from specjax.serving.logprobs import CompletionLogprobs, Json, chat_logprobs
from specjax.serving.protocol import Call
from specjax.text.tokenizer import Tokenizer


class Reply:
    """The answer to one call. `states` has one request for each of its choices, in order."""

    def __init__(
        self, call: Call, states: Sequence[RequestState], model: str, tokenizer: Tokenizer, drafts: int
    ) -> None:
        self._call, self._states, self._tokenizer, self._drafts = call, states, tokenizer, drafts
        self._completion_logprobs = [CompletionLogprobs(tokenizer) for _ in states]
        self._begun = set[int]()
        prefix = "chatcmpl" if call.is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self, updates: Sequence[Update]) -> Json:
        choices = [self._choice(update, "message", role="assistant") for update in joined(updates)]
        return self._body("chat.completion", choices) | {"usage": self._usage(), "metrics": self._metrics()}

    def chunks(self, updates: Sequence[Update], is_last: bool) -> list[Json]:
        """Returns a chunk for each choice that has updates. The stream's last chunk carries the metrics."""
        envelope, kind = self._call.envelope, "chat.completion.chunk"
        choices = []
        for update in joined(updates):
            if self._call.is_chat and update.index not in self._begun:  # The role has a chunk of its own.
                self._begun.add(update.index)
                choices.append(self._choice(Update(index=update.index, text=""), "delta", role="assistant"))
            choices.append(self._choice(update, "delta"))
        bodies = [self._body(kind, [choice]) for choice in choices]
        if envelope.include_usage:
            usage = self._usage() if envelope.continuous_usage_stats else None
            bodies = [body | {"usage": usage} for body in bodies]
            bodies += [self._body(kind, []) | {"usage": self._usage()}] * is_last
        if is_last:
            bodies[-1]["metrics"] = self._metrics()
        return bodies

    def _body(self, chat_object: str, choices: list[Json]) -> Json:
        kind = chat_object if self._call.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _choice(self, update: Update, chat_key: str, **role: str) -> Json:
        content: Json = {"text": update.text}
        if self._call.is_chat:
            content = {chat_key: role | {"content": update.text}}
        logprobs = None if update.logprobs is None else self._logprobs(update)
        reason = update.completion.finish_reason if update.completion else None
        return {"index": update.index, **content, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, update: Update) -> Json:
        if self._call.is_chat:
            return chat_logprobs(self._tokenizer, update.logprobs or ())
        return self._completion_logprobs[update.index].add(update)

    def _usage(self) -> Json:
        prompts = [state.stats for state in self._states[:: self._call.envelope.n]]
        read, made = (
            sum(each.prompt_tokens for each in prompts),
            sum(len(state.output) for state in self._states),
        )
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }

    def _metrics(self) -> Json:
        """Returns vLLM's counters, summed over the choices, and the fields that only specjax has."""
        stats = [state.stats for state in self._states]
        rounds, drafted, accepted = (
            sum(getattr(each, name) for each in stats) for name in ("rounds", "drafted", "accepted")
        )
        histograms = ([0] * (self._drafts + 1), *(each.acceptance_histogram for each in stats))
        speculation = {
            "mean_acceptance_length": accepted_length(accepted, rounds),
            "draft_acceptance_rate": accepted / max(drafted, 1),
            "acceptance_histogram": [sum(counts) for counts in zip_longest(*histograms, fillvalue=0)],
            "num_spec_steps": rounds,
            "num_accepted_draft_tokens": accepted,
            "num_draft_tokens": drafted,
            "num_spec_tokens": self._drafts,
        }
        own = {name: getattr(stats[0], name) for name in ("method", "lossless", "choice")}
        own["note"] = "; ".join(dict.fromkeys(each.note for each in stats if each.note)) or None
        return {"speculative_decoding": speculation | own}


def joined(updates: Sequence[Update]) -> Iterator[Update]:
    """Merges each choice's updates into one."""
    by_choice: dict[int, list[Update]] = {}
    for update in updates:
        by_choice.setdefault(update.index, []).append(update)
    for _, own in sorted(by_choice.items()):
        update = replace(own[-1], text="".join(each.text for each in own))
        if update.logprobs is not None:
            logprobs = [one for each in own for one in each.logprobs or ()]
            offsets = [one for each in own for one in each.text_offsets or ()]
            update = replace(update, logprobs=logprobs, text_offsets=offsets)
        yield update
