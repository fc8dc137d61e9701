"""A row of data, whichever container and shape it came in."""

import dataclasses
import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from specjax.engine.request import PROMPT_FIELDS, Request, request_from
from specjax.text.chat import Messages
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_keys, scalar_types

Shape: TypeAlias = Literal["prompt", "chat", "turns", "alpaca", "question", "longbench", "longbench_v2", "text"]

OPTIONS = tuple(name for name in scalar_types(Request) if name not in PROMPT_FIELDS)
COMMON_FIELDS = ("id", "category", "system", "answer", "answers", *PROMPT_FIELDS, *OPTIONS)
# What other APIs and data sets call the same fields.
SYNONYMS = {
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens"), "max_tokens"),
    **dict.fromkeys(("system_prompt", "system_message", "system_instruction"), "system"),
    **dict.fromkeys(("stop_sequences", "stop_strings"), "stop"),
    "random_seed": "seed",
}


class RowError(SpecjaxError):
    """Says why one row cannot be used.

    Rows are counted by `reason`, so anything particular to one row belongs in `detail`.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason = reason


def reason_of(error: SpecjaxError) -> str:
    """Returns the reason under which a row that failed with this error is counted."""
    return error.reason if isinstance(error, RowError) else str(error).rstrip(".")


class BadRow(NamedTuple):
    id: Any
    place: str
    error: RowError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """One row of data, with exactly one of `prompt`, `messages`, `prompt_token_ids` and `text`."""

    id: Any = None  # as the user wrote it, or the row's index as text
    place: str = ""  # the file, and the line or row
    shape: Shape

    prompt: str | None = None
    messages: Messages | None = None  # without the assistant's last answer
    prompt_token_ids: Sequence[int] | None = None
    text: str | None = None  # to be continued, with no chat template
    later_turns: tuple[str, ...] = ()  # the user's next messages, each sent after the model has answered

    answers: tuple[str, ...] = ()  # the references, any of which is right
    reply: Mapping[str, Any] | None = None  # the data's answer as the assistant's message, to train on

    task: str | None = None  # the LongBench task, without the `_e` of LongBench-E
    task_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the task's request options
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the other non-null fields
    unknown: tuple[str, ...] = ()  # those `fields` that are neither request options nor part of the shape

    def request(self, defaults: Mapping[str, Any]) -> Request:
        """Builds the row's request.

        The row's own options override the command's `defaults`, which override the benchmark's.
        """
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
            if name not in SYNONYMS and (meant := meant_by(name)):
                check_keys([name], [meant], "field")


def meant_by(name: str) -> str | None:
    """Returns the known field that `name` is a typo of, if any.

    A name with a further word or number, such as `answer_b`, is a different field and not a typo.
    """
    words = re.findall(r"[^\W\d_]+|\d+", name[:64].lower())
    known = {
        each.replace("_", ""): each
        for each in (*COMMON_FIELDS, *SYNONYMS)
        if each not in ("id", *PROMPT_FIELDS)
    }
    if (letters := "".join(words)) in known:
        return known[letters]
    if "".join(words[1:]) in known or "".join(words[:-1]) in known:
        return None
    return next((field for spelling, field in known.items() if is_typo(letters, spelling)), None)


def is_typo(given: str, meant: str) -> bool:
    """Whether `given` differs from `meant` by at most one letter, or by two in a long name.

    A short name must match exactly: `speed` is not a typo of `seed`.
    """
    shared = sum(block.size for block in difflib.SequenceMatcher(None, given, meant).get_matching_blocks())
    return max(len(given), len(meant)) - shared <= (0 if len(meant) < 6 else 1 if len(meant) < 14 else 2)
