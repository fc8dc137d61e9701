"""Steps an engine on a thread of its own, for callers on an event loop."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Sequence
from typing import Any

import jax

from specjax.engine import Engine, Request, Update
from specjax.engine.frontend import Frontend
from specjax.engine.request_state import RequestState
from specjax.serving.metrics import Meter, Metrics
from specjax.serving.refusal import Refusal
from specjax.utils.errors import NonFiniteLogits

LOWERING = "/jax/core/compile/jaxpr_to_mlir_module_duration"

log = logging.getLogger(__name__)


class Submission:
    """The requests of one call, one for each of its choices, and their updates."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self.states: list[RequestState] = []
        self.updates = asyncio.Queue[Update | None]()

    def cancel(self) -> None:
        self._frontend.abort(self.states)

    async def batches(self) -> AsyncIterator[tuple[list[Update], bool]]:
        """Yields all the updates that have arrived, and whether they are the last. One failure ends all."""
        unfinished = len(self.states)
        while unfinished:
            updates = [await self.updates.get()]
            updates += (self.updates.get_nowait() for _ in range(self.updates.qsize()))
            good = [update for update in updates if update and not update.error]
            unfinished -= sum(update.completion is not None for update in good)
            if len(good) < len(updates):
                self.cancel()
            if good:
                yield good, not unfinished
            for update in updates:
                if update is None:
                    raise Refusal(500, "the request was lost; the server's log has the cause")
                if update.error:
                    raise Refusal(500, str(update.error))


class Service:
    """Serves an engine as the model `name`. At most `max_queue` requests wait beyond the batch's rows."""

    def __init__(self, engine: Engine, *, name: str, max_queue: int) -> None:
        plan = engine.setup.plan
        self.engine, self.name, self.tokenizer = engine, name, engine.setup.tokenizer
        self.context, self.max_drafts = plan.capacity.context, plan.decoder.max_drafts
        self._max_requests, self._unfinished = plan.capacity.batch + max_queue, set[RequestState]()
        self.metrics = Metrics(name, self.max_drafts)
        self._woken, self._stopping = threading.Event(), False
        self._driver = threading.Thread(target=self._drive, name="specjax-driver", daemon=True)

    def __enter__(self) -> "Service":
        """Loads, compiles, and runs each program once."""
        with contextlib.suppress(NonFiniteLogits):  # Other prompts may be fine.
            self.engine.generate(Request(prompt_token_ids=[0], max_tokens=4, ignore_eos=True))
        core, metrics = self.engine.core, self.metrics
        metrics.running.set_function(lambda: core.stats().running)
        # The core's own queue lacks the requests that came during the current step.
        metrics.waiting.set_function(
            lambda: sum(each.core_request not in core.running for each in self._unfinished.copy())
        )
        metrics.kv_usage.set_function(lambda: core.stats().kv_usage)
        jax.monitoring.register_event_duration_secs_listener(self._count_compilation)
        self._driver.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self._woken.set()
        self._driver.join()
        jax.monitoring.unregister_event_duration_listener(self._count_compilation)

    @property
    def is_healthy(self) -> bool:
        return self._driver.is_alive()

    @property
    def description(self) -> str:
        plan = self.engine.setup.plan
        resident = f"{plan.capacity.pages * plan.capacity.page_size:,} tokens of KV"
        return f"{self.engine.setup.method}, batch {plan.capacity.batch}, context {self.context:,}, {resident}"

    @property
    def unfinished_requests(self) -> int:
        return len(self._unfinished)

    def require_room(self, requests: int) -> None:
        """Refuses a call whose choices do not all fit in the queue."""
        if requests > self._max_requests:
            remedy = "ask for fewer, or raise the server's max_queue"
            raise Refusal(400, f"n times the prompts is {requests}, past {self._max_requests}; {remedy}", "n")
        if len(self._unfinished) + requests > self._max_requests:
            raise Refusal(429, "the queue is full; try again shortly", code="queue_full")

    def submit(self, requests: Sequence[tuple[Request, list[int]]], arrival: float) -> Submission:
        """Queues requests with their prompts' ids. Call it on the event loop."""
        self.require_room(len(requests))
        submission = Submission(self.engine.frontend)
        submission.states += [
            self._metered(submission, index, *each, arrival) for index, each in enumerate(requests)
        ]
        self._unfinished.update(submission.states)
        self.engine.frontend.add(submission.states)
        self._woken.set()
        return submission

    def _metered(
        self, submission: Submission, index: int, request: Request, prompt: list[int], arrival: float
    ) -> RequestState:
        """Makes a request whose updates go into the metrics, and then to the event loop."""
        loop, meter = asyncio.get_running_loop(), Meter(self.metrics, arrival)

        def deliver(update: Update | None) -> None:
            if state not in self._unfinished:  # It was cancelled during this burst.
                return
            reason: str | None = "abort"
            if update is not None and update.error is None:
                meter.advance(state.stats)
                reason = update.completion.finish_reason if update.completion else None
            if reason:
                self._unfinished.discard(state)
                meter.finish(state, reason)
                if reason != "abort" and self._unfinished.isdisjoint(submission.states):
                    self.metrics.longest_output.observe(max(len(each.output) for each in submission.states))
            if not loop.is_closed():
                loop.call_soon_threadsafe(submission.updates.put_nowait, update)

        state = self.engine.make_request(request, prompt, deliver, index)
        return state

    def _drive(self) -> None:
        frontend = self.engine.frontend
        while self._woken.wait() and not self._stopping:
            self._woken.clear()
            while frontend.has_work and not self._stopping:
                before = frontend.core.stats().preemptions
                try:
                    frontend.step()
                except Exception:
                    log.exception("The batch failed, and its requests are lost.")
                self.metrics.preemptions.inc(frontend.core.stats().preemptions - before)

    def _count_compilation(self, event: str, duration_secs: float, **_: Any) -> None:
        self.metrics.compilations.inc(event == LOWERING)
