"""Writes one choice of an answer, in the form of its route."""

import uuid
from collections.abc import Sequence

from specjax.engine import Update
from specjax.engine.request_state import RequestState
from specjax.serving.logprobs import CompletionLogprobs, Json, chat_logprobs, prompt_logprobs
from specjax.serving.parsing import AnswerParser, Layout, Piece
from specjax.serving.protocol import Call
from specjax.text.stream import TextStream
from specjax.text.tokenizer import Tokenizer


class ChatChoice:
    def __init__(self, call: Call, state: RequestState, tokenizer: Tokenizer, layout: Layout) -> None:
        self._call, self._state, self._tokenizer, self._layout = call, state, tokenizer, layout
        self._parser, self._calls, self._has_begun, self._has_reasoned = AnswerParser(layout), 0, False, False
        self._searched, self._tail = 0, b""  # the tokens searched for the reasoning's end, and their last bytes

    @property
    def tokens(self) -> int:
        return len(self._state.output)

    @property
    def reasoning_tokens(self) -> int:
        if not (self._has_reasoned and self._layout.reasoning):
            return 0
        # A stream may ask after every chunk, so the search goes on from where it stopped.
        closing = self._layout.reasoning.closing.encode()
        while closing not in self._tail and self._searched < self.tokens:
            token = self._state.output[self._searched]
            self._tail = self._tail[-len(closing) :] + self._tokenizer.token_bytes(token)
            self._searched += 1
        return self._searched

    def whole(self, update: Update) -> Json:
        message: Json = {"role": "assistant", "content": None} | self._delta(update)
        for each in message.get("tool_calls", ()):
            del each["index"]
        return self._choice(update, message=message)

    def chunks(self, update: Update) -> list[Json]:
        role = {"index": update.index, "delta": {"role": "assistant", "content": ""}}
        first, self._has_begun = (
            [role | {"logprobs": None, "finish_reason": None}] * (not self._has_begun),
            True,
        )
        return [*first, self._choice(update, delta=self._delta(update))]

    def _delta(self, update: Update) -> Json:
        pieces = self._parser.feed(update.text, is_last=update.completion is not None)
        delta: Json = {kind: joined(pieces, kind) for kind in ("reasoning", "content")}
        self._has_reasoned |= bool(delta["reasoning"])
        if not self._call.envelope.include_reasoning:
            del delta["reasoning"]
        delta["tool_calls"] = self._tool_calls(pieces)
        return {key: value for key, value in delta.items() if value} or {"content": ""}

    def _tool_calls(self, pieces: Sequence[Piece]) -> list[Json]:
        calls: dict[int, Json] = {}
        for kind, text in pieces:
            if kind == "name":
                new = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
                calls[self._calls] = new | {"function": {"name": text, "arguments": ""}}
                self._calls += 1
            elif kind == "arguments":
                calls.setdefault(self._calls - 1, {"function": {"arguments": ""}})["function"]["arguments"] += (
                    text
                )
        is_parallel = self._call.tool_choice.is_parallel
        return [{"index": index} | each for index, each in calls.items() if is_parallel or not index]

    def _choice(self, update: Update, **content: Json) -> Json:
        reason: str | None = update.completion.finish_reason if update.completion else None
        if reason == "stop" and self._calls and self._call.tool_choice.mode != "named":
            reason = "tool_calls"
        logprobs = None if update.logprobs is None else chat_logprobs(self._tokenizer, update.logprobs)
        ids = {"token_ids": update.token_ids} if self._call.envelope.return_token_ids else {}
        return {"index": update.index, **content, "logprobs": logprobs, "finish_reason": reason, **ids}


class CompletionChoice:
    reasoning_tokens = 0

    def __init__(self, call: Call, state: RequestState, tokenizer: Tokenizer) -> None:
        self._call, self._state, self._tokenizer = call, state, tokenizer
        self._logprobs, self._has_begun = CompletionLogprobs(tokenizer), False

    @property
    def tokens(self) -> int:
        return 0 if self._call.only_scores else len(self._state.output)

    def chunks(self, update: Update) -> list[Json]:
        return [self.whole(update)]

    def whole(self, update: Update) -> Json:
        reason, text = update.completion.finish_reason if update.completion else None, ""
        if self._call.only_scores:
            reason = reason and "length"
            update = Update(index=update.index, text="", completion=update.completion)
        extras = {"token_ids": update.token_ids} if self._call.envelope.return_token_ids else {}
        if not self._has_begun:
            self._has_begun, extras = True, extras | about_prompt(self._call, self._state, self._tokenizer)
            text = self._echo() if self._call.envelope.echo else ""
        logprobs = None if self._state.request.logprobs is None else self._logprobs.add(update)
        return {
            "index": update.index,
            "text": text + update.text,
            "logprobs": logprobs,
            "finish_reason": reason,
            **extras,
        }

    def _echo(self) -> str:
        """Returns the prompt as its tokens spell it, without the special ones that were put before a text."""
        request, ids = self._state.request, self._state.core_request.prompt
        added = self._tokenizer.encode("") if request.prompt else []
        text, offsets = TextStream(self._tokenizer, skip_special_tokens=False), []
        for place, token in enumerate(ids):
            offsets.append(text.offset(token))
            if place >= len(added) or token != added[place]:
                text.push(token)
        text.flush()
        if scores := self._state.prompt_logprobs:
            self._logprobs.begin_with(text.text, offsets, [ids[0], *filter(None, scores)])
        return text.text


def joined(pieces: Sequence[Piece], kind: str) -> str:
    return "".join(each.text for each in pieces if each.kind == kind)


def about_prompt(call: Call, state: RequestState, tokenizer: Tokenizer) -> Json:
    """Returns the fields about the prompt that the call has asked for."""
    fields: Json = {"prompt_token_ids": state.core_request.prompt} if call.envelope.return_token_ids else {}
    if call.envelope.prompt_logprobs is not None:
        scores = state.prompt_logprobs or ()
        fields["prompt_logprobs"] = prompt_logprobs(tokenizer, scores, call.envelope.prompt_logprobs)
    return fields
