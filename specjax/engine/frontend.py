"""Shares the engine's core among threads, and turns its outputs into each request's updates."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Iterable, Iterator

from specjax.engine.core import EngineCore
from specjax.engine.core_request import CoreRequest
from specjax.engine.request_state import RequestState
from specjax.engine.results import Update
from specjax.utils.errors import SpecjaxError

HANDOVER_SECONDS = 0.005  # How soon a waiting caller notices that no other thread is stepping the core.


class Frontend:
    """Lets any thread use the core. `add` and `abort` never wait, and reach the core at the next step.

    The lock and the queues are written in C, so no KeyboardInterrupt can leave one of them half changed.
    """

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self.lock = threading.Lock()  # A thread holds it while it uses the core.
        # Locks are not fair, so a thread that steps without a break would keep `paused` waiting for ever.
        self._turnstile = threading.Lock()
        self._inbox: deque[RequestState] = deque()  # the requests added or aborted since the last step
        self._states: dict[CoreRequest, RequestState] = {}  # of the requests that are in the core

    @property
    def has_work(self) -> bool:
        return bool(self._inbox or self._states)

    def add(self, states: Iterable[RequestState]) -> None:
        self._inbox.extend(states)

    def abort(self, states: Iterable[RequestState]) -> None:
        """Ends those of the requests that have not ended. Each of them is delivered None."""
        for state in states:
            if not state.finished:
                state.abort()
                self._inbox.append(state)

    @contextlib.contextmanager
    def paused(self) -> Iterator[EngineCore]:
        """Waits for the step that is running, and lends out the core before any other begins."""
        with self._turnstile, self.lock:
            try:
                yield self.core
            except SpecjaxError:  # A refusal leaves the batch whole.
                raise
            except BaseException:
                self._reset()
                raise

    def step(self) -> None:
        """Steps the core once and delivers the updates. If it raises, the running requests are aborted."""
        self._give_way()
        with self.lock:
            self._step()

    def next_update(self, outbox: queue.SimpleQueue[Update | None]) -> Update | None:
        """Waits for an update in `outbox`, and steps the core meanwhile unless another thread does."""
        while True:
            with contextlib.suppress(queue.Empty):
                return outbox.get(block=self.lock.locked(), timeout=HANDOVER_SECONDS)
            if not self.lock.locked():
                self._give_way()
                with self.lock:
                    if outbox.empty():
                        self._step()

    def _give_way(self) -> None:
        with self._turnstile:
            pass

    def _step(self) -> None:
        try:
            while self._inbox:
                self._forward(self._inbox[0])
                self._inbox.popleft()  # Only now, so that an interrupt cannot lose the request.
            for output in self.core.step():
                if (state := self._states.get(output.request)) is None:  # It ended earlier in this burst.
                    continue
                if not state.finished:
                    state.add(output)
                if state.finished:  # The core does not know of a stop string.
                    self._drop(state)
        except BaseException:
            self._reset()
            raise

    def _reset(self) -> None:
        self.core.reset()
        for state in [each for request, each in self._states.items() if request not in self.core.waiting]:
            state.abort()
            self._drop(state)

    def _forward(self, state: RequestState) -> None:
        if state.finished:
            self._drop(state)
        elif state.core_request not in self._states:
            self._states[state.core_request] = state
            self.core.add(state.core_request)

    def _drop(self, state: RequestState) -> None:
        self.core.abort(state.core_request)
        self._states.pop(state.core_request, None)
