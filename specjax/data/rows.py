"""A row of data, whichever container and shape it came in."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from specjax.engine.request import PROMPT_FIELDS, Request, request_from
from specjax.errors import SpecjaxError
from specjax.fields import check_keys, scalar_types
from specjax.text.chat import Messages

Shape: TypeAlias = Literal["prompt", "chat", "turns", "alpaca", "question", "longbench", "longbench_v2", "text"]

OPTIONS = tuple(name for name in scalar_types(Request) if name not in PROMPT_FIELDS)
COMMON_FIELDS = ("id", "category", "system", "answer", "answers", *PROMPT_FIELDS, *OPTIONS)


class RowError(SpecjaxError):
    """Why one row cannot be used. Rows are counted by `reason`, so what is particular to one is in `detail`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason = reason


def reason_of(error: SpecjaxError) -> str:
    """What a row that failed with this error is counted under."""
    return error.reason if isinstance(error, RowError) else str(error).rstrip(".")


class BadRow(NamedTuple):
    id: Any
    place: str
    error: RowError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """It has exactly one of `prompt`, `messages`, `prompt_token_ids` and `text`."""

    id: Any = None  # as the user wrote it, or the row's index as text
    place: str = ""  # the file, and the line or row
    shape: Shape

    prompt: str | None = None
    messages: Messages | None = None  # without the assistant's last answer
    prompt_token_ids: Sequence[int] | None = None
    text: str | None = None  # to be continued, with no chat template
    later_turns: tuple[str, ...] = ()  # the user's, each to follow the model's own answer

    answers: tuple[str, ...] = ()  # the references, any of which is right
    reply: Mapping[str, Any] | None = None  # the data's answer as the assistant's message, to train on

    task: str | None = None  # LongBench's, without the `_e` of LongBench-E
    task_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the benchmark's own
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # all others that are not null
    unknown: tuple[str, ...] = ()  # those `fields` that are neither request options nor part of the shape

    def request(self, defaults: Mapping[str, Any]) -> Request:
        """The row's own options override the command's `defaults`, which override the benchmark's."""
        given = {name: getattr(self, name) for name in PROMPT_FIELDS}
        given |= {name: self.fields[name] for name in OPTIONS if name in self.fields}
        if self.text is not None:
            given |= {"prompt": self.text, "raw": True}
        if self.shape == "chat" and self.reply and {**defaults, **given}.get("continue_final_message"):
            given["messages"] = [*given["messages"], self.reply]
        return request_from(given, {**self.task_options, **defaults})

    def refuse_unknown(self) -> None:
        """Raises for any unknown field."""
        self.refuse_misspelt()
        check_keys(self.unknown, COMMON_FIELDS, "field")

    def refuse_misspelt(self) -> None:
        """Raises only for an unknown field that was evidently meant to have an effect."""
        for name in self.unknown:
            if name in PROMPT_FIELDS:
                raise RowError(f"{name} is given beside another prompt; keep one of them")
            if name in ("answer", "answers") and self.shape != "text":
                raise RowError(f"{name} must be text, a number, or a list of those")
            if name in COMMON_FIELDS:
                raise RowError(f"{name} has no meaning in this kind of row; remove it")
            if meant := meant_by(name):
                check_keys([name], [meant], "field")


def meant_by(name: str) -> str | None:
    """Short names must match letter for letter, since `speed` is no misspelling of `seed`."""
    known = {each.replace("_", ""): each for each in COMMON_FIELDS if each not in ("id", *PROMPT_FIELDS)}
    letters = "".join(filter(str.isalnum, name[:64].lower()))
    close = difflib.get_close_matches(letters, [each for each in known if len(each) > 5], n=1, cutoff=0.83)
    return known.get(letters) or (known[close[0]] if close else None)
