"""Reads the records of a file, one at a time. A record is a row as it was stored, of any shape."""

import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from specjax.data.csv_rows import csv_rows
from specjax.data.json_values import MAX_ROW, json_values
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import MAX_BYTES, PIECE, Readable, open_bytes, read_pieces, too_large

# Each item is a place, such as "line 3", and the record there. A record that cannot be read is a `RowError`.
Records: TypeAlias = Iterator[tuple[str, Any]]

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

PANDAS_INDEX = ("", "Unnamed: 0", "__index_level_0__")


@dataclasses.dataclass(frozen=True)
class File:
    path: Readable
    name: str  # what messages call the file
    kind: str
    most: int = MAX_BYTES  # the size limit in bytes, after decompression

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
    return csv_rows(read_pieces(file.path, file.name, file.most, exact=True, longest=MAX_ROW), file.name)


READERS: dict[str, Callable[[File], Records]] = {
    "json": json_records,
    "parquet": parquet_records,
    "csv": csv_records,
    "text": text_records,
}
