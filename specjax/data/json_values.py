"""Reads the values in a stream of JSON: one a line, indented over many lines, or the items of an array.

The standard library's decoder parses each value. Streaming parsers such as yajl refuse the NaN that pandas
writes, and cannot go on after a bad line.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from specjax.data.rows import RowError
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import PIECE, missing_number

MAX_ROW = 1 << 28  # characters

DECODER = json.JSONDecoder(parse_constant=missing_number)
SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined have a BOM in their midst.
END_OF_ROW = re.compile(r"[^\S\n]*(\n|\Z)|(?<=\})[ \t\ufeff]*(?=\{)")
INSIDE_OBJECT = re.compile(r"\s|\}")


def json_values(pieces: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    """Yields each value with its line or row number.

    Outside an array, a bad value is yielded as a `RowError`, and reading goes on after it.
    """
    window = Window(pieces, name)
    if window.next_mark() == "[":
        yield from ((f"row {number}", item) for number, item in enumerate(array_items(window), 1))
    while window.next_mark():
        place = f"line {window.line}"
        try:
            value = window.take_value(followed_by=END_OF_ROW)
        except RowError as error:
            value = error
            window.skip_row()
        yield place, value


def array_items(window: "Window") -> Iterator[Any]:
    """Yields the items of a JSON array, and those of any arrays that follow it."""
    try:
        while window.take_mark("["):
            while not window.take_mark("]"):
                if not window.next_mark():
                    raise RowError("not valid JSON", "the array is not closed")
                yield window.take_value()
                if not window.take_mark(",") and window.next_mark() not in ("]", ""):
                    raise RowError("not valid JSON", "expected a comma")
    except RowError as error:
        raise SpecjaxError(f"{window.name}, line {window.line}: {error}; correct it") from error


class Window:
    """The part of a text that is being parsed. It grows to hold one value, and drops what has been taken."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self.name, self.line = name, 1
        self._pieces, self._text, self._at = pieces, "", 0

    def next_mark(self) -> str:
        """Skips white space and returns the next character, or an empty string at the end."""
        while True:
            self._move_to(SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._grow():
                return self._text[self._at : self._at + 1]

    def take_mark(self, mark: str) -> bool:
        if found := self.next_mark() == mark:
            self._at += 1
        return found

    def take_value(self, followed_by: re.Pattern[str] | None = None) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
                if followed_by and not followed_by.match(self._text, end):
                    raise json.JSONDecodeError("Extra data", self._text, end)
            except json.JSONDecodeError as error:
                # No token spans lines, so more text can mend only an error in the last line.
                if self._text.find("\n", error.pos) < 0 and self._grow():
                    continue
                line = self.line + self._text.count("\n", self._at, error.pos)
                where = f"column {error.colno}" if line == self.line else f"line {line}"
                raise RowError("not valid JSON", f"{error.msg.removesuffix(' at')} at {where}") from error
            except (ValueError, RecursionError) as error:
                raise RowError("not valid JSON", str(error)) from error
            if end < len(self._text) or not self._grow():  # A number may continue in the unread text.
                self._move_to(end)
                return value

    def skip_row(self) -> None:
        """Skips the line, and if it only opens an indented object, the rest of that object."""
        if self._take_line().strip() == "{":
            while (self._at < len(self._text) or self._grow()) and INSIDE_OBJECT.match(self._text, self._at):
                self._take_line()

    def _take_line(self) -> str:
        while (end := self._text.find("\n", self._at)) < 0 and self._grow():
            pass
        line = self._text[self._at : end + 1 or None]
        self._move_to(self._at + len(line))
        return line

    def _move_to(self, at: int) -> None:
        self.line += self._text.count("\n", self._at, at)
        self._at = at

    def _grow(self) -> bool:
        """Reads more text, at least as much as is held, so that a long value is parsed only a few times."""
        held, added = [self._text[self._at :]], 0
        if len(held[0]) > MAX_ROW:
            raise SpecjaxError(
                f"{self.name}, line {self.line}: a row is over the limit of {MAX_ROW:,} characters; split it"
            )
        while added < max(PIECE, len(held[0])) and (piece := next(self._pieces, "")):
            held.append(piece)
            added += len(piece)
        if added:
            self._text, self._at = "".join(held), 0
        return added > 0
