"""Writes a line on stderr for each POST, once it has been answered. No line holds a client's text."""

import dataclasses
import sys
import time
from collections.abc import Sequence
from datetime import datetime

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specjax.engine.request_state import RequestState
from specjax.engine.results import accepted_length


@dataclasses.dataclass(frozen=True)
class RequestLog:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status, notes = time.perf_counter(), 500, scope.setdefault("state", {})

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, noting_status)
        finally:
            if scope["method"] == "POST":
                now = datetime.now().astimezone().isoformat(timespec="seconds")
                route = getattr(scope.get("route"), "path", "-")  # An unknown path is the client's text.
                counts = summary(*notes["answer"]) if "answer" in notes else ""
                sys.stderr.write(f"{now} POST {route} {status} {time.perf_counter() - start:.3f}s{counts}\n")


def summary(name: str, states: Sequence[RequestState]) -> str:
    def total(field: str) -> int:
        return sum(getattr(each.stats, field) for each in states)

    reasons = ",".join(sorted({each.finish_reason or "abort" for each in states}))
    return (
        f" id={name} prompt={total('prompt_tokens')} cached={total('cached_tokens')}"
        f" output={sum(len(each.output) for each in states)}"
        f" accepted_length={accepted_length(total('accepted'), total('rounds')):.2f} finish={reasons}"
    )
