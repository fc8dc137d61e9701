"""Reads users' files as they come, compressed or in any Unicode encoding, and writes files atomically."""

import contextlib
import io
import json
import os
import re
import secrets
import shutil
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from xopen import xopen

from specjax.utils.errors import SpecjaxError

Readable: TypeAlias = Path | zipfile.Path

MAX_BYTES = 1 << 30
PIECE = 1 << 16  # characters
PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")  # what `replacing` leaves if its process is killed


def name_of(path: Readable) -> str:
    return "standard input" if str(path) == "-" else str(path)


def too_large(name: str, most: int) -> SpecjaxError:
    return SpecjaxError(f"{name} is over the limit of {most >> 30} GiB; split it")


@contextlib.contextmanager
def open_bytes(path: Readable, name: str) -> Iterator[Any]:
    """Opens a file, or standard input for `-`, and decompresses it. A failure becomes a `SpecjaxError`."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            raw: Any = file
            yield xopen(raw if hasattr(raw, "peek") else io.BufferedReader(raw), "rb", threads=0)
    except SpecjaxError:
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        if (
            cause := "no such file"
            if isinstance(error, FileNotFoundError)
            else getattr(error, "strerror", None)
        ):
            raise SpecjaxError(f"cannot read {name}: {cause}; check the path") from error
        raise SpecjaxError(f"{name} is a damaged archive ({error}); copy it again") from error


def read_pieces(
    path: Readable, name: str, most: int = MAX_BYTES, *, exact: bool = False, longest: int | None = None
) -> Iterator[str]:
    """Yields a file's text a line at a time, and a long line in pieces.

    Line ends become `\\n` unless `exact` is set.
    """
    with open_bytes(path, name) as file:
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), newline="" if exact else None)
        size, line = 0, 1
        try:
            while piece := text.readline(longest or PIECE):
                if (size := size + len(piece)) > most:
                    raise too_large(name, most)
                line += piece.endswith(("\n", "\r"))
                yield piece
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise SpecjaxError(f"{name} is not UTF-8 text at line {line}; save it as UTF-8") from error
        finally:
            text.detach()  # Standard input stays open.


def read_text(path: Readable, *, exact: bool = False) -> str:
    return "".join(read_pieces(path, name_of(path), exact=exact))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, and then moves that file to `path`.

    The file at `path` is thus either whole or untouched, even if another process writes it too.

    A file that exists keeps its mode and group, and its new content is never more widely readable.
    """
    if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
        yield path
        return
    path = path.resolve()  # A link stays a link.
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if path.exists():
            partial.touch(mode=0o600)
        yield partial
        # There may be no old file, and some file systems have neither groups nor modes.
        with contextlib.suppress(OSError):
            os.chown(partial, -1, path.stat().st_gid)
        with contextlib.suppress(OSError):
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def missing_number(spelling: str) -> None:
    """Reads NaN as null, since that is how pandas writes an empty cell, and refuses the infinities."""
    if spelling != "NaN":
        raise ValueError(f"{spelling} is not a number")


def parse(text: str) -> Any:
    """Returns the JSON value, or the `SpecjaxError` that says why the text is not one."""
    try:
        return json.loads(text, parse_constant=missing_number)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return SpecjaxError(f"not valid JSON ({cause}); write one object a line")
