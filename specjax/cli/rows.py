"""Turns the rows of an input file into requests. A bad row spoils only itself."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from specjax import data
from specjax.data.containers import File
from specjax.data.rows import reason_of
from specjax.data.tally import LATER_TURNS
from specjax.engine import Engine, Request
from specjax.engine.request import encode, with_ids
from specjax.engine.sizing import rounded_context
from specjax.engine.source import Source
from specjax.utils.errors import SpecjaxError
from specjax.utils.progress import stderr_console


@dataclasses.dataclass(frozen=True)
class Row:
    id: Any  # as the user wrote it, or the row's index as text
    place: str
    request: Request | SpecjaxError


def read_requests(name: str, defaults: Mapping[str, Any]) -> list[Row]:
    found = data.open_data(str(name))
    found = dataclasses.replace(found, files=[json_if_so(file) for file in found.files])
    rows, tally = [], found.count_left_out(data.Tally())
    for row in found.rows():
        rows.append(Row(row.id, row.place, request := to_request(row, defaults)))
        if isinstance(request, SpecjaxError):
            tally.skip(reason_of(request), row.place)
        elif isinstance(row, data.Row):
            tally.noted.update([LATER_TURNS] * len(row.later_turns))
    if not rows:
        raise SpecjaxError(f"{found.name} has no rows; write one JSON object a line")
    for line in (*tally.skips(), *tally.notes()):
        stderr_console().print(f"specjax: {line}")
    return rows


def json_if_so(file: File) -> File:
    """`--input` takes JSONL under any name, even that of a text file."""
    as_json = dataclasses.replace(file, kind="json")
    with contextlib.suppress(SpecjaxError, StopIteration):
        if file.kind == "text" and isinstance(next(as_json.records())[1], dict):
            return as_json
    return file


def to_request(row: data.Row | data.BadRow, defaults: Mapping[str, Any]) -> Request | SpecjaxError:
    if isinstance(row, data.BadRow):
        return row.error
    try:
        row.refuse_unknown()
        return row.request(defaults)
    except SpecjaxError as error:
        return error


def context_for(rows: Iterable[Row], source: Source) -> int:
    """A `max_context` that holds every good row."""
    config, longest = source.config, 2
    for request in (row.request for row in rows if isinstance(row.request, Request)):
        with contextlib.suppress(SpecjaxError):  # The engine reports a bad row.
            ids = encode(request, source.tokenizer, config.vocab_size, config.context_length)
            longest = max(longest, config.context_length if ids is None else len(ids) + request.max_tokens)
    return rounded_context(longest, config.context_length)


def tokenized(row: Row, engine: Engine) -> Row:
    """The row with its prompt as token ids, or with the reason why the engine cannot run it."""
    if isinstance(row.request, SpecjaxError):
        return row
    try:
        ids = engine.tokenize(row.request)
    except SpecjaxError as error:
        return dataclasses.replace(row, request=error)
    return dataclasses.replace(row, request=with_ids(row.request, ids))
