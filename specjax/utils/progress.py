"""Progress on standard error."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import rich.progress
from rich.console import Console
from rich.text import Text

from specjax.utils.errors import printable

T = TypeVar("T")


class PlainConsole(Console):
    """Shows any string as it is written: neither Rich's markup nor a terminal's escape sequences act."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=stderr)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


@functools.cache
def stderr_console() -> Console:
    """There is one, so that a bar can show inside another."""
    return PlainConsole(stderr=True)


def counted(steps: Iterable[T], total: int, description: str) -> Iterator[T]:
    """A bar on a terminal, and in a log a line at each tenth."""
    console = stderr_console()
    bar = rich.progress.track(steps, description, total, console=console, transient=True)
    for done, step in enumerate(bar if console.is_terminal else steps, 1):
        yield step
        if not console.is_terminal and 10 * done // total > 10 * (done - 1) // total:
            console.print(f"specjax: {description.lower()}: {done} of {total}")


def track(steps: Sequence[T], description: str) -> Iterator[T]:
    """A bar on a terminal, and one line in a log."""
    console = stderr_console()
    if console.is_terminal:
        yield from rich.progress.track(steps, description, console=console, transient=True)
    else:
        console.print(f"specjax: {description[0].lower()}{description[1:]}")
        yield from steps
