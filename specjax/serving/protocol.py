"""Reads a request of the OpenAI protocol. Nothing that would change an answer is ignored."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specjax.engine.request import MAX_SALT_LENGTH, PROMPT_FIELDS, Request, request_from
from specjax.sampling.logprobs import MOST_LOGPROBS
from specjax.sampling.seeds import STRIDE
from specjax.serving.refusal import TOO_LONG, Refusal
from specjax.serving.tools import ToolChoice, read_response_format, read_tool_choice
from specjax.text.template import check_variables
from specjax.utils.errors import SpecjaxError, TooLong, quoted
from specjax.utils.fields import check_fields, choice, option, scalar_types

MOST_CHOICES = 128
COMPLETION_TOKENS = 16  # OpenAI's default; a chat's is the rest of the context
OPTIONS = scalar_types(Request).keys() - {*PROMPT_FIELDS, "raw", "logprobs"}
CHAT_OPTIONS = {"continue_final_message", "add_generation_prompt", "chat_template_kwargs"}
# Calls share cached prefixes and outputs only if they agree on all of these.
SCOPE = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
COMMON = {*(OPTIONS - CHAT_OPTIONS), *SCOPE, "model", "n", "stream", "stream_options", "logprobs"}
COMMON |= {"response_format", "return_token_ids"}
CHAT = {*COMMON, *CHAT_OPTIONS, "messages", "top_logprobs", "max_completion_tokens"}
CHAT |= {"tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "include_reasoning"}
COMPLETION = {*COMMON, "prompt", "echo", "add_special_tokens"}
STREAM_OPTIONS = ("include_usage", "continuous_usage_stats")
IGNORED = {"metadata", "request_id", "session_id"}  # for the caller's own records, and for routers
# Clients and routers send these whether or not they use the feature, so a value that turns it off is accepted.
TURNED_OFF: dict[str, list[Any]] = {
    **{name: [False] for name in ("echo", "store", "use_beam_search", "add_special_tokens", "watermarking")},
    **{name: [False] for name in ("return_tokens_as_token_ids", "return_token_offsets", "return_prompt_text")},
    **{name: [False] for name in ("no_stop_trim", "return_hidden_states", "continue_final_message")},
    **{name: [True] for name in ("spaces_between_special_tokens", "return_mm_kwargs", "include_reasoning")},
    **{name: [True] for name in ("separate_reasoning", "stream_reasoning")},
    **{name: [[]] for name in ("tools", "functions", "bad_words", "documents")},
    **{name: [{}] for name in ("chat_template_kwargs", "vllm_xargs", "mm_processor_kwargs", "media_io_kwargs")},
    **{name: [0] for name in ("priority", "routed_experts_prompt_start")},
    **{name: [1] for name in ("best_of", "length_penalty")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "suffix": [""],
    "parallel_tool_calls": [False, True],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "truncation_side": ["left"],
    "verbosity": ["medium"],
}
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclasses.dataclass(frozen=True)
class Envelope:
    """The parameters that the server handles itself, and does not pass to the engine."""

    model: str | None = None
    n: int = option(1, 1, MOST_CHOICES)
    stream: bool = False
    include_usage: bool = False
    continuous_usage_stats: bool = False
    max_completion_tokens: int | None = option(None, 1)
    top_logprobs: int | None = option(None, 0, MOST_LOGPROBS)
    prompt_logprobs: int | None = option(None, 0, MOST_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True  # to a completion's text
    return_token_ids: bool = False
    reasoning_effort: str | None = choice(None, *EFFORTS)
    include_reasoning: bool = True

    def __post_init__(self) -> None:
        check_fields(self)


@dataclasses.dataclass(frozen=True)
class Call:
    is_chat: bool
    envelope: Envelope
    prompts: list[Request]
    tool_choice: ToolChoice
    only_scores: bool  # It asks for no token, so the one that the engine gives is dropped.

    def choices(self, prompt: Request) -> list[Request]:
        """Returns the `n` requests for one prompt. The first keeps the seed, and the others derive theirs."""
        seed, count = prompt.seed, self.envelope.n
        return [replace(prompt, seed=None if seed is None else seed + at * STRIDE) for at in range(count)]


def read_call(
    given: Mapping[str, Any], is_chat: bool, defaults: Mapping[str, Any], context: int, caller: str | None
) -> Call:
    body = read_parameters(given, CHAT if is_chat else COMPLETION)
    try:
        envelope = Envelope(**{key: body[key] for key in scalar_types(Envelope) if key in body})
        options = {key: body[key] for key in OPTIONS if key in body}
        if is_chat or body.get("logprobs") is False:
            body["logprobs"] = chat_logprobs(body, envelope)
        options["logprobs"] = body.get("logprobs")
        options["max_tokens"] = envelope.max_completion_tokens or options.get("max_tokens")
        if only_scores := envelope.echo and options["max_tokens"] == 0:
            options["max_tokens"] = 1
        if envelope.echo and (alternatives := options["logprobs"]) is not None:
            # The request refuses a wrong `logprobs` by that name, since it checks that field first.
            is_more = isinstance(alternatives, int) and alternatives > (envelope.prompt_logprobs or 0)
            options["prompt_logprobs"] = alternatives if is_more else envelope.prompt_logprobs or 0
        options["structured_outputs"] = read_response_format(body)
        tool_choice = read_tool_choice(body)
        options["chat_template_kwargs"] = template_variables(body, defaults)
        options["cache_salt"] = cache_scope(body, caller)
        # Neither an API key nor `prompt_cache_key` names a scope, since one often serves a whole application.
        if all(body.get(name) in (None, "") for name in SCOPE if name != "prompt_cache_key"):
            options["share_output"] = False
        defaults = {
            "max_tokens": context if is_chat else COMPLETION_TOKENS,
            "temperature": 1.0 if envelope.n > 1 else None,  # Greedy choices would all be the same.
            **defaults,
        }
        if (needed := "messages" if is_chat else "prompt") not in body:
            raise SpecjaxError(f"{needed} is required")
        if is_chat and not isinstance(body["messages"], list):
            raise SpecjaxError('messages must be a list, such as [{"role": "user", "content": "Hi"}]')
        prompts = [{"messages": body["messages"]}] if is_chat else raw_prompts(body["prompt"])
        requests = [request_from(options | prompt, defaults) for prompt in prompts]
        return Call(is_chat, envelope, requests, tool_choice, only_scores)
    except SpecjaxError as error:
        raise bad_request(error) from error


def template_variables(body: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any] | None:
    """A call's own variables override what its `reasoning_effort` implies, and both override the server's."""
    check_variables(given := body.get("chat_template_kwargs", {}))
    variables = dict(defaults.get("chat_template_kwargs") or {})
    if effort := body.get("reasoning_effort"):
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return variables | given | ({"tools": body["tools"]} if body.get("tools") else {}) or None


def cache_scope(body: Mapping[str, Any], caller: str | None) -> str:
    """Keeps callers' cached prefixes apart, so that none can test guesses at another's prompt."""
    labels = [body.get(name) for name in SCOPE]
    for name, label in zip(SCOPE, labels, strict=True):
        if not isinstance(label, str | int | None) or len(str(label)) > MAX_SALT_LENGTH:
            raise SpecjaxError(f"{name} must be text of up to {MAX_SALT_LENGTH} characters")
    return hashlib.sha256(json.dumps([caller, *labels]).encode()).hexdigest()


def bad_request(error: SpecjaxError, param: str | None = None, index: int | None = None) -> Refusal:
    """Makes a 400 that blames `param[index]`, unless the message begins with another parameter's name."""
    first = str(error).split()[0].partition("[")[0]
    if first in {*CHAT, *COMPLETION, *STREAM_OPTIONS, "tokens"}:
        param, index = first, None
    message = str(error) if index is None else f"{param}[{index}]: {error}"
    return Refusal(400, message, param, TOO_LONG if isinstance(error, TooLong) else None)


def read_parameters(given: Mapping[str, Any], supported: set[str]) -> dict[str, Any]:
    """Returns the given parameters, with those of `stream_options` among them. A null counts as not given."""
    body = {key: value for key, value in given.items() if value is not None and key not in IGNORED}
    for key, value in body.items():
        if key not in supported and value not in TURNED_OFF.get(key, ()):
            raise Refusal(400, f"the parameter {quoted(key)} is not supported; leave it out", key)
    if not isinstance(streaming := body.get("stream_options", {}), dict):
        raise Refusal(400, "stream_options must be an object", "stream_options")
    streaming = {key: value for key, value in streaming.items() if value is not None}
    for key, value in streaming.items():
        if key not in STREAM_OPTIONS and (key, value) != ("include_obfuscation", False):
            raise Refusal(400, f"stream_options does not support {quoted(key)}; leave it out", "stream_options")
    return body | streaming


def chat_logprobs(body: Mapping[str, Any], envelope: Envelope) -> int | None:
    if not isinstance(wanted := body.get("logprobs", False), bool):
        raise SpecjaxError("logprobs must be true or false in a chat; give the number as top_logprobs")
    if envelope.top_logprobs and not wanted:
        raise SpecjaxError("top_logprobs needs logprobs to be true")
    return (envelope.top_logprobs or 0) if wanted else None


def raw_prompts(prompt: Any) -> list[dict[str, Any]]:
    """Reads a completion's `prompt`, which is text or token ids, or a list of either."""
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    if several and len(prompt) > MOST_CHOICES:
        raise SpecjaxError(f"prompt may list {MOST_CHOICES} prompts, not {len(prompt)}")
    prompts = prompt if several else [prompt]
    if not all(isinstance(each, str | list) for each in prompts):
        raise SpecjaxError("prompt must be text, token ids, or a list of either")
    return [{"prompt" if isinstance(each, str) else "prompt_token_ids": each, "raw": True} for each in prompts]
