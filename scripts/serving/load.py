"""Mixed traffic from many clients, some of which leave midway or send nonsense."""

import collections
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

from scripts.serving.process import Server
from specjax import Engine, Request

MALFORMED: list[dict[str, Any]] = [
    {"temperature": -1},
    {"max_tokens": "many"},
    {"logit_bias": {"x": 1}},
    {"guided_regex": "a+"},
    {"n": 0},
]


def ask(server: Server, request: Request, stream: bool, **more: Any) -> Any:
    options: Any = {"model": server.model, "max_tokens": request.max_tokens, "stream": stream}
    more = {"ignore_eos": request.ignore_eos, "speculation": request.speculation, **more}
    if request.raw:
        return server.client.completions.create(prompt=request.prompt, extra_body=more, **options)
    messages: Any = request.messages or [{"role": "user", "content": request.prompt}]
    return server.client.chat.completions.create(messages=messages, extra_body=more, **options)


def text_of(response: Any) -> str:
    """Returns the text of a response with one choice, on either route, streamed or not."""
    chunks: Any = response if isinstance(response, openai.Stream) else [response]
    choices = (choice.model_dump() for chunk in chunks for choice in chunk.choices)
    return "".join(
        each.get("text", (each.get("message") or each.get("delta", {})).get("content")) for each in choices
    )


def mixed_load(
    server: Server, solo: Engine, requests: Sequence[Request], count: int, clients: int
) -> dict[str, int]:
    """Counts the requests with each outcome. An answer should be what `solo` gives that request alone."""
    answers = [solo.generate(request).text for request in requests]

    def one(number: int) -> str:
        draw = random.Random(number)
        index, stream = draw.randrange(len(requests)), draw.random() < 0.5
        if number % 10 == 3:
            with ask(server, requests[index], stream=True, ignore_eos=True, max_tokens=4000) as chunks:
                return "dropped" if next(chunks).choices[0].finish_reason is None else "ended before the drop"
        try:
            spoilt = draw.choice(MALFORMED) if number % 20 == 7 else {}
            text = text_of(ask(server, requests[index], stream, **spoilt))
        except openai.BadRequestError:
            return "refused" if spoilt else "wrongly refused"
        return "wrongly answered" if spoilt else "solo answer" if text == answers[index] else "another answer"

    with ThreadPoolExecutor(clients) as pool:
        return dict(collections.Counter(pool.map(one, range(count))))
