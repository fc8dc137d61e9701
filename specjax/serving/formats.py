"""How each family of models writes its tool calls and its reasoning. The names are vLLM's."""

from typing import NamedTuple


class Tags(NamedTuple):
    opening: str
    closing: str


class ToolFormat(NamedTuple):
    """A call is a JSON object between the tags, with a `name` and its arguments.

    Without tags, an answer is either text or calls.
    """

    tags: Tags
    arguments: str  # their key
    separator: str  # between calls
    sign: str  # in a chat template that asks for this format


TOOL_FORMATS = {
    "hermes": ToolFormat(Tags("<tool_call>", "</tool_call>"), "arguments", "\n", sign="<tool_call>"),
    "llama3_json": ToolFormat(Tags("", ""), "parameters", "; ", sign='"parameters": '),
}
THINK = Tags("<think>", "</think>")
REASONING_FORMATS = dict.fromkeys(["deepseek_r1", "qwen3", "smollm3"], THINK)


def tool_format_of(template: str | None) -> ToolFormat | None:
    return next((each for each in TOOL_FORMATS.values() if each.sign in (template or "")), None)
