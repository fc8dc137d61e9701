"""Finds the places in a row where the assistant speaks, and encodes them as tokens."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from specjax.data import Row, RowError
from specjax.data.chats import message, text_of
from specjax.engine.request import Request, encode
from specjax.engine.source import Source
from specjax.text.chat import is_blank

LEAST_ANSWER = 2  # tokens: an anchor, and one to predict

# A row's other options are ignored, since the recipe says how the model answers.
PROMPT_OPTIONS = ("raw",)
REPLY_FIELDS = ("tool_calls", "reasoning_content", "reasoning")


class Turn(NamedTuple):
    request: Request
    reply: Mapping[str, Any] | None  # the answer that the data gives, if any


def turns_of(row: Row) -> list[Turn]:
    """Returns a turn for every message that the assistant answers, or is about to."""
    options = {name: row.fields[name] for name in PROMPT_OPTIONS if name in row.fields}
    request = dataclasses.replace(row, fields=options).request({})
    if (messages := request.messages) is None:
        return [Turn(request, None if row.later_turns else row.reply)]
    pairs = itertools.pairwise([*messages, None if row.later_turns else row.reply])
    turns = [
        Turn(dataclasses.replace(request, messages=messages[:count]), reply)
        for count, (asked, reply) in enumerate(pairs, 1)
        if asked and asks(asked) and (reply is None or reply["role"] == "assistant")
    ]
    if not turns:
        raise RowError("nothing to answer")
    return turns


def asks(turn: Mapping[str, Any]) -> bool:
    return turn["role"] in ("user", "tool") and not is_blank(text_of(turn))


def encode_turn(turn: Turn, source: Source, length: int) -> tuple[list[int], int]:
    """Returns a turn's tokens and the index at which its answer starts.

    The prompt's tokens are those that `generate` gives the model.
    """
    request, reply = turn
    if reply is not None and is_blank(text_of(reply)) and not any(map(reply.get, REPLY_FIELDS)):
        raise RowError("an empty answer")
    tokens = encode(request, source.tokenizer, source.config.vocab_size, length)
    if tokens is None or (start := len(tokens)) > length - LEAST_ANSWER:
        raise no_room()
    if reply is None:
        return tokens, start
    if request.messages is None and (request.raw or request.prompt is None):
        tokens += itertools.islice(source.tokenizer.encode_lazily(text_of(reply)), length)
    else:  # The template also writes the answer's reasoning, its tool calls and its end.
        chat = [*(request.messages or [message("user", request.prompt)]), reply]
        tokens, start = source.tokenizer.encode_answered(chat, length) or ([], length)
    if start > length - LEAST_ANSWER:
        raise no_room()
    if len(tokens) - start < LEAST_ANSWER:
        raise RowError(f"an answer of under {LEAST_ANSWER} tokens")
    return tokens, start


def no_room() -> RowError:
    return RowError("a prompt that leaves no room within length")
