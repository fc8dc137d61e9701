"""Long documents cut from books, with facts planted in them, and the prompts that ask about them.

A shorter document is the start of a longer one, so one stored prefill serves every length and question.
"""

import random
from typing import NamedTuple

from specjax.text.tokenizer import Tokenizer

CITIES = ("Lisbon", "Nairobi", "Osaka", "Calgary", "Tbilisi", "Adelaide", "Quito", "Bergen", "Dakar", "Hanoi")
FIRST_NEEDLE, NEEDLE_EVERY, LONGEST = 2_500, 6_000, 100_000  # characters
PAST_BOUNDARY = 4  # tokens, so that a question cannot change the last token of the stored pages
SYSTEM = "You answer questions about a text."


class Document(NamedTuple):
    text: str
    needles: dict[str, str]  # the number that it gives for each city


def chat(tokenizer: Tokenizer, text: str, question: str) -> list[int]:
    # SmolLM3 would otherwise think aloud, and begin with today's date, which no stored prefix has.
    flags = " /no_think /system_override" * ("<think>" in tokenizer.decode(_opening(tokenizer)))
    messages = [
        {"role": "system", "content": SYSTEM + flags},
        {"role": "user", "content": f"{text}\n\n{question}"},
    ]
    return tokenizer.encode_chat(messages)


def _opening(tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode_chat([{"role": "user", "content": "Hello."}])


def document(tokenizer: Tokenizer, book: str, start: int, tokens: int) -> Document:
    """Cuts a document from character `start` on, which ends just past token `tokens` of its prompts."""
    text, draw = book[start : start + LONGEST], random.Random(start)
    needles = {city: str(draw.randrange(10**6, 10**7)) for city in CITIES}
    for index, (city, number) in reversed(list(enumerate(needles.items()))):
        at = text.index(". ", FIRST_NEEDLE + index * NEEDLE_EVERY) + 2
        text = f"{text[:at]}The special magic number for {city} is {number}. {text[at:]}"
    empty, filled = chat(tokenizer, "", ""), chat(tokenizer, "Text", "")
    before = next(at for at, (one, other) in enumerate(zip(empty, filled, strict=False)) if one != other)
    text = tokenizer.decode(tokenizer.encode(text)[: tokens + PAST_BOUNDARY - before])
    return Document(text, {city: number for city, number in needles.items() if f"{number}." in text})
