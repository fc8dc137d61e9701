"""Converts chat messages from the forms that clients send to the form that templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from specjax.utils.errors import SpecjaxError, quoted

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Message: TypeAlias = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_MOST_ARGUMENT_VALUES = 2**20  # in a chat's tool calls; each takes some 50 bytes once it is decoded


def clean_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise SpecjaxError('messages must be a non-empty list, such as [{"role": "user", "content": "Hi"}].')
    cleaned = [clean_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if all(is_blank(message["content"]) and "tool_calls" not in message for message in cleaned):
        raise SpecjaxError("Every message is empty; give one of them some text.")
    return cleaned


def clean_message(message: object, where: str) -> Message:
    """Checks a message. Null keys and empty lists of calls are dropped, since templates test for keys."""
    if not isinstance(message, Mapping):
        raise SpecjaxError(f"{where} is not an object; give it a role and a content.")
    cleaned = {key: value for key, value in message.items() if value is not None}
    role, calls = cleaned.get("role"), cleaned.pop("tool_calls", None)
    if role == "developer":  # OpenAI's newer name for the system role.
        role = "system"
    if role not in _ROLES:  # Many templates would drop such a message without a word.
        raise SpecjaxError(f"{where} has the role {quoted(role)}; use one of {', '.join(_ROLES)}.")
    if calls:
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise SpecjaxError(f"{where} has tool_calls that are not a list of objects; correct them.")
        cleaned["tool_calls"] = calls
    # An answer that was cut while it reasoned has null content, and clients send it back as it came.
    reasoning = cleaned.get("reasoning_content") or cleaned.get("reasoning")
    content = cleaned.get("content", "" if calls or reasoning else None)
    if isinstance(content, list):
        content = "\n".join(_text_of_part(part, where) for part in content)
    if not isinstance(content, str):
        raise SpecjaxError(f"{where} has no text content; give it a string or a list of text parts.")
    if reasoning:  # Templates read either.
        cleaned |= {"reasoning_content": reasoning, "reasoning": reasoning}
    return cleaned | {"role": role, "content": content}


def is_blank(text: str) -> bool:
    """Whether the text is empty or all whitespace. Unlike `strip`, it does not copy a long text."""
    return not text or text.isspace()


def _text_of_part(part: object, where: str) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return part["text"]
    raise SpecjaxError(f'{where} has a part that is not text; use only {{"type": "text", "text": "..."}}.')


def decode_arguments(messages: Sequence[Message]) -> list[Message]:
    """Parses tool calls' arguments. OpenAI's protocol sends JSON text, which a template would encode again."""
    given = (_function(call).get("arguments") for each in messages for call in each.get("tool_calls", ()))
    values = sum(text.count(mark) for text in given if isinstance(text, str) for mark in ",[{")
    if values > _MOST_ARGUMENT_VALUES:
        raise SpecjaxError(f"messages hold tool calls with over {_MOST_ARGUMENT_VALUES:,} values; send fewer.")
    return [
        each | {"tool_calls": [_decoded(call) for call in each["tool_calls"]]} if "tool_calls" in each else each
        for each in messages
    ]


def _decoded(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Parses one call's arguments. Those that are not a JSON object stay as the model wrote them."""
    function = _function(call)
    if not isinstance(text := function.get("arguments"), str):
        return call
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return call
    decoded = {**function, "arguments": arguments if isinstance(arguments, dict) else text}
    return decoded if function is call else {**call, "function": decoded}


def with_calls_in_content(message: Message) -> Message:
    """Moves a message's tool calls into its text, in the form that Hermes, Qwen and SmolLM3 write."""
    functions = (_function(call) for call in message.get("tool_calls", ()))
    calls = ({"name": each.get("name"), "arguments": each.get("arguments", {})} for each in functions)
    blocks = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *blocks]))}


def _function(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a call's name and arguments. Some data sets store them without OpenAI's `function` wrapper."""
    function = call.get("function")
    return function if isinstance(function, Mapping) else call
