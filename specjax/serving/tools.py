"""Reads a chat's `tools`, `tool_choice` and `response_format`."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from specjax.text.grammar import KINDS
from specjax.utils.errors import SpecjaxError, quoted

MOST_TOOLS = 1024
NAME = re.compile(r"[\w.:/-]{1,128}")
NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class Tool(NamedTuple):
    name: str
    schema: Mapping[str, Any]
    is_strict: bool


class ToolChoice(NamedTuple):
    tools: tuple[Tool, ...] = ()  # those that the answer may call
    mode: Literal["none", "auto", "required", "named"] = "none"
    is_parallel: bool = True

    @property
    def must_call(self) -> bool:
        return self.mode in ("required", "named")


def read_tool_choice(body: Mapping[str, Any]) -> ToolChoice:
    given, choice = body.get("tools", []), body.get("tool_choice", "auto")
    if not isinstance(given, list) or len(given) > MOST_TOOLS:
        raise SpecjaxError(f"tools must be a list of up to {MOST_TOOLS} functions")
    if not isinstance(is_parallel := body.get("parallel_tool_calls", True), bool):
        raise SpecjaxError("parallel_tool_calls must be true or false")
    tools = tuple(read_tool(each, f"tools[{index}]") for index, each in enumerate(given))
    if len({each.name for each in tools}) < len(tools):
        raise SpecjaxError("tools has two functions of one name; rename one")
    match choice:
        case "none" | "auto" if choice == "none" or not tools:
            return ToolChoice()
        case "auto" | "required" if tools:
            return ToolChoice(tools, choice, is_parallel)
        case "required":
            raise SpecjaxError("tool_choice is required, but there are no tools; give some")
        case {"type": "function", "function": {"name": name}}:
            if named := tuple(each for each in tools if each.name == name):
                return ToolChoice(named, "named", is_parallel=False)
            raise SpecjaxError(f"tool_choice names {quoted(name)}, which is not among the tools")
    raise SpecjaxError(f"tool_choice must be none, auto, required or a named function, not {quoted(choice)}")


def read_tool(given: object, where: str) -> Tool:
    match given:
        case {"function": {"name": str(name), **rest}, **outer} if outer.get("type", "function") == "function":
            if not NAME.fullmatch(name):
                raise SpecjaxError(f"{where} is named {quoted(name)}; use up to 128 letters, digits and _-.:/")
            if not isinstance(schema := rest.get("parameters") or NO_PARAMETERS, dict):
                raise SpecjaxError(f"{where} needs a JSON schema as its parameters, not {quoted(schema)}")
            return Tool(name, schema | {"type": "object"}, rest.get("strict") is True)
    raise SpecjaxError(
        f'{where} must be {{"type": "function", "function": {{"name": ..., "parameters": ...}}}}'
    )


def read_response_format(body: Mapping[str, Any]) -> Any:
    """Returns the call's `structured_outputs`, in whichever of the two forms it was given."""
    own: dict[str, Any]
    match body.get("response_format"):
        case None | {"type": "text"}:
            return body.get("structured_outputs")
        case {"type": "json_object"} | {"type": "json_schema", "json_schema": {"schema": None}}:
            own = {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            own = {"json": schema}
        case other:
            raise SpecjaxError(
                'response_format must be of type text or json_object, or {"type": "json_schema", '
                f'"json_schema": {{"name": ..., "schema": ...}}}}, not {quoted(other)}'
            )
    given = body.get("structured_outputs", {})
    if not isinstance(given, dict) or any(given.get(kind) for kind in KINDS):
        raise SpecjaxError("response_format and structured_outputs both say what to write; give only one")
    return given | own
