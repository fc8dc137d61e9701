"""Reading a model's JSON files, with errors that name the file or the field at fault."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specjax.utils.errors import SpecjaxError, quoted

Json = Mapping[str, Any]

MOST_BYTES = 128 << 20  # The largest tokenizers have about 35 MB.
LARGEST_COUNT = 2**31 - 1


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise SpecjaxError(f"Cannot read {path} ({error.strerror}); check the file.") from error
    if len(data) > MOST_BYTES:
        raise SpecjaxError(
            f"{path} is over the limit of {MOST_BYTES >> 20} MiB; check that it is the right file."
        )
    refuse_lfs_pointer(path, data)
    return data


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, with or without a byte-order mark, or a UTF-16 one as PowerShell saves it."""
    data = read_bytes(path)
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise SpecjaxError(f"{path} is not UTF-8 text; save it as UTF-8 or download it again.") from error


def read_json(path: Path) -> Json:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SpecjaxError(f"{path} is not valid JSON ({error}); fix it or download it again.") from error
    if not isinstance(value, dict):
        raise SpecjaxError(f"{path} does not hold a JSON object; fix it or download it again.")
    return value


def read_optional_json(path: Path) -> Json:
    return read_json(path) if path.exists() else {}


def refuse_lfs_pointer(path: Path, first_bytes: bytes) -> None:
    if first_bytes.startswith(b"version https://git-lfs"):
        raise SpecjaxError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there.")


def count(fields: Json, key: str, default: int | None = None) -> int:
    """Returns the positive integer at `key`.

    Here and below, null means the default, and no default is an error.
    """
    value = _lookup(fields, key, default)
    if not _is_positive(value) or value != int(value):
        raise wrong_value(key, value, "a positive integer")
    if value > LARGEST_COUNT:
        raise wrong_value(key, value, f"{LARGEST_COUNT} or less")
    return int(value)


def number(fields: Json, key: str, default: float | None = None) -> float:
    value = _lookup(fields, key, default)
    if not _is_positive(value):
        raise wrong_value(key, value, "a positive number")
    return float(value)


def flag(fields: Json, key: str, default: bool = False) -> bool:
    value = _lookup(fields, key, default)
    if value not in (True, False):
        raise wrong_value(key, value, "true or false")
    return bool(value)


def section(fields: Json, key: str) -> Json:
    value = _lookup(fields, key, {})
    if not isinstance(value, Mapping):
        raise wrong_value(key, value, "an object")
    return value


def wrong_value(key: str, value: object, wanted: str) -> SpecjaxError:
    return SpecjaxError(f"{key} is {quoted(value)}; set it to {wanted}.")


def _lookup(fields: Json, key: str, default: object) -> Any:
    value = default if fields.get(key) is None else fields[key]
    if value is None:
        raise SpecjaxError(f"{key} is missing; add it.")
    return value


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value <= sys.float_info.max
