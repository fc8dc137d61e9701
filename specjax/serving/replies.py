"""Writes a call's answer in the OpenAI protocol, whole or in chunks."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from specjax.engine import Update
from specjax.engine.request_state import RequestState
from specjax.engine.results import accepted_length
from specjax.serving.choices import ChatChoice, CompletionChoice, about_prompt
from specjax.serving.logprobs import Json
from specjax.serving.parsing import Layout
from specjax.serving.protocol import Call
from specjax.serving.service import Service


class Reply:
    """The answer to one call. `states` has one request for each of its choices, in order."""

    def __init__(self, call: Call, states: Sequence[RequestState], service: Service, layout: Layout) -> None:
        self._call, self._states, self._drafts = call, states, service.max_drafts
        self._tokenizer = tokenizer = service.tokenizer
        self._choices = [
            ChatChoice(call, each, tokenizer, layout)
            if call.is_chat
            else CompletionChoice(call, each, tokenizer)
            for each in states
        ]
        self._has_reasoning, self._has_begun = layout.reasoning is not None, False
        self.id = f"{'chatcmpl' if call.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": self.id, "created": int(time.time()), "model": service.name}

    def whole(self, updates: Sequence[Update]) -> Json:
        choices = [self._choices[update.index].whole(update) for update in joined(updates)]
        return self._body("chat.completion", choices) | {"usage": self._usage(), "metrics": self._metrics()}

    def chunks(self, updates: Sequence[Update], is_last: bool) -> list[Json]:
        """Returns a chunk for each choice that has updates. The stream's last chunk carries the metrics."""
        envelope, kind = self._call.envelope, "chat.completion.chunk"
        choices = [each for update in joined(updates) for each in self._choices[update.index].chunks(update)]
        bodies = [self._body(kind, [choice]) for choice in choices]
        if envelope.include_usage:
            usage = self._usage() if envelope.continuous_usage_stats else None
            bodies = [body | {"usage": usage} for body in bodies]
            bodies += [self._body(kind, []) | {"usage": self._usage()}] * is_last
        if is_last:
            bodies[-1]["metrics"] = self._metrics()
        return bodies

    def _body(self, chat_object: str, choices: list[Json]) -> Json:
        body = self._head | {
            "object": chat_object if self._call.is_chat else "text_completion",
            "choices": choices,
        }
        if self._call.is_chat and not self._has_begun:
            self._has_begun = True
            body |= about_prompt(self._call, self._states[choices[0]["index"]], self._tokenizer)
        return body

    def _usage(self) -> Json:
        prompts = [state.stats for state in self._states[:: self._call.envelope.n]]
        read, made = sum(each.prompt_tokens for each in prompts), sum(each.tokens for each in self._choices)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }
        if self._has_reasoning:
            thought = sum(each.reasoning_tokens for each in self._choices)
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return usage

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
        ids = [one for each in own for one in each.token_ids]
        update = replace(own[-1], text="".join(each.text for each in own), token_ids=ids)
        if update.logprobs is not None:
            logprobs = [one for each in own for one in each.logprobs or ()]
            offsets = [one for each in own for one in each.text_offsets or ()]
            update = replace(update, logprobs=logprobs, text_offsets=offsets)
        yield update
