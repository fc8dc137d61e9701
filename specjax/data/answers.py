"""Converts reference answers to text, however a table or a data set stored them."""

import math
from decimal import Decimal
from typing import Any


def answers_of(given: Any) -> tuple[str, ...] | None:
    """Returns a value's answers as text, leaving out empty and missing ones.

    It returns None if the value is neither an answer nor a list of them.
    """
    if isinstance(given, dict):  # SQuAD stores answers as an object with `text` and `answer_start`.
        return answers_of(given["text"]) if "text" in given else None
    if isinstance(given, list):
        each = [answers_of(item) for item in given]
        return None if None in each else tuple(answer for answers in each for answer in answers or ())
    if given is None or (isinstance(given, float) and math.isnan(given)):
        return ()
    if isinstance(given, float | Decimal):  # A column with an empty cell stores 18 as 18.0.
        return (format(Decimal(str(given)).normalize(), "f"),)
    if isinstance(given, bytes):
        return None
    return (str(given),) if str(given).strip() else ()
