"""Converts conversations, stored in OpenAI's or ShareGPT's format, to OpenAI messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from specjax.data.rows import RowError
from specjax.text.chat import Messages, clean_message
from specjax.utils.errors import SpecjaxError

SHAREGPT_ROLES = {"human": "user", "observation": "tool"}
SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "function_call"), "assistant")


def message(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def text_of(turn: Mapping[str, Any]) -> str:
    return clean_message(turn, "a turn")["content"]


def messages_of(conversation: Sequence[Any]) -> list[dict[str, Any]]:
    messages = [as_message(turn) for turn in conversation]
    try:
        for index, each in enumerate(messages):
            clean_message(each, f"messages[{index}]")
    except SpecjaxError as error:
        raise RowError("a turn with an unknown role, or with no text", str(error).rstrip(".")) from error
    return messages


def as_message(turn: Any) -> Any:
    """Converts a ShareGPT turn to an OpenAI message.

    The turn's own keys tell its format, since both kinds occur under `conversations`.
    """
    if not isinstance(turn, Mapping):
        return turn
    # Parquet fills a turn's missing keys with nulls. They are dropped, since templates test if a key exists.
    given = {key: value for key, value in turn.items() if value is not None or key == "content"}
    if isinstance(speaker := given.get("from"), str):
        del given["from"]
        return given | message(SHAREGPT_ROLES.get(speaker, speaker), given.pop("value", None))
    return given


def split_reply(messages: Messages) -> tuple[Messages, Mapping[str, Any] | None]:
    """Splits a conversation into the messages before the assistant's last reply, and that reply if any."""
    count = len(messages)
    while count and messages[count - 1]["role"] == "assistant":
        count -= 1
    if not count:
        raise RowError("nothing to answer")
    return messages[:count], messages[count] if count < len(messages) else None
