"""Splits a chat's answer into reasoning, content and tool calls, as its text arrives.

The result does not depend on how the text is cut, so a stream joins up to the whole answer.
"""

import json
import re
from collections.abc import Collection, Generator
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from specjax.serving.formats import Tags, ToolFormat
from specjax.utils.files import parse

Kind: TypeAlias = Literal["reasoning", "content", "name", "arguments"]  # A name begins a new call.
T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]  # It yields when it needs more text.
LONGEST_HEAD = 512  # characters of a call before its arguments


class Piece(NamedTuple):
    kind: Kind
    text: str


class Layout(NamedTuple):
    """What an answer may hold besides its content."""

    reasoning: Tags | None = None
    in_reasoning: bool = False  # The prompt has opened it.
    tools: ToolFormat | None = None
    names: Collection[str] = ()  # of the tools


class AnswerParser:
    """Whitespace next to a tag is dropped. What looks like a call and names no function stays content."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._text, self._has_ended = layout, "", False
        self._pieces: list[Piece] = []
        self._skipped = ""  # since the text before the last tag
        self._reading = self._answer()

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        self._text, self._has_ended, self._pieces = self._text + text, is_last, []
        next(self._reading, None)
        return self._pieces

    def _answer(self) -> Reading[None]:
        reasoning, in_reasoning, tools, _ = self._layout
        if reasoning and ((yield from self._skip(reasoning.opening)) or in_reasoning):
            yield from self._skip("")
            yield from self._up_to(reasoning.closing, "reasoning")
        if tools and tools.tags.opening:
            while (yield from self._up_to(tools.tags.opening, "content")):
                if (yield from self._call(tools)):
                    yield from self._skip(tools.tags.closing)
                    yield from self._skip("")
                else:
                    self._pieces.append(Piece("content", self._skipped))
        elif tools:
            yield from self._skip("")
            while (yield from self._call(tools)):
                yield from self._skip(tools.separator.strip())
                yield from self._skip("")
        while True:
            self._emit("content", len(self._text))
            yield

    def _call(self, tools: ToolFormat) -> Reading[bool]:
        """Reads a call, or else nothing. Its arguments stream if its name comes first, as is usual."""
        while not self._text and not self._has_ended:
            yield
        if not self._text.startswith("{"):
            return False
        usual = re.compile(rf'{{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"{tools.arguments}"\s*:\s*(?={{)')
        whole = ObjectEnd()
        while not (head := usual.match(self._text, 0, LONGEST_HEAD)) or not self._is_tool(head[1]):
            if (end := whole.find(self._text)) is not None or self._has_ended:
                return self._unusual_call(tools, end or 0)
            yield
        self._pieces.append(Piece("name", head[1]))
        self._text = self._text[head.end() :]
        yield from self._rest_of_object(ObjectEnd(), "arguments")
        yield from self._rest_of_object(ObjectEnd(depth=1), None)
        return True

    def _unusual_call(self, tools: ToolFormat, end: int) -> bool:
        if not isinstance(call := parse(self._text[:end]), dict) or not self._is_tool(call.get("name")):
            return False
        given = call.get("arguments") or call.get("parameters") or {}  # Models mix the two up.
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        self._pieces += Piece("name", call["name"]), Piece("arguments", arguments)
        self._text = self._text[end:]
        return True

    def _is_tool(self, name: object) -> bool:
        """Between tags, a wrong name is the client's to report. Without them, the JSON may be an answer."""
        assert self._layout.tools
        return isinstance(name, str) and bool(self._layout.tools.tags.opening or name in self._layout.names)

    def _rest_of_object(self, scan: "ObjectEnd", kind: Kind | None) -> Reading[None]:
        while (end := scan.find(self._text)) is None and not self._has_ended:
            self._emit(kind, len(self._text))
            scan.place = 0
            yield
        self._emit(kind, len(self._text) if end is None else end)

    def _skip(self, tag: str) -> Reading[bool]:
        """Drops the tag and the whitespace before it, if it comes next."""
        while (
            len(rest := self._text.lstrip()) < max(len(tag), 1) and tag.startswith(rest) and not self._has_ended
        ):
            yield
        if is_next := rest.startswith(tag):
            end = len(self._text) - len(rest) + len(tag)
            self._skipped, self._text = self._skipped + self._text[:end], self._text[end:]
        return is_next

    def _up_to(self, tag: str, kind: Kind) -> Reading[bool]:
        """Emits the text before the tag, and drops the tag. Returns whether there was one."""
        while (end := self._text.find(tag)) < 0:
            if self._has_ended:
                self._emit(kind, len(self._text))
                return False
            begun = next(size for size in reversed(range(len(tag))) if self._text.endswith(tag[:size]))
            self._emit(kind, len(self._text.removesuffix(tag[:begun]).rstrip()))
            yield
        self._emit(kind, len(self._text[:end].rstrip()))
        self._skipped = ""
        yield from self._skip(tag)
        return (yield from self._skip(""))

    def _emit(self, kind: Kind | None, length: int) -> None:
        if kind and length:
            self._pieces.append(Piece(kind, self._text[:length]))
        self._text = self._text[length:]


class ObjectEnd:
    """Finds where a JSON object ends, in text that grows. A tag outside its strings ends a broken one."""

    def __init__(self, depth: int = 0) -> None:
        self.place, self._depth, self._in_string, self._is_escaped = 0, depth, False, False

    def find(self, text: str) -> int | None:
        for char in text[self.place :]:
            if self._in_string:
                self._in_string = self._is_escaped or char != '"'
                self._is_escaped = char == "\\" and not self._is_escaped
            elif char == "<":
                return self.place
            else:
                self._in_string = char == '"'
                self._depth += (char == "{") - (char == "}")
            self.place += 1
            if not self._depth:
                return self.place
        return None
