"""Progress with the time left: a bar on a terminal, and a line now and then in a log."""

import datetime
import time
from typing import Self

from rich.progress import MofNCompleteColumn, Progress, TextColumn

from specjax.utils.progress import stderr_console

SECONDS_BETWEEN_LINES = 60


def say(text: str) -> None:
    stderr_console().print(f"specjax: {text}")


class Bar:
    def __init__(self, title: str, total: int, done: int = 0) -> None:
        console = stderr_console()
        columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[note]}")
        self._bar = Progress(
            *columns,
            console=console,
            disable=not console.is_terminal,
            transient=True,
            speed_estimate_period=300,
        )
        self._id = self._bar.add_task(title, total=total, completed=done, note="")
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, note: str = "") -> None:
        self._bar.advance(self._id)
        self._bar.update(self._id, note=note)
        (task,) = self._bar.tasks
        is_due = time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES
        if self._bar.disable and is_due and task.time_remaining:
            self._last_line, left = time.monotonic(), datetime.timedelta(seconds=int(task.time_remaining))
            done = f"{task.description.lower()}: {task.completed:.0f} of {task.total:.0f}"
            say(", ".join(filter(None, [done, note, f"{left} left"])))
