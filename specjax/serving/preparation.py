"""Does the slow work on a call before it joins the queue: tokenizing, and compiling its grammar."""

from dataclasses import replace
from typing import NamedTuple

from specjax.engine import Engine, Request
from specjax.engine.request import with_ids
from specjax.serving.chat import ChatFormat
from specjax.serving.parsing import Layout
from specjax.serving.protocol import Call, bad_request
from specjax.utils.errors import SpecjaxError


class Prepared(NamedTuple):
    call: Call
    requests: list[tuple[Request, list[int]]]  # one for each choice, with its prompt's ids
    layout: Layout


def prepare(call: Call, engine: Engine, chat: ChatFormat) -> Prepared:
    requests, layout = [], Layout()
    for index, prompt in enumerate(call.prompts):
        try:
            if prompt.prompt and not call.envelope.add_special_tokens:
                prompt = with_ids(prompt, engine.setup.tokenizer.encode(prompt.prompt, special_tokens=False))
            ids = engine.tokenize(replace(prompt, structured_outputs=None))
        except SpecjaxError as error:
            param = "messages" if call.is_chat else "prompt"
            raise bad_request(error, param, index if len(call.prompts) > 1 else None) from error
        try:
            if call.is_chat:
                layout = chat.layout(call.tool_choice, ids)
                prompt = chat.constrained(prompt, call.tool_choice, layout, ids)
            if prompt.grammar:
                engine.setup.matchers.check(prompt.grammar)
        except SpecjaxError as error:
            raise bad_request(error, "tools" if call.tool_choice.tools else "response_format") from error
        engine.warm_up(prompt)
        requests += [(choice, ids) for choice in call.choices(prompt)]
    return Prepared(call, requests, layout)
