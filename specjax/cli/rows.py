"""Turns the rows of an input file into requests. A bad row spoils only itself."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from specjax.engine import Engine, Request
from specjax.engine.request import encode, request_from, with_ids
from specjax.engine.sizing import rounded_context
from specjax.engine.source import Source
from specjax.errors import SpecjaxError
from specjax.fields import check_keys, scalar_types
from specjax.files import read_rows

ROW_KEYS = ["id", *scalar_types(Request)]


@dataclasses.dataclass(frozen=True)
class Row:
    id: Any  # as the user wrote it, or the row's index as text
    place: str
    request: Request | SpecjaxError


def read_requests(path: Path, defaults: Mapping[str, Any]) -> list[Row]:
    rows = []
    for index, (place, row) in enumerate(read_rows(path)):
        given = row.get("id") if isinstance(row, dict) else None
        rows.append(Row(str(index) if given is None else given, f"{path}, {place}", to_request(row, defaults)))
    if not rows:
        raise SpecjaxError(f"{path} has no rows; write one JSON object a line")
    return rows


def to_request(row: Any, defaults: Mapping[str, Any]) -> Request | SpecjaxError:
    if isinstance(row, SpecjaxError):
        return row
    if not isinstance(row, dict):
        return SpecjaxError('a row must be a JSON object, such as {"prompt": "Hello"}')
    try:
        check_keys((key for key, value in row.items() if value is not None), ROW_KEYS, "field")
        return request_from(row, defaults)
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
