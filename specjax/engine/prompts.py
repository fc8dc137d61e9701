"""The forms in which `Engine` takes prompts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from specjax.engine.request import Request
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_keys, scalar_types

Message: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = str | Request | Message | Sequence[Message]
T = TypeVar("T")
Result = TypeVar("Result")


def is_chat(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value[:1])


def is_one_prompt(value: object) -> bool:
    """Whether a value is one prompt rather than several.

    A mapping or a table counts as one, since iterating over it would give only its keys.
    """
    is_table = hasattr(value, "columns")
    return (
        isinstance(value, str | bytes | Mapping)
        or is_chat(value)
        or is_table
        or not isinstance(value, Iterable)
    )


def as_request(prompt: Any, **options: Any) -> Request:
    check_keys(options, scalar_types(Request), "option")
    if isinstance(prompt, Request):
        return replace(prompt, **options)
    if isinstance(prompt, str):
        return Request(prompt, **options)
    if is_chat(prompt) or (isinstance(prompt, Mapping) and "role" in prompt):
        return Request(**{"messages": prompt if is_chat(prompt) else [prompt], **options})
    raise SpecjaxError(
        f"a prompt is text, a Request, or messages with a role and a content, not a {type(prompt).__name__}"
    )


def as_requests(prompts: Any, **options: Any) -> list[Request]:
    if is_one_prompt(prompts):
        return [as_request(prompts, **options)]
    several = list(prompts)
    if any(isinstance(each, Mapping) for each in several):
        raise SpecjaxError("a lone message is among the prompts; give each chat as a list of its own")
    check_keys(options, scalar_types(Request), "option")
    return for_each_prompt(lambda prompt: as_request(prompt, **options), several)


def for_each_prompt(function: Callable[[T], Result], prompts: Sequence[T]) -> list[Result]:
    results = []
    for index, prompt in enumerate(prompts):
        try:
            results.append(function(prompt))
        except SpecjaxError as error:
            raise naming_prompt(error, index, len(prompts)) from error.__cause__
    return results


def naming_prompt(error: SpecjaxError, index: int, count: int) -> SpecjaxError:
    """Adds the prompt's index to an error's message, if there are several prompts."""
    return error if count == 1 else type(error)(f"prompts[{index}]: {error}")
