"""Takes a model's reasoning out of an output or a reference, so that only answers are compared."""

import re
from collections.abc import Sequence

from specjax.text.tokenizer import Tokenizer

OPEN, CLOSE = "<think>", "</think>"
REASONING = re.compile(rf"{OPEN}.*?(?:{CLOSE}|\Z)", re.DOTALL)
BLANK_LINES = re.compile(r"\A\s*\n")  # A line of code keeps its indent.
PROMPT_END = 16  # tokens, enough to spell a tag and the line breaks after it


def answer_in(text: str, tokenizer: Tokenizer, prompt: Sequence[int], output: Sequence[int] = ()) -> str:
    """Returns an output without its reasoning. `output` holds the ids of `text`.

    An output that was cut inside its reasoning has no answer.
    """
    text = with_tags(text, output, tokenizer)
    ending = b"".join(map(tokenizer.token_bytes, prompt[-PROMPT_END:])).rstrip()
    return without_reasoning(OPEN * ending.endswith(OPEN.encode()) + text)


def without_reasoning(text: str) -> str:
    if CLOSE in text.partition(OPEN)[0]:  # The chat template wrote the opening tag.
        text = OPEN + text
    answer, count = REASONING.subn("", text)
    return BLANK_LINES.sub("", answer) if count else text


def with_tags(text: str, ids: Sequence[int], tokenizer: Tokenizer) -> str:
    """Puts back the tags that are special tokens, which decoding leaves out."""
    for at, token in reversed(list(enumerate(ids))):
        name = tokenizer.token_bytes(token).decode(errors="replace")
        if name in (OPEN, CLOSE) and not tokenizer.decode([token]):
            before = len(tokenizer.decode(ids[:at]))
            text = text[:before] + name + text[before:]
    return text
