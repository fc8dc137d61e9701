"""Reads the records of a CSV file, as programs and spreadsheets save it."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from specjax.data.answers import answers_of
from specjax.data.json_values import MAX_ROW
from specjax.data.rows import OPTIONS, SYNONYMS, RowError
from specjax.engine.request import Request
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.fields import scalar_types
from specjax.utils.files import parse

# These columns hold JSON. Every other cell is text, even if it reads as a number.
LISTS = ("messages", "conversations", "turns", "history", "prompt_token_ids", "answers", "all_classes", "stop")
SCALARS = {"length": int} | {
    name: kind for name, kind in scalar_types(Request).items() if name in OPTIONS and kind in (bool, int, float)
}
PYTHON_LIST = re.compile(r"""[\[{]+['"]""")
PYTHON_TEXTS = re.compile(r"\['.*'\]")
ALWAYS_TEXT = ("prompt", "question", "instruction", "text")
MISSING = ("NaN", "nan")  # as pandas and Python print an empty cell
THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
PANDAS_INDEX = ("", "unnamed:_0", "__index_level_0__")
NO_SEPARATOR = "\x1f"


def csv_rows(lines: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    """Yields each record with its line number. The separator is detected from the header."""
    lines, line = (whole(each, name) for each in lines), 1
    while (first := next(lines, "")).isspace() or re.fullmatch(r"sep=.\r?\n?", first):  # Excel reads `sep=`.
        line += 1
    # A table of one column has no separator, so its text may hold any of them.
    separator = max(NO_SEPARATOR + ("\t,;" if ".tsv" in name.lower() else ",;\t"), key=first.count)
    csv.field_size_limit(MAX_ROW)
    reader = csv.reader(
        itertools.chain([first], lines),
        delimiter=separator,
        skipinitialspace=f"{separator} " in first,
        strict=True,
    )
    header, start = None, line
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if header is None:
                    header = checked_header(cells, name)
                else:
                    yield f"line {line}", record_of(header, cells)
            line = start + reader.line_num
    except csv.Error as error:
        raise SpecjaxError(f"{name}, line {line}: not valid CSV ({error}); check its quotes") from error


def whole(line: str, name: str) -> str:
    if len(line) >= MAX_ROW:
        raise SpecjaxError(f"{name} has a line over the limit of {MAX_ROW:,} characters; split it")
    return line


def checked_header(cells: list[str], name: str) -> list[str]:
    """Returns the header's cells as field names, and refuses a name that occurs twice.

    `Max Tokens` becomes `max_tokens`. Only LongBench's `choice_A` to `choice_D` have a capital.
    """
    header = ["_".join(cell.lower().split()) for cell in cells]
    header = [re.sub(r"(?<=^choice_)[a-d]$", lambda letter: letter[0].upper(), each) for each in header]
    column, count = collections.Counter(filter(None, header)).most_common(1)[0]
    if count > 1:
        raise SpecjaxError(f"{name} has {count} columns named {quoted(column)}; keep one")
    return header


def record_of(header: list[str], cells: list[str]) -> dict[str, Any] | RowError:
    if len(cells) < len(header) or any(cells[len(header) :]):
        return RowError(
            "the cells do not match the header",
            f"{len(cells)} for {len(header)} columns; quote any text with a separator or a line break",
        )
    pairs = list(zip(header, cells, strict=False))
    if any(cell and not column for column, cell in pairs[1:]):
        return RowError("a cell's column has no name; give it one in the first line")
    record = {column: value_of(column, cell) for column, cell in pairs if cell and column not in PANDAS_INDEX}
    for column in LISTS:
        if isinstance(cell := record.get(column), str) and PYTHON_LIST.match(cell):
            return not_json(column)
    if isinstance(answer := record.get("answer"), str) and PYTHON_TEXTS.fullmatch(answer):
        return not_json("answer")
    return record


def not_json(column: str) -> RowError:
    return RowError(f"{column} is not valid JSON; write it with json.dumps, or save the table as JSONL")


def value_of(column: str, cell: str) -> Any:
    """Converts a cell to its column's type.

    A cell that cannot be converted stays text, so that the option's own check refuses it later.
    """
    if cell in MISSING and column not in ALWAYS_TEXT:
        return None
    column = SYNONYMS.get(column, column)
    if column == "answer" and isinstance(value := parse(cell), list | dict) and answers_of(value) is not None:
        return value
    if (kind := SCALARS.get(column)) is int and THOUSANDS.fullmatch(cell):  # 1.000 may be one, or a thousand.
        return cell
    if kind is not None:  # Spreadsheets write TRUE and 0,7, and pandas True and nan.
        text = cell.lower().replace("nan", "NaN").replace(",", "." if kind is float else ",")
        return cell if isinstance(value := parse(text), SpecjaxError) else value
    if column in (*LISTS, "logit_bias", "stop_token_ids") and isinstance(value := parse(cell), list | dict):
        return value
    return cell
