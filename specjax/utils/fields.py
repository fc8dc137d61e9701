"""Checks users' values against a dataclass's annotations, with one-line errors that name the key."""

import dataclasses
import difflib
import math
import numbers
import types
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from specjax.utils.errors import LONGEST_QUOTE, SpecjaxError, quoted

KINDS: dict[type, tuple[Any, str]] = {
    bool: (bool | np.bool_, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
}


def option(default: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """Declares a numeric field with inclusive bounds."""
    return dataclasses.field(default=default, metadata={"bounds": (low, high)})


def choice(default: str | None, *choices: str) -> Any:
    return dataclasses.field(default=default, metadata={"choices": choices})


def scalar_types(cls: type) -> dict[str, type | None]:
    """Returns each field's type if it is a plain scalar, optional or not, and None for any other field."""
    options = {
        field.name: set(field.type.__args__ if isinstance(field.type, types.UnionType) else [field.type])
        for field in dataclasses.fields(cls)
    }
    alone = {name: kinds - {type(None)} for name, kinds in options.items()}
    return {name: next((kind for kind in KINDS if kinds == {kind}), None) for name, kinds in alone.items()}


def check_fields(instance: Any, *names: str) -> None:
    """Checks the named fields, or by default all of them."""
    kinds = scalar_types(type(instance))
    for field in dataclasses.fields(instance):
        value, kind = getattr(instance, field.name), kinds[field.name]
        if kind is None or (value is None and field.default is None) or (names and field.name not in names):
            continue
        accepted, wording = KINDS[kind]
        if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
            raise SpecjaxError(f"{field.name} must be {wording}, not {quoted(value)}")
        low, high = field.metadata.get("bounds", (None, None))
        if low is not None and not low <= value <= high:  # NaN fails too.
            bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise SpecjaxError(f"{field.name} must be {bounds}, not {quoted(value)}")
        if "choices" in field.metadata:
            check_keys([value], field.metadata["choices"], field.name)


def check_keys(keys: Iterable[Any], known: Collection[str], what: str) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(str(key)[:LONGEST_QUOTE], known, n=1)
            remedy = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(sorted(known))}"
            raise SpecjaxError(f"unknown {what} {quoted(key)}; {remedy}")
