"""Messages and progress bars on standard error."""

import datetime
import functools
import operator
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self, TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from specjax.utils.errors import printable

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 60


class PlainConsole(Console):
    """Shows any string as it is written: neither Rich's markup nor a terminal's escape sequences act."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=stderr)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


@functools.cache
def stderr_console() -> Console:
    """Returns the one console on stderr. Sharing it keeps a message or a second bar from tearing a bar."""
    return PlainConsole(stderr=True)


def say(text: str) -> None:
    stderr_console().print(f"specjax: {text}")


class Bar:
    """Shows progress as a bar on a terminal. A log gets a line at the start, and then at most one a minute."""

    def __init__(self, title: str, total: int, done: int = 0, hidden: bool = False) -> None:
        console = stderr_console()
        self._bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[note]}"),
            console=console,
            disable=hidden or not console.is_terminal,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=3600,  # One step may take minutes.
        )
        self._task = self._bar.add_task(title, total=total, completed=done, note="")
        self._writes_lines, self._last_line = not (hidden or console.is_terminal), time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        self._write_line()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, note: str = "") -> None:
        self._bar.update(self._task, advance=1, note=note)
        if time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._write_line()

    def _write_line(self) -> None:
        (task,), self._last_line = self._bar.tasks, time.monotonic()
        if self._writes_lines and task.remaining:
            title = task.description[0].lower() + task.description[1:]
            left = datetime.timedelta(seconds=int(task.time_remaining or 0))
            done = f"{title}: {task.completed} of {task.total}"
            say(", ".join(filter(None, [done, task.fields["note"], f"{left} left" * bool(left)])))


def track(steps: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """Yields the steps under a `Bar`. Steps that have no length need a `total`."""
    with Bar(title, operator.length_hint(steps) if total is None else total) as bar:
        for step in steps:
            yield step
            bar.advance()
