"""The answers of vLLM's routes `/tokenize`, `/detokenize` and `/tokenizer_info`."""

from collections.abc import Mapping
from typing import Any

from specjax.engine import Engine, Request
from specjax.engine.request import LONGEST_TRUNCATED, encode
from specjax.serving.logprobs import Json, shown
from specjax.serving.protocol import CHAT_OPTIONS, read_parameters, template_variables
from specjax.text.stream import TextStream
from specjax.utils.errors import SpecjaxError

TOKENIZE = {"model", "prompt", "messages", "tools", "add_special_tokens", "return_token_strs", *CHAT_OPTIONS}


def tokenize(given: Mapping[str, Any], engine: Engine, defaults: Mapping[str, Any]) -> Json:
    """A text may be longer than the context, since clients ask in order to cut it."""
    body, tokenizer = read_parameters(given, TOKENIZE), engine.setup.tokenizer
    if ("prompt" in body) == ("messages" in body):
        raise SpecjaxError("give exactly one of prompt and messages")
    if "prompt" in body:
        ids = tokenizer.encode(body["prompt"], special_tokens=body.get("add_special_tokens") is not False)
    else:
        options = {key: body[key] for key in CHAT_OPTIONS if key in body}
        options["chat_template_kwargs"] = template_variables(body, defaults)
        request = Request(messages=body["messages"], **options)
        ids = encode(request, tokenizer, engine.setup.config.vocab_size, LONGEST_TRUNCATED) or []
    texts = [shown(tokenizer.token_bytes(each)) for each in ids] if body.get("return_token_strs") else None
    return {
        "count": len(ids),
        "max_model_len": engine.core.capacity.context,
        "tokens": ids,
        "token_strs": texts,
    }


def detokenize(given: Mapping[str, Any], engine: Engine, defaults: Mapping[str, Any]) -> Json:
    ids, vocabulary = read_parameters(given, {"model", "tokens"}).get("tokens"), engine.setup.config.vocab_size
    if not isinstance(ids, list) or not all(type(each) is int and 0 <= each < vocabulary for each in ids):
        raise SpecjaxError(f"tokens must be a list of integers from 0 to {vocabulary - 1}")
    text = TextStream(engine.setup.tokenizer, skip_special_tokens=False)
    return {"prompt": "".join([*map(text.push, ids), text.flush()])}


def tokenizer_info(engine: Engine) -> Json:
    template = engine.setup.tokenizer.chat_template
    names = dict.fromkeys(["bos_token", "eos_token", "pad_token"]) | dict(template.special_tokens)
    return names | {"chat_template": template.source, "model_max_length": engine.core.capacity.context}
