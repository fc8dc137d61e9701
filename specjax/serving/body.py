"""Reads a request's body from the socket into a JSON object, in bounded time and memory.

Parsing holds the GIL, and a few bytes of JSON can become a hundred in Python. One emoji quadruples a text,
which a chat template then copies several times. So a body is measured before it is parsed.
"""

import asyncio
import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

import fastapi
import pydantic_core
from starlette.requests import ClientDisconnect

from specjax.serving.refusal import TOO_LONG, Refusal

BODY_SECONDS = 60
MOST_OBJECTS = 2**19  # strings, lists and objects
# Each of these two limits is raised for a context so long that it needs more.
MOST_VALUES, VALUES_PER_TOKEN = 2**21, 2
MOST_TEXT_BYTES, BYTES_PER_TOKEN = 2**22, 32
CHUNK = 2**16  # bytes; other threads run between chunks


class Size(NamedTuple):
    values: int
    objects: int
    text: int  # bytes in all the strings
    longest: int  # bytes in one


async def read_body(http: fastapi.Request, limit: int) -> bytearray:
    """Refuses a body as soon as its header or its bytes show that it is too long."""
    too_large = f"the body is over {limit:,} bytes; shorten it, or raise max_body_bytes"
    if int(http.headers.get("content-length", 0)) > limit:
        raise Refusal(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in http.stream():
                body += part
                if len(body) > limit:
                    raise Refusal(413, too_large)
    except TimeoutError as error:
        raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} seconds") from error
    except ClientDisconnect as error:
        raise Refusal(400, "the body was cut short") from error
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]  # `removeprefix` would copy.
    return body


def parse_body(data: bytearray, is_chat: bool, context: int) -> dict[str, Any]:
    check_size(data, is_chat, context)
    try:  # Unlike `json.loads`, this does not first make the whole body one string.
        body = pydantic_core.from_json(data)
    except ValueError as error:
        hint = "; a lone surrogate is not a character" * ("hex escape" in str(error))
        raise Refusal(400, f"the body is not valid JSON in UTF-8: {error}{hint}") from error
    if not isinstance(body, dict):
        raise Refusal(400, "the body must be a JSON object")
    return body


def check_size(data: bytearray, is_chat: bool, context: int) -> None:
    """Refuses JSON that is too large to parse safely.

    A chat's strings are limited together, since they make one prompt. In a completion each may be a prompt of
    its own, and is limited alone.
    """
    most_values = max(MOST_VALUES, VALUES_PER_TOKEN * context)
    most_text = max(MOST_TEXT_BYTES, BYTES_PER_TOKEN * context)
    for size in sizes(data):
        if (size.text if is_chat else size.longest) > most_text:
            cause = f"over {most_text:,} bytes of text, but the context holds {context} tokens"
        elif size.values > most_values:
            cause = f"over {most_values:,} token ids or other values"
        elif size.objects > MOST_OBJECTS:
            cause = f"over {MOST_OBJECTS:,} strings, lists and objects"
        else:
            continue
        raise Refusal(
            400, f"the request has {cause}; shorten it", "messages" if is_chat else "prompt", TOO_LONG
        )


def sizes(data: bytearray) -> Iterator[Size]:
    """Yields the size of the JSON so far after each chunk, without parsing it."""
    values = containers = quotes = text = length = longest = 0
    chunk = b""
    for start in range(0, len(data), CHUNK):
        cut_escape = b"\\" * chunk.endswith(b"\\")
        chunk = (cut_escape + data[start : start + CHUNK]).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        parts, in_string = chunk.split(b'"'), quotes % 2
        structure, lengths = b"".join(parts[in_string::2]), list(map(len, parts[1 - in_string :: 2])) or [0]
        values += structure.count(b",")
        containers += structure.count(b"[") + structure.count(b"{")
        quotes += len(parts) - 1
        text += sum(lengths)
        lengths[0] += length * in_string  # It began in an earlier chunk.
        length, longest = lengths[-1], max(longest, *lengths)
        yield Size(values, containers + quotes // 2, text, longest)
