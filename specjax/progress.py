"""Progress on standard error."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import rich.progress
from rich.console import Console

T = TypeVar("T")


@functools.cache
def stderr_console() -> Console:
    """There is one, so that a bar can show inside another."""
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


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
