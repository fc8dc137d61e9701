"""Users' text files. They are read as people save them: with a BOM, CRLF or blank lines, or as UTF-16."""

import codecs
import contextlib
import json
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.errors import SpecjaxError

MAX_BYTES = 1 << 30


def read_text(path: Path) -> str:
    """The file, or standard input for `-`, with line ends as `\\n`."""
    name = "standard input" if str(path) == "-" else str(path)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            data = bytearray()
            while len(data) <= MAX_BYTES and (piece := file.read(1 << 20)):
                data += piece
    except OSError as error:
        raise SpecjaxError(f"cannot read {name}: {error.strerror}; check the path") from error
    if len(data) > MAX_BYTES:
        raise SpecjaxError(f"{name} is over the limit of 1 GiB; split it")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecjaxError(f"{name} is not UTF-8 text at line {line}; save it as UTF-8") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to. The file is then whole or untouched, even if another process writes it too."""
    path = path.resolve()  # A link stays a link.
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def read_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row with its place in the file. A line that is not JSON gives a `SpecjaxError` as its row."""
    text = read_text(path)
    whole = parse(text)
    if isinstance(whole, list | dict):  # A JSON array, or one object spread over lines.
        rows = whole if isinstance(whole, list) else [whole]
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
        return
    # Not splitlines, which also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().removeprefix("\ufeff"):
            yield f"line {number}", parse(line)


def missing_number(spelling: str) -> None:
    """pandas writes an empty cell as NaN."""
    if spelling != "NaN":
        raise ValueError(f"{spelling} is not a number")


def parse(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=missing_number)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return SpecjaxError(f"not valid JSON ({cause}); write one object a line")
