"""Users' text files. They are read as they come: with a BOM, CRLF or blank lines, as UTF-16, or gzipped."""

import codecs
import contextlib
import gzip
import io
import itertools
import json
import secrets
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from specjax.errors import SpecjaxError

Readable: TypeAlias = Path | zipfile.Path

MAX_BYTES = 1 << 30
MAX_ROW = 1 << 28  # characters
PIECE = 1 << 18  # bytes


def read_text(path: Readable) -> str:
    return "".join(read_pieces(path))


def read_pieces(path: Readable, most: int = MAX_BYTES) -> Iterator[str]:
    """The file, or standard input for `-`, a piece at a time and with line ends as `\\n`."""
    name = "standard input" if str(path) == "-" else str(path)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as raw:
            file: Any = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
            file = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            yield from decoded(iter(lambda: file.read(PIECE), b""), name, most)
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise SpecjaxError(f"{name} is a damaged archive ({error}); copy it again") from error
    except OSError as error:
        raise SpecjaxError(f"cannot read {name}: {error.strerror or 'no such file'}; check the path") from error


def decoded(pieces: Iterator[bytes], name: str, most: int) -> Iterator[str]:
    first, size, line = next(pieces, b""), 0, 1
    encoding = "utf-16" if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    for piece in itertools.chain([first], pieces, [b""]):
        if (size := size + len(piece)) > most:
            raise SpecjaxError(f"{name} is over the limit of {most >> 30} GiB; split it")
        try:
            text = decoder.decode(piece, final=not piece)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise SpecjaxError(f"{name} is not UTF-8 text at line {line}; save it as UTF-8") from error
        line += text.count("\n")
        yield text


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


def read_rows(path: Readable, most: int = MAX_BYTES) -> Iterator[tuple[str, Any]]:
    """Each row with its place, holding only one at a time. A line that is not JSON is a `SpecjaxError` row."""
    pieces = read_pieces(path, most)
    head = "".join(itertools.islice(pieces, 4))
    first, _, rest = head.lstrip().partition("\n")
    pieces = itertools.chain([head], pieces)
    if first.startswith("[") and not (rest.strip() and isinstance(parse(first), list)):
        yield from ((f"row {number}", row) for number, row in enumerate(array_items(pieces, str(path)), 1))
    elif rest.strip() and isinstance(whole := parse(head), dict):  # One object spread over lines.
        yield "row 1", whole
    else:
        for number, line in enumerate(lines_of(pieces, str(path)), 1):
            if line := line.strip().removeprefix("\ufeff"):
                yield f"line {number}", parse(line)


def lines_of(pieces: Iterator[str], name: str) -> Iterator[str]:
    """Not by splitlines, which also breaks at characters that JSON allows inside a string."""
    begun: list[str] = []
    for piece in pieces:
        *ended, last = piece.split("\n")
        for line in ended:
            yield "".join([*begun, line])
            begun = []
        begun.append(last)
        if sum(map(len, begun)) > MAX_ROW:
            raise SpecjaxError(f"{name} has a line of over {MAX_ROW:,} characters; write one object a line")
    yield "".join(begun)


def array_items(pieces: Iterator[str], name: str) -> Iterator[Any]:
    decoder, text, at, lines = json.JSONDecoder(parse_constant=missing_number), "", 0, 1

    def read_more() -> bool:
        """At least doubles what is held, so that a long row is parsed only a few times."""
        nonlocal text, at, lines
        lines, held, added = lines + text.count("\n", 0, at), [text[at:]], 0
        while added <= len(held[0]) < MAX_ROW and (piece := next(pieces, None)) is not None:
            held.append(piece)
            added += len(piece)
        text, at = "".join(held), 0
        return added > 0

    def next_mark() -> str:
        nonlocal at
        while (at := json.decoder.WHITESPACE.match(text, at).end()) == len(text) and read_more():  # type: ignore[attr-defined]
            pass
        return text[at : at + 1]

    def refusal(cause: object, where: int) -> SpecjaxError:
        line = lines + text.count("\n", 0, where)
        return SpecjaxError(f"{name}, line {line}: not valid JSON ({cause}); correct it")

    mark = next_mark()
    while mark != "]":
        at += 1
        if (mark := next_mark()) == "]":
            break
        while True:
            try:
                item, end = decoder.raw_decode(text, at)
                if end < len(text):
                    break
                raise json.JSONDecodeError("the array is not closed", text, end)
            except (ValueError, RecursionError) as error:
                failure = refusal(getattr(error, "msg", error), getattr(error, "pos", at))
                if not read_more():
                    raise failure from error
        at = end
        yield item
        if (mark := next_mark()) not in (",", "]"):
            raise refusal("expected a comma" if mark else "the array is not closed", at)
    at += 1
    if next_mark():
        raise refusal("more follows the array", at)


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
