"""Works out how a chat's answer will be laid out, and the grammar that holds it to that."""

import dataclasses
from dataclasses import replace
from typing import Any

from specjax.engine import Request
from specjax.serving.formats import THINK, TOOL_FORMATS, Tags, ToolFormat
from specjax.serving.parsing import Layout
from specjax.serving.tools import Tool, ToolChoice
from specjax.text.grammar import WHITESPACE, expression_of, fault_of, json_expression, literal
from specjax.text.tokenizer import Tokenizer
from specjax.utils.errors import SpecjaxError

ANY_TEXT = "/(?s:.*)/"
FRAGILE = {"pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
PROMPT_END = 16  # tokens, in which a template opens or closes the reasoning


@dataclasses.dataclass(frozen=True)
class ChatFormat:
    """How the served model writes. Without `reasoning`, its thoughts stay in the content."""

    tokenizer: Tokenizer
    tools: ToolFormat | None
    reasoning: Tags | None

    def layout(self, choice: ToolChoice, prompt: list[int]) -> Layout:
        if choice.mode == "auto" and not self.tools:
            raise SpecjaxError(
                "tools cannot be used, since this model's chat template asks for no known format of calls; "
                "name one with the server's --tool-call-parser, or make tool_choice required"
            )
        tools = (self.tools or TOOL_FORMATS["hermes"]) if choice.tools else None
        is_open = self._ends_with(prompt, self.reasoning.opening) if self.reasoning else False
        return Layout(self.reasoning, is_open, tools, {each.name for each in choice.tools})

    def constrained(self, request: Request, choice: ToolChoice, layout: Layout, prompt: list[int]) -> Request:
        """Returns the request with a grammar for the whole answer, if any part of it needs one."""
        tags = [*(layout.reasoning or ()), *(layout.tools.tags if layout.tools else ())]
        ids = [id_ for tag in tags if (id_ := self.tokenizer.added_id(tag)) is not None]
        if not all(self.tokenizer.decode([id_]) for id_ in ids):  # The parser must see special tokens too.
            request = replace(request, skip_special_tokens=False)
        given = request.structured_outputs
        if not (choice.must_call or any(each.is_strict for each in choice.tools) or (given and any(layout))):
            return request
        answers, rules = [expression_of(given)] if given and not choice.must_call else [], []
        if tools := layout.tools:
            more = f"({literal(tools.separator)} call)*" * choice.is_parallel
            rules += [
                f"call: {self._tag(tools.tags.opening)} opened",
                f"opened: {self._opened_call(tools, choice)}",
            ]
            rules += [f"tool_{index}: {arguments_of(each)}" for index, each in enumerate(choice.tools)]
            answers.append(f"call {more}")
            if not (given or choice.must_call) and tools.tags.opening:
                rules.append(self._text_through("words", tools.tags.opening))
                answers = [ANY_TEXT, f"words opened {more}"]
            elif not (given or choice.must_call):
                answers.append(r"/\s*[^\s{](?s:.*)/")
        # Thoughts that no parser takes out would spoil structured content, but do not spoil a call.
        may_think = not given and self.tokenizer.added_id(THINK.opening) is not None
        reasoning, thoughts = layout.reasoning or (THINK if may_think else None), ""
        if reasoning and not self._ends_with(prompt, reasoning.closing):
            rules.append(self._text_through("thoughts", reasoning.closing))
            thoughts = r"thoughts /\n{1,2}/?"
            if not self._ends_with(prompt, reasoning.opening):
                thoughts = f"({self._tag(reasoning.opening)} {thoughts})?"
        grammar = "\n".join([f"start: {thoughts} answer", f"answer: {' | '.join(answers)}", *rules])
        return replace(request, structured_outputs={"grammar": grammar})

    def _opened_call(self, tools: ToolFormat, choice: ToolChoice) -> str:
        line = "\n" * bool(tools.tags.opening)
        heads = (f'{line}{{"name": "{each.name}", "{tools.arguments}": ' for each in choice.tools)
        calls = " | ".join(f"{literal(head)} tool_{index}" for index, head in enumerate(heads))
        return f"({calls}) {literal('}' + line)} {self._tag(tools.tags.closing)}"

    def _text_through(self, rule: str, tag: str) -> str:
        """Makes a rule for any text and then the tag. Text never matches an added token."""
        is_token = self.tokenizer.added_id(tag) is not None
        return (
            f"{rule}: {ANY_TEXT} {self._tag(tag)}" if is_token else f"{rule}[lazy]: {ANY_TEXT} {literal(tag)}"
        )

    def _tag(self, tag: str) -> str:
        id_ = self.tokenizer.added_id(tag)
        return f"<[{id_}]>" if id_ is not None else tag and literal(tag)

    def _ends_with(self, prompt: list[int], tag: str) -> bool:
        return b"".join(map(self.tokenizer.token_bytes, prompt[-PROMPT_END:])).rstrip().endswith(tag.encode())


def arguments_of(tool: Tool) -> str:
    """A tool that is not strict is held to as much of its schema as llguidance can enforce."""
    lenient = not tool.is_strict
    for schema in (tool.schema, loosened(tool.schema), {"type": "object"}) if lenient else (tool.schema,):
        rule = json_expression(schema, whitespace_pattern=WHITESPACE, lenient=lenient, coerce_one_of=lenient)
        if not (fault := fault_of(rule)):
            return rule
    raise SpecjaxError(f"tools has the strict function {tool.name}, whose schema cannot be used: {fault}")


def loosened(schema: Any) -> Any:
    """Drops nulls, and the keywords that fail even under `lenient`, as a pattern that looks ahead does."""
    if isinstance(schema, list):
        return [loosened(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: loosened(value)
        for key, value in schema.items()
        if value is not None and (key not in FRAGILE or isinstance(value, dict))  # A property has any name.
    }
