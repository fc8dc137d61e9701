"""Progress on standard error."""

import functools
from collections.abc import Iterator, Sequence
from typing import TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")


@functools.cache
def stderr_console() -> Console:
    """There is one, so that a bar can show inside another."""
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def track(steps: Sequence[T], description: str) -> Iterator[T]:
    """A bar on a terminal, and one line in a log."""
    console = stderr_console()
    if console.is_terminal:
        yield from rich.progress.track(steps, description, console=console, transient=True)
    else:
        console.print(f"specjax: {description[0].lower()}{description[1:]}")
        yield from steps
