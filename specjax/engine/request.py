"""What a user asks for."""

import dataclasses
import functools
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specjax.core.state import MAX_DRAFTS
from specjax.engine.core_request import CoreRequest
from specjax.sampling.logprobs import MOST_LOGPROBS
from specjax.sampling.settings import MOST_BIASES, MOST_STOP_IDS, Sampling
from specjax.text.chat import is_blank
from specjax.text.grammar import grammar_of
from specjax.text.matcher import Matcher
from specjax.text.template import Ending, check_variables
from specjax.text.tokenizer import Tokenizer
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.fields import check_fields, option, scalar_types

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
MAX_STOPS, MAX_STOP_LENGTH = 256, 4096
MAX_SALT_LENGTH = 4096
LONGEST_TRUNCATED = 2**23  # tokens before the cut


@dataclasses.dataclass(frozen=True)
class Request:
    """One prompt, as text, as chat `messages` or as `prompt_token_ids`, with its options.

    Text goes through the model's chat template unless `raw`. Without a `seed`, sampling differs each time.
    """

    prompt: str | None = None
    _: dataclasses.KW_ONLY
    messages: Sequence[Mapping[str, Any]] | None = None
    prompt_token_ids: Sequence[int] | None = None
    raw: bool = False
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # None means yes, unless the final message is continued.
    chat_template_kwargs: Mapping[str, Any] | None = None  # the template's variables, such as `tools`
    truncate_prompt_tokens: int | None = option(None, -1)  # Keeps the last so many, or with -1 all that fit.
    max_tokens: int = option(256, 1)
    min_tokens: int = option(0, 0, 2**31 - 1)
    temperature: float | None = option(None, 0, 1e6)
    top_k: int = option(0, -1)
    top_p: float = option(1.0, 0, 1)
    min_p: float = option(0.0, 0, 1)
    repetition_penalty: float = option(1.0, 1e-3, 1e3)
    presence_penalty: float = option(0.0, -2, 2)
    frequency_penalty: float = option(0.0, -2, 2)
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()  # They end it as end-of-sequence does, even with `ignore_eos`.
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: Mapping[str, Any] | None = None  # as in vLLM, such as {"json": schema}
    logprobs: int | None = option(None, 0, MOST_LOGPROBS)
    prompt_logprobs: int | None = option(None, 0, MOST_LOGPROBS)
    speculation: bool = True
    cache_salt: str | None = None  # Only requests with the same salt share cached prefixes and outputs.
    share_output: bool = True  # If not, it drafts from no earlier output, and none drafts from its own.

    def __post_init__(self) -> None:
        check_fields(self)
        if sum(getattr(self, name) is not None for name in PROMPT_FIELDS) != 1:
            raise SpecjaxError("a request needs exactly one of prompt, messages and prompt_token_ids")
        if self.continue_final_message and self.add_generation_prompt:
            raise SpecjaxError("continue_final_message and add_generation_prompt are both true; choose one")
        if len(self.cache_salt or "") > MAX_SALT_LENGTH:
            raise SpecjaxError(f"cache_salt may have up to {MAX_SALT_LENGTH} characters")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, list | tuple) or not all(isinstance(stop, str) and stop for stop in stops):
            raise SpecjaxError("stop must be text or a list of texts, none of them empty")
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            raise SpecjaxError(f"stop may hold {MAX_STOPS} texts of up to {MAX_STOP_LENGTH} characters")
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", checked_bias(self.logit_bias))
        object.__setattr__(self, "stop_token_ids", checked_stop_ids(self.stop_token_ids))
        if self.truncate_prompt_tokens == 0:
            raise SpecjaxError("truncate_prompt_tokens must be at least 1, or -1 for all that fit")
        if self.min_tokens > self.max_tokens:
            raise SpecjaxError(f"min_tokens is past max_tokens, {self.max_tokens}; change one of them")
        if self.chat_template_kwargs is not None:
            check_variables(self.chat_template_kwargs)
        if self.grammar and (self.ignore_eos or self.min_tokens):
            name = "ignore_eos" if self.ignore_eos else "min_tokens"
            raise SpecjaxError(f"{name} cannot hold for a structured output, which ends with its grammar")

    @functools.cached_property
    def grammar(self) -> str | None:
        return None if self.structured_outputs is None else grammar_of(self.structured_outputs)

    @property
    def effective_temperature(self) -> float:
        """A request that gives a filter but no temperature samples at 1, since greedy decoding ignores it."""
        if self.temperature is not None:
            return self.temperature
        return 1.0 if self.top_k > 0 or self.top_p < 1 or self.min_p > 0 else 0.0


def checked_bias(given: Any) -> dict[int, float]:
    """Checks a `logit_bias`. Ids and biases may be text, since JSON and config files write them so."""
    try:
        if len(given) <= MOST_BIASES and not any(isinstance(each, list | dict) for each in given.values()):
            bias = {int(str(token)): float(str(value)) for token, value in given.items()}
            if all(token >= 0 and abs(value) <= 100 for token, value in bias.items()):
                return bias
    except (AttributeError, TypeError, ValueError):
        pass
    raise SpecjaxError(f"logit_bias must map up to {MOST_BIASES} token ids to numbers from -100 to 100")


def checked_stop_ids(given: Any) -> tuple[int, ...]:
    """Ids may be text, since config files write them so."""
    ids = np.asarray(given).tolist() if hasattr(given, "__array__") else () if given is None else given
    is_list = isinstance(ids, list | tuple) and len(ids) <= MOST_STOP_IDS
    if not (is_list and all(re.fullmatch("[0-9]{1,9}", str(each)) for each in ids)):
        raise SpecjaxError(f"stop_token_ids must be a list of up to {MOST_STOP_IDS} token ids")
    return tuple(map(int, ids))


def request_from(row: Mapping[str, Any], defaults: Mapping[str, Any]) -> Request:
    """Reads a row of a file. Tables write an empty cell as null, and whole numbers in its column as 8.0."""
    given = {key: row[key] for key in scalar_types(Request) if row.get(key) is not None}
    whole = {key: int(value) for key, value in given.items() if isinstance(value, float) and value.is_integer()}
    return Request(**{**defaults, **given, **whole})


def with_ids(request: Request, ids: Sequence[int]) -> Request:
    return dataclasses.replace(request, prompt=None, messages=None, prompt_token_ids=ids)


def core_request(request: Request, prompt: list[int], max_length: int, matcher: Matcher | None) -> CoreRequest:
    """Returns the part of a request that the engine's core takes: all but its text and stop strings."""
    sampling = Sampling(
        temperature=request.effective_temperature,
        top_k=min(request.top_k, 2**31 - 1),
        top_p=request.top_p,
        min_p=request.min_p,
        repetition_penalty=request.repetition_penalty,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=request.logit_bias,
        seed=int(request.seed or 0),
        ignore_eos=request.ignore_eos,
        min_tokens=request.min_tokens,
        stop_token_ids=request.stop_token_ids or None,
    )
    return CoreRequest(
        prompt,
        max_length,
        sampling,
        is_seeded=request.seed is not None,
        logprobs=request.logprobs,
        max_drafts=MAX_DRAFTS if request.speculation else 0,
        cache_scope=request.cache_salt,
        share_output=request.share_output,
        matcher=matcher,
        prompt_logprobs=request.prompt_logprobs,
    )


def encode(request: Request, tokenizer: Tokenizer, vocabulary: int, context: int) -> list[int] | None:
    """Returns the prompt's ids, or None if it is so far past the context that counting would be slow."""
    if (kept := request.truncate_prompt_tokens) is None:
        return encode_whole(request, tokenizer, vocabulary, context)
    if kept == -1:  # An answer that may take the whole context gets half of it.
        kept = context - (request.max_tokens if request.max_tokens < context else context // 2)
    ids = encode_whole(request, tokenizer, vocabulary, LONGEST_TRUNCATED)
    return ids and ids[-kept:]


def encode_whole(request: Request, tokenizer: Tokenizer, vocabulary: int, context: int) -> list[int] | None:
    if request.prompt is not None and (not request.prompt if request.raw else is_blank(request.prompt)):
        raise SpecjaxError("the prompt is empty; give some text")
    if isinstance(request.messages, str):
        raise SpecjaxError("messages must be a list; pass text as prompt")
    for name in ("logit_bias", "stop_token_ids"):
        if (last := max(getattr(request, name) or [0])) >= vocabulary:
            raise SpecjaxError(
                f"{name} holds {quoted(last)}, but token ids are integers from 0 to {vocabulary - 1}"
            )
    ids: Any = request.prompt_token_ids
    if ids is None:
        chat = [{"role": "user", "content": request.prompt}] if request.messages is None else request.messages
        prompt = request.prompt if request.raw and request.prompt else chat
        ids = tokenizer.encode_within(prompt, context, chat_ending(request), request.chat_template_kwargs)
        if ids is None:
            return None
    elif isinstance(ids, list | tuple | range | np.ndarray) and operator.length_hint(ids) > 2 * context:
        return None
    ids = np.asarray(ids).tolist() if hasattr(ids, "__array__") else ids
    if not isinstance(ids, list | tuple | range):
        raise SpecjaxError("prompt_token_ids must be a list of whole numbers")
    if not ids:
        raise SpecjaxError("the prompt is empty; give at least one token")
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token < vocabulary:
            raise SpecjaxError(
                f"the prompt holds {quoted(token)}, but token ids are integers from 0 to {vocabulary - 1}"
            )
    return [int(token) for token in ids]


def chat_ending(request: Request) -> Ending:
    if request.continue_final_message:
        return "continued"
    return "generation_prompt" if request.add_generation_prompt in (None, True) else "closed"
