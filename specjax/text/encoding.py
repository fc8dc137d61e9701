"""Runs a `tokenizers` tokenizer on text of any size.

Encoding takes over 100 bytes of memory a character, so a long text's tokens are first counted in chunks.
"""

import re
from collections.abc import Iterator

import tokenizers

from specjax.utils.errors import SpecjaxError

_SHORT = 2**12  # characters
_CHUNK, _OVERLAP = 2**15, 2**8  # characters
_PART = 2**19  # characters
_WORD_END = re.compile(r"(?<=\w)\s")
_CUT_ERROR, _END_ERROR = 4, 2**8  # tokens that a count may gain at each cut, and at its end


def encode_text(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    """Returns the ids of `text`, with no special tokens added around them."""
    if not isinstance(text, str):
        raise SpecjaxError(f"The prompt is of type {type(text).__name__}; pass a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise SpecjaxError(
            f"The prompt holds the lone surrogate U+{ord(text[error.start]):04X}, which is not a "
            "character; pass valid UTF-8."
        ) from error
    if len(text) <= _SHORT:
        return backend.encode(text, add_special_tokens=False).ids
    # Only the batch methods release the GIL, so that other threads go on.
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def encode_parts(backend: tokenizers.Tokenizer, text: str) -> Iterator[int]:
    """Yields the ids of `text`, encoding a part at a time.

    Each part stops at the end of a word if it can, since a token ends there too.
    """
    start = 0
    while start < len(text):
        cut = _WORD_END.search(text, start + _PART, start + _PART + _CHUNK)
        end = cut.start() if cut else start + _PART + _CHUNK
        # Some tokenizers put a space at the start of a text. Encoding a part after earlier text avoids that.
        before = text[max(start - _OVERLAP, 0) : start]
        known, ids = encode_text(backend, before), encode_text(backend, before + text[start:end])
        yield from ids[len(known) :] if ids[: len(known)] == known else encode_text(backend, text[start:end])
        start = end


def overflow(backend: tokenizers.Tokenizer, text: str, limit: int) -> int | None:
    """Returns a number of leading characters that surely give over `limit` tokens.

    It returns None if it finds no such number before the end of the text.
    """
    count = 0
    for end in range(_CHUNK, len(text), _CHUNK):
        # A cut splits tokens. Counting a chunk after the text before it, less that text, cancels this out.
        start = end - _CHUNK
        before = text[max(start - _OVERLAP, 0) : start]
        count += len(encode_text(backend, before + text[start:end])) - len(encode_text(backend, before))
        count -= _CUT_ERROR
        if count > limit + _END_ERROR:
            return end
    return None
