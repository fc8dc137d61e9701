"""Writes results in input order, as they become ready."""

import dataclasses
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import Any

from specjax.cli.rows import Row
from specjax.engine import Completion
from specjax.engine.results import accepted_length
from specjax.utils.errors import SpecjaxError, one_line, printable

# Legal in JSON, but a terminal obeys the first of them, and many readers end a line at others.
UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")


def write(text: str) -> None:
    """Writes text to stdout in UTF-8, whatever the locale. A lone surrogate comes out as its JSON escape.

    A terminal is shown control characters as text, and a pipe gets them unchanged.
    """
    text = printable(text) if sys.stdout.isatty() else text
    try:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # The reader left, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def write_json(record: dict[str, Any]) -> None:
    line = json.dumps(record, ensure_ascii=False)
    write(UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", line) + "\n")


def to_record(completion: Completion) -> dict[str, Any]:
    record = {key: value for key, value in dataclasses.asdict(completion).items() if value is not None}
    stats = {}
    for key, value in record["stats"].items():
        if value is not None:
            stats[key] = value
        if key == "accepted":
            stats["mean_accepted_length"] = completion.stats.mean_accepted_length
    return record | {"stats": stats}


class OrderedOutput:
    """Writes results in input order. The first unfinished row streams, and later rows wait their turn."""

    def __init__(self, rows: Sequence[Row], as_json: bool) -> None:
        self._rows, self._as_json = rows, as_json
        self._text: dict[int, str] = {}
        self._ends: dict[int, Completion | SpecjaxError] = {
            index: row.request for index, row in enumerate(rows) if isinstance(row.request, SpecjaxError)
        }
        self._next = 0
        self._drain()

    def add(self, index: int, text: str, end: Completion | SpecjaxError | None) -> None:
        if not self._as_json:
            self._text[index] = self._text.get(index, "") + text
        if end:
            self._ends[index] = end
        self._drain()

    def _drain(self) -> None:
        while self._next < len(self._rows):
            row = self._rows[self._next]
            write(self._text.pop(self._next, ""))
            if (end := self._ends.pop(self._next, None)) is None:
                return
            if not (self._as_json or isinstance(row.request, SpecjaxError)):
                write("\n")
            if isinstance(end, SpecjaxError):
                self._report(row, f"{row.place}: {end}")
            elif self._as_json:
                write_json({"id": row.id, **to_record(end)})
            self._next += 1

    def _report(self, row: Row, error: str) -> None:
        if self._as_json:
            write_json({"id": row.id, "error": error})
        else:
            print(f"specjax: {one_line(error)}", file=sys.stderr)


def summary(completions: Sequence[Completion], seconds: float) -> str:
    """Returns the summary line. A single request's speed is of decoding alone; a batch's includes prefill."""
    stats = [completion.stats for completion in completions]
    first, tokens = stats[0], sum(len(completion.token_ids) for completion in completions)
    length = accepted_length(sum(each.accepted for each in stats), sum(each.rounds for each in stats))
    if len(stats) > 1:
        speed = f"{tokens} tokens for {len(stats)} requests, {tokens / seconds:.1f} tokens/s with prefill"
    elif first.rounds:
        speed = f"{tokens} tokens, {(tokens - 1) / first.decode_seconds:.1f} tokens/s"
        speed += f", first token in {first.prefill_seconds:.2f} s"
    else:
        speed = f"1 token in {first.prefill_seconds:.2f} s"
    method = f"{first.method}, {'lossless' if first.lossless else 'lossy'}, {first.backend} kernels"
    method += f", {first.rounded}" if first.rounded else ""
    notes = "".join(f"; {note}" for note in {each.note for each in stats} if note)
    notes += f". {first.choice}" if first.choice and len(stats) == 1 else ""
    return f"{speed}, accepted length {length:.2f} ({method}){notes}"
