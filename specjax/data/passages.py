"""Reads the parts of a prompt, such as its context, that data sets keep in fields of their own."""

from typing import Any

from specjax.data.answers import answers_of
from specjax.data.rows import RowError

SHORTEST_COPY = 20  # characters. A shorter text may occur in a prompt by chance.
DEEPEST = 8


def passages_of(given: Any, name: str, depth: int = 0) -> str:
    """Joins all the text in a field, such as a list of passages that each have a title and sentences."""
    if isinstance(given, bytes) or depth > DEEPEST:
        raise RowError(f"{name} must be text, a number, or a list of those")
    if isinstance(given, dict):
        given = list(given.values())
        if all(isinstance(each, list) and len(each) == len(given[0]) for each in given):
            given = list(zip(*given, strict=True))  # The hub stores a list of objects as an object of lists.
    if isinstance(given, list | tuple):
        parts = (passages_of(each, name, depth + 1) for each in given)
        return ("\n" if depth else "\n\n").join(filter(None, parts))
    return given if isinstance(given, str) else "".join(answers_of(given) or ())


def is_copy(part: str, prompt: str) -> bool:
    """Whether `prompt` already holds `part`. Some data sets store a finished prompt beside its parts."""
    return part.strip() == prompt.strip() or (len(part) >= SHORTEST_COPY and part.strip() in prompt)
