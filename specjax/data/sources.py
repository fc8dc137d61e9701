"""Finds the files that a name stands for: a file, a folder, a zip's member, a hub file or standard input."""

import contextlib
import dataclasses
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from specjax.data.containers import KINDS, File, Records, kind_of
from specjax.data.rows import BadRow, Row
from specjax.data.shapes import rows_of
from specjax.data.tally import Tally
from specjax.models import hub
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import MAX_BYTES, PIECE, Readable, too_large

HUB = "hf://datasets/"
ZIP = re.compile(r"(.*?\.zip)(?:/(.*))?", re.IGNORECASE)
HIDDEN = (".", "__MACOSX", "~$")
NOTES = re.compile(
    r"(readme|licen[cs]e)([-_.].*)?|(copying|notice|changelog|citation|metadata|dataset_infos?)\.\w+",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Data:
    """The files of one data source. They may be read any number of times, and only one row is held at once."""

    name: str
    files: Sequence[File]
    left_out: Sequence[tuple[str, str]] = ()  # a folder's other entries, each with the reason
    copy: IO[bytes] | None = None  # the temporary file with a pipe's content, held so that it is not deleted

    def records(self) -> Records:
        for file in self.files:
            yield from file.records()

    def rows(self, templates: Mapping[str, str] | None = None) -> Iterator[Row | BadRow]:
        """Yields the rows of all the files, and raises if one cannot be read.

        `templates` replace LongBench's prompts, by task.
        """
        return rows_of(self.records(), templates or {})

    def count_left_out(self, tally: Tally) -> Tally:
        for name, reason in self.left_out:
            tally.note(f"files left out as {reason}", name)
        return tally


def open_data(name: str, folder: Path = Path(), most: int = MAX_BYTES) -> Data:
    """Finds the files that `name` stands for.

    Relative paths start at `folder`, and a file may hold up to `most` bytes. Only `hf://` names are remote.
    """
    try:
        path = Path("-") if name == "-" else locate(name, folder)
        shown = name if name.startswith(HUB) else "standard input" if name == "-" else str(path)
        if name != "-" and path.is_dir():
            return folder_data(path, shown.rstrip("/"), most)
        kind = kind_of(shown) or "json"
        if name == "-" or (isinstance(path, Path) and path.is_fifo()):
            with contextlib.nullcontext(sys.stdin.buffer) if name == "-" else path.open("rb") as pipe:
                copy = copied(pipe, shown, most)
            return Data(shown, [File(Path(copy.name), shown, kind, most)], copy=copy)
        return Data(shown, [File(path, shown, kind, most)])
    except OSError as error:
        raise SpecjaxError(f"cannot read {name}: {error.strerror}; check the path") from error


def locate(name: str, folder: Path) -> Readable:
    def outer(name: str) -> Path:
        if name.startswith(HUB):
            return hub.fetch_data_file(name.removeprefix(HUB))
        return folder / os.path.expanduser(name)  # noqa: PTH111 (Path raises on ~typo)

    if not (zipped := ZIP.fullmatch(name)) or (archive := outer(zipped[1])).is_dir():
        return outer(name)
    try:
        return zipfile.Path(archive) / (zipped[2] or "")
    except zipfile.BadZipFile as error:
        raise SpecjaxError(f"cannot open {archive} as a zip archive ({error}); copy it again") from error


def copied(pipe: Any, name: str, most: int) -> IO[bytes]:
    copy = tempfile.NamedTemporaryFile()  # noqa: SIM115
    while piece := pipe.read(PIECE):
        if copy.tell() + copy.write(piece) > most:
            raise too_large(name, most)
    copy.flush()
    return copy


def folder_data(folder: Readable, name: str, most: int) -> Data:
    """Returns a folder's tables, or its text files if it has none. Beside a table, a text file is a note."""
    paths: list[Any] = list(folder.iterdir())
    entries = {each.name: each for each in sorted(paths, key=str)}
    reasons = {entry: why_not_data(path) for entry, path in entries.items()}
    if any(not reason and kind_of(entry) != "text" for entry, reason in reasons.items()):
        reasons |= {
            entry: "notes" for entry, reason in reasons.items() if not reason and kind_of(entry) == "text"
        }
    files = [
        File(entries[entry], f"{name}/{entry}", kind_of(entry) or "json", most)
        for entry, reason in reasons.items()
        if not reason
    ]
    if not files:
        inner = next((f", such as {name}/{entry}" for entry, why in reasons.items() if why == "folders"), "")
        raise SpecjaxError(f"{name} holds no data file ({', '.join(KINDS)}); name a file or its folder{inner}")
    return Data(name, files, [(f"{name}/{entry}", reason) for entry, reason in reasons.items() if reason])


def why_not_data(path: Readable) -> str | None:
    if path.name.startswith(HIDDEN):
        return "hidden"
    if path.is_dir():
        return "folders"
    if NOTES.fullmatch(path.name):
        return "notes"
    return None if kind_of(path.name) else "of an unknown kind"
