"""What specjax raises for a problem its user can fix, and how a message quotes what it was given."""

import importlib.util
import reprlib

LONGEST_QUOTE, LONGEST_MESSAGE = 80, 1000  # characters

# A terminal obeys these, so they are spelled out. Line feeds and tabs only move forwards.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}
_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 2, LONGEST_QUOTE, LONGEST_QUOTE


class SpecjaxError(ValueError):
    """A bad option, model, file or request. The message is one line: the cause, then the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


class TooLong(SpecjaxError):
    """A prompt that does not fit the context."""


class RequestFailed(SpecjaxError):
    """One request could not go on, though the others in its batch do."""


class NonFiniteLogits(RequestFailed):
    """The target gave no distribution from which to choose a request's next token."""


class GrammarFailed(RequestFailed):
    """A request's grammar passed one of llguidance's limits while it was being followed."""


def printable(text: str) -> str:
    """Spells out a text's control characters, so that a terminal shows them and obeys none."""
    return text.translate(_CONTROLS)


def one_line(message: str) -> str:
    """Makes a message one printable line of bounded length, since it may quote a file or another library."""
    return printable(" ".join(without_middle(message, LONGEST_MESSAGE).split()))


def quoted(value: object) -> str:
    """Returns a short `repr`, which is quick however large or deeply nested the value is."""
    return without_middle(_SHORT.repr(value), LONGEST_QUOTE)


def without_middle(text: str, most: int) -> str:
    half = (most - 3) // 2
    return text if len(text) <= most else f"{text[:half]}...{text[-half:]}"


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise SpecjaxError(f"this needs {missing[0]}; install specjax with its extra, as '.[{extra}]'")
