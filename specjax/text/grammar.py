"""Turns vLLM's `structured_outputs` into a grammar in llguidance's form of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from specjax.utils.errors import SpecjaxError, quoted, require_extra, without_middle
from specjax.utils.fields import check_keys

KINDS = ("json", "json_object", "regex", "choice", "grammar")
JSON_OPTIONS = ("disable_any_whitespace", "whitespace_pattern")
LONGEST, LONGEST_CAUSE = 2**20, 400  # characters
# A space, or a new line and its indent. With no bound, a small model may write nothing but whitespace.
WHITESPACE = r"( |\n[ \t]{0,32})"
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_of(given: object) -> str:
    return within_limit(f"start: {expression_of(given)}")


def expression_of(given: object) -> str:
    """Returns the right side of a rule, so that a larger grammar can hold it."""
    if not isinstance(given, Mapping):
        raise SpecjaxError('structured_outputs must be an object, such as {"json": SCHEMA}')
    # vLLM's own class sends every key.
    options = {key: value for key, value in given.items() if value is not None and value is not False}
    check_keys(options, KINDS + JSON_OPTIONS, "key of structured_outputs")
    if len(kinds := [kind for kind in KINDS if kind in options]) != 1:
        raise SpecjaxError(f"structured_outputs needs exactly one of {', '.join(KINDS)}")
    require_extra("structured", "llguidance")
    import llguidance

    match kinds[0], options[kinds[0]]:
        case "json", schema:
            return json_expression(schema, **whitespace_options(options))
        case "json_object", True:
            return json_expression({"type": "object"}, **whitespace_options(options))
        case "regex", str(regex):
            return f"/{llguidance.regex_to_lark(within_limit(regex), 'd')}/"
        case "choice", [*texts] if texts and all(isinstance(each, str) for each in texts):
            return f"({' | '.join(map(literal, texts))})"
        case "grammar", str(text):
            try:
                return f"%lark {{\n{llguidance.gbnf_to_lark.any_to_lark(within_limit(text))}\n}}"
            except Exception as error:  # The library raises nothing narrower.
                raise SpecjaxError(f"structured_outputs has a bad grammar: {error}") from error
    wanted = {"json_object": "true", "choice": "a list of texts"}.get(kinds[0], "text")
    raise SpecjaxError(f"structured_outputs needs {wanted} as {kinds[0]}, not {quoted(options[kinds[0]])}")


def whitespace_options(options: Mapping[str, Any]) -> dict[str, Any]:
    if options.get("disable_any_whitespace"):
        return ONE_LINE
    return {"whitespace_pattern": options.get("whitespace_pattern", WHITESPACE)}


def json_expression(schema: object, **options: Any) -> str:
    """Takes a JSON schema, or its text. `options` are llguidance's, and replace any that the schema has."""
    try:
        schema = json.loads(within_limit(schema)) if isinstance(schema, str) else schema
        if not isinstance(schema, Mapping):
            raise TypeError(f"it is {quoted(schema)}")
        return "%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise SpecjaxError(f"the schema must be a JSON object ({error})") from error


def fault_of(expression: str) -> str:
    """Returns why llguidance cannot compile the right side of a rule, or nothing if it can."""
    import llguidance

    return cause_of(llguidance.LLMatcher.validate_grammar(within_limit(f"start: {expression}")))


def cause_of(error: str) -> str:
    """Leaves out the places and lines of a grammar of which the user may have written only a part."""
    first, *later = re.sub(r"^at \d+\(\d+\): ", "", error).split("\n")
    if first.endswith(":"):  # A bad regular expression follows, then marks under it, and then the cause.
        first = " ".join([first, *(each.strip() for each in later[:3] if each.strip(" ^"))])
    return without_middle(first, LONGEST_CAUSE)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark takes no bare DEL.


def within_limit(text: str) -> str:
    if len(text) > LONGEST:
        raise SpecjaxError(f"the schema or grammar has over {LONGEST:,} characters; shorten it")
    return text
