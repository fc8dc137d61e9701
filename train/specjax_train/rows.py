"""Reads training files: prompts, OpenAI messages, ShareGPT conversations and plain text."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from specjax.errors import SpecjaxError
from specjax.files import read_rows, read_text
from specjax.text.chat import Messages, clean_message

TEXT_SUFFIXES = (".txt", ".text", ".md")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


class Turn(NamedTuple):
    """A place where the assistant speaks."""

    before: Messages
    answer: str | None


Row: TypeAlias = list[Turn] | str


class UnusableError(Exception):
    """Its text is the reason under which a row is counted."""


@dataclasses.dataclass
class Tally:
    """What became of the rows."""

    kept: int = 0
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    noted: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    first_places: dict[str, str] = dataclasses.field(default_factory=dict)

    def skip(self, reason: str, place: str | None = None) -> None:
        self.skipped[reason] += 1
        if place is not None:
            self.first_places.setdefault(reason, place)

    def lines(self) -> Iterator[str]:
        yield f"kept {self.kept} of {self.kept + self.skipped.total()} rows"
        for reason, count in self.skipped.most_common():
            place = f" (first at {self.first_places[reason]})" if reason in self.first_places else ""
            yield f"skipped {count}: {reason}{place}"
        for what, count in self.noted.most_common():
            yield f"{what}: {count}"


def read_file(path: Path, tally: Tally) -> Iterator[tuple[str, Row]]:
    """The usable rows, each with its place. A text file is one row."""
    is_text = path.suffix.lower() in TEXT_SUFFIXES
    for place, value in [("line 1", {"text": read_text(path)})] if is_text else read_rows(path):
        try:
            yield f"{path}, {place}", parse_row(value)
        except UnusableError as reason:
            tally.skip(str(reason), f"{path}, {place}")


def parse_row(row: Any) -> Row:
    if isinstance(row, SpecjaxError):
        raise UnusableError("not valid JSON; plain text needs a .txt file")
    if not isinstance(row, dict):
        raise UnusableError("not a JSON object")
    # Tables export an empty cell as null, or as an empty value.
    given = {key: value for key, value in row.items() if value not in (None, "", [])}
    answer: Any = next((given[name] for name in ("response", "completion", "answer") if name in given), [])
    is_chat = isinstance(answer, list) and all(isinstance(each, dict) for each in answer)
    reply = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer if is_chat else []
    system = [{"role": "system", "content": given["system"]}] if given.get("system") else []
    for key in ("messages", "conversations", "prompt"):
        if isinstance(given.get(key), list):
            return turns_of(system + given[key] + (reply if key == "prompt" else []))
    for key in ("prompt", "question"):
        if key in given:
            return turns_of([*system, {"role": "user", "content": given[key]}, *reply])
    if not isinstance(given.get("text"), str):
        raise UnusableError("no prompt, question, messages, conversations or text")
    if not given["text"].strip():
        raise UnusableError("empty text")
    return given["text"]


def turns_of(conversation: list[Any]) -> list[Turn]:
    """One for every message that the assistant answers, or is about to."""
    try:
        messages = [clean_message(as_message(each), "a turn") for each in conversation]
    except SpecjaxError as error:
        raise UnusableError("a turn with an unknown role, or with no text") from error
    turns = []
    for count, (message, reply) in enumerate(zip(messages, [*messages[1:], None], strict=False), 1):
        asks = message["role"] in ("user", "tool") and message["content"].strip()
        if asks and (reply is None or reply["role"] == "assistant"):
            turns.append(Turn(messages[:count], reply["content"] if reply else None))
    if not turns:
        raise UnusableError("nothing to answer")
    return turns


def as_message(turn: Any) -> Any:
    """Its own keys tell a turn's format: both kinds occur under `conversations`."""
    if isinstance(turn, Mapping) and isinstance(speaker := turn.get("from"), str):
        return {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")}
    return turn
