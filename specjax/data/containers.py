"""Reads the records of a file, one at a time. A record is a row as it was stored, of any shape."""

import collections
import csv
import dataclasses
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from specjax.data.json_values import MAX_ROW, json_values
from specjax.data.rows import OPTIONS, RowError
from specjax.engine.request import Request
from specjax.errors import SpecjaxError, quoted
from specjax.fields import scalar_types
from specjax.files import MAX_BYTES, PIECE, Readable, open_bytes, parse, read_pieces, too_large

Records: TypeAlias = Iterator[tuple[str, Any]]  # Each has its place. One that cannot be read is a `RowError`.

KINDS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
}
KINDS |= dict.fromkeys((".txt", ".text", ".md"), "text")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")

# In CSV these columns hold JSON. Every other cell is text, even if it reads as a number.
LISTS = ("messages", "conversations", "turns", "history", "prompt_token_ids", "answers", "all_classes", "stop")
SCALARS = ("length", *(name for name in OPTIONS if scalar_types(Request)[name] in (bool, int, float)))
PYTHON_LIST = re.compile(r"""[\[{]+['"]""")
PANDAS_INDEX = ("", "Unnamed: 0", "__index_level_0__")


@dataclasses.dataclass(frozen=True)
class File:
    path: Readable
    name: str  # in messages
    kind: str
    most: int = MAX_BYTES  # after decompression

    def records(self) -> Records:
        if isinstance(self.path, Path) and self.path.is_file() and self.path.stat().st_size > self.most:
            raise too_large(self.name, self.most)
        for place, record in READERS[self.kind](self):
            yield f"{self.name}, {place}" if place else self.name, record

    def pieces(self) -> Iterator[str]:
        return read_pieces(
            self.path, self.name, min(self.most, MAX_BYTES) if self.kind == "text" else self.most
        )


def kind_of(name: str) -> str | None:
    path = PurePath(name.lower())
    return KINDS.get(PurePath(path.stem).suffix if path.suffix in COMPRESSED else path.suffix)


def json_records(file: File) -> Records:
    return json_values(file.pieces(), file.name)


def text_records(file: File) -> Records:
    yield "", {"id": PurePath(file.name).name, "text": "".join(file.pieces())}


def parquet_records(file: File) -> Records:
    import pyarrow
    import pyarrow.parquet

    # Parquet is read from its end, which is slow inside an archive, so it is unpacked first.
    is_plain = isinstance(file.path, Path) and PurePath(file.name.lower()).suffix not in COMPRESSED
    with open_bytes(file.path, file.name) as packed, tempfile.TemporaryFile() as unpacked:
        while not is_plain and (piece := packed.read(PIECE)):
            if unpacked.tell() + unpacked.write(piece) > file.most:
                raise too_large(file.name, file.most)
        try:
            # Without a buffer's size, a whole row group would be held at once.
            table = pyarrow.parquet.ParquetFile(
                packed if is_plain else unpacked, buffer_size=PIECE, pre_buffer=False
            )
            rows = (row for batch in table.iter_batches(16, use_threads=False) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield (
                    f"row {number}",
                    {key: no_nan(cell) for key, cell in row.items() if key not in PANDAS_INDEX},
                )
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            cause = str(error).partition("\n")[0]
            raise SpecjaxError(f"cannot read {file.name} as Parquet ({cause}); check the file") from error


def no_nan(cell: Any) -> Any:
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def csv_records(file: File) -> Records:
    first = next((line for line in lines_of(file) if line.strip()), "")
    delimiter = max("\t,;" if ".tsv" in file.name.lower() else ",;\t", key=first.count)
    csv.field_size_limit(MAX_ROW)
    reader, header, line = csv.reader(lines_of(file), delimiter=delimiter, strict=True), None, 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                if header is None:
                    header = checked_header(cells, file.name)
                else:
                    yield f"line {line}", csv_record(header, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise SpecjaxError(f"{file.name}, line {line}: not valid CSV ({error}); check its quotes") from error


def lines_of(file: File) -> Iterator[str]:
    begun: list[str] = []
    for piece in file.pieces():
        begun.append(piece)
        if len(begun) * PIECE > MAX_ROW:
            raise SpecjaxError(f"{file.name} has a line over the limit of {MAX_ROW:,} characters; split it")
        if piece.endswith("\n"):
            yield "".join(begun)
            begun.clear()
    yield "".join(begun)


def checked_header(cells: list[str], name: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    column, count = collections.Counter(filter(None, header)).most_common(1)[0]
    if count > 1:
        raise SpecjaxError(f"{name} has {count} columns named {quoted(column)}; keep one")
    return header


def csv_record(header: list[str], cells: list[str]) -> dict[str, Any] | RowError:
    unnamed = [
        cell for index, cell in enumerate(cells) if index >= len(header) or (index and not header[index])
    ]
    if len(cells) < len(header) or any(unnamed):
        return RowError(
            "the cells do not match the header",
            f"{len(cells)} for {len(header)} columns; quote any text with a separator or a line break",
        )
    pairs = zip(header, cells, strict=False)
    record = {column: csv_value(column, cell) for column, cell in pairs if cell and column not in PANDAS_INDEX}
    for column in LISTS:
        if isinstance(cell := record.get(column), str) and PYTHON_LIST.match(cell):
            return RowError(f"{column} is not valid JSON; write it with json.dumps, or save the table as JSONL")
    return record


def csv_value(column: str, cell: str) -> Any:
    if column in SCALARS:  # Spreadsheets write TRUE, and pandas True.
        return cell if isinstance(value := parse(cell.lower()), SpecjaxError) else value
    if column in (*LISTS, "logit_bias") and isinstance(value := parse(cell), list | dict):
        return value
    return cell


READERS: dict[str, Callable[[File], Records]] = {
    "json": json_records,
    "parquet": parquet_records,
    "csv": csv_records,
    "text": text_records,
}
