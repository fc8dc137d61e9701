"""Turns the rows of an input file into requests. A bad row spoils only itself."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from specjax import data
from specjax.data.containers import File
from specjax.data.rows import reason_of
from specjax.data.tally import LATER_TURNS
from specjax.engine import Request
from specjax.engine.plan import Plan
from specjax.engine.sizing import rounded_context
from specjax.utils.errors import SpecjaxError
from specjax.utils.progress import say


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
        say(line)
    return rows


def json_if_so(file: File) -> File:
    """Treats a text file as JSON if it begins with an object, so that `--input` takes JSONL under any name."""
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


def checked(rows: Iterable[Row], check: Callable[[Request], Request], is_batch: bool) -> list[Row]:
    """Passes each good row's request through `check`. In a batch, an error spoils only its own row."""

    def one(row: Row) -> Row:
        try:
            return (
                dataclasses.replace(row, request=check(row.request))
                if isinstance(row.request, Request)
                else row
            )
        except SpecjaxError as error:
            if not is_batch:
                raise
            return dataclasses.replace(row, request=error)

    return list(map(one, rows))


def with_room(plan: Plan, request: Request) -> Request:
    """Returns an encoded request, if the plan has room for it."""
    plan.require_room(len(request.prompt_token_ids or ()), request.max_tokens)
    return request


def context_for(rows: Iterable[Row], most: int) -> int:
    """Returns a `max_context` that holds every good row, once the rows are encoded."""
    requests = (row.request for row in rows if isinstance(row.request, Request))
    lengths = (len(each.prompt_token_ids or ()) + each.max_tokens for each in requests)
    return rounded_context(max(lengths, default=2), most)
