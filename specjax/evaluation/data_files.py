"""Finds a data set's files, here or on the hub, and reads their rows one at a time."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.errors import SpecjaxError
from specjax.files import Readable, read_rows, read_text
from specjax.models.hub import fetch_data_file

HUB = "hf://datasets/"
TEXT, TABLES = (".txt", ".md"), (".jsonl", ".json", ".parquet")
MOST_BYTES = 1 << 36


def find_files(name: str, folder: Path) -> list[Readable]:
    """A file, a folder's data files, or a member of a zip archive. `folder` is where relative paths start."""
    outer, zipped, member = name.partition(".zip/")
    outer += zipped.rstrip("/")
    path = (
        fetch_data_file(outer.removeprefix(HUB)) if outer.startswith(HUB) else folder / Path(outer).expanduser()
    )
    try:
        found: Readable = zipfile.Path(path) / member if zipped else path
    except (OSError, zipfile.BadZipFile) as error:
        raise SpecjaxError(f"cannot open {path} as a zip archive ({error}); check the path") from error
    if not found.is_dir():
        return [found]
    files: list[Any] = sorted((each for each in found.iterdir() if kind(each) in TEXT + TABLES), key=str)
    if not files:
        raise SpecjaxError(f"{found} holds no {', '.join(TEXT + TABLES)} file; name one")
    # Beside tables, a text file is a licence or a note.
    return [each for each in files if kind(each) in TABLES] or files


def kind(path: Readable) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def rows_of(path: Readable) -> Iterator[tuple[str, Any]]:
    """Each with its file and place. A text file is one book."""
    if kind(path) in TEXT:
        yield str(path), {"id": path.name, "text": read_text(path)}
        return
    for place, row in parquet_rows(path) if kind(path) == ".parquet" else read_rows(path, MOST_BYTES):
        yield f"{path}, {place}", row


def parquet_rows(path: Readable) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            rows = (
                row for batch in pyarrow.parquet.ParquetFile(file).iter_batches(16) for row in batch.to_pylist()
            )
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, pyarrow.ArrowException) as error:
        raise SpecjaxError(f"cannot read {path} as Parquet ({error}); check the file") from error
