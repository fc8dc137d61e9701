"""An engine with a thread of its own to drive it, for callers on an event loop."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Sequence
from typing import Any

import jax

from specjax.engine import Engine, Request, Update
from specjax.engine.request_state import RequestState
from specjax.serving.metrics import Meter, Metrics
from specjax.serving.refusal import Refusal
from specjax.utils.errors import NonFiniteLogits

LOWERING = "/jax/core/compile/jaxpr_to_mlir_module_duration"

log = logging.getLogger(__name__)


class Order:
    """One call's jobs, and their updates."""

    def __init__(self) -> None:
        self.jobs: list[RequestState] = []
        self.updates = asyncio.Queue[Update | None]()

    def cancel(self) -> None:
        for job in self.jobs:
            job.abort()

    async def news(self) -> AsyncIterator[tuple[list[Update], bool]]:
        """All the updates at hand each time, and whether they are the last. One choice's failure ends all."""
        unfinished = len(self.jobs)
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


class Service(Engine):
    """At most `max_queue` requests wait beyond those that the batch has rows for."""

    def __init__(self, model: str, *, name: str, max_queue: int, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.name, self.tokenizer, self.context = (
            name,
            self.setup.target.tokenizer,
            self.setup.plan.capacity.context,
        )
        self._most_jobs, self._unfinished = self.setup.plan.capacity.batch + max_queue, set[RequestState]()
        self.max_drafts = self.setup.plan.decoder.max_drafts
        self.metrics = Metrics(name, self.max_drafts)
        self._woken, self._stopping = threading.Event(), False
        self._driver = threading.Thread(target=self._drive, name="specjax-driver", daemon=True)

    def __enter__(self) -> "Service":
        """Loads, compiles, and runs each program once."""
        with contextlib.suppress(NonFiniteLogits):  # Other prompts may be fine.
            self.generate(Request(prompt_token_ids=[0], max_tokens=4, ignore_eos=True))
        scheduler, metrics = self._start(), self.metrics
        metrics.running.set_function(lambda: len(scheduler.running))
        metrics.waiting.set_function(lambda: len(self._unfinished - set(scheduler.running.copy().values())))
        metrics.kv_usage.set_function(
            lambda: max(1 - pool.free / pool.size for pool in scheduler.allocator.pools if pool.size)
        )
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
        plan = self.setup.plan
        resident = f"{plan.capacity.pages * plan.capacity.page_size:,} tokens of KV"
        return f"{self.setup.method}, batch {plan.capacity.batch}, context {self.context:,}, {resident}"

    @property
    def in_hand(self) -> int:
        return len(self._unfinished)

    def require_room(self, jobs: int) -> None:
        if jobs > self._most_jobs:
            remedy = "ask for fewer, or raise the server's max_queue"
            raise Refusal(400, f"n times the prompts is {jobs}, past {self._most_jobs}; {remedy}", "n")
        if len(self._unfinished) + jobs > self._most_jobs:
            raise Refusal(429, "the queue is full; try again shortly", code="queue_full")

    def submit(self, requests: Sequence[tuple[Request, list[int]]], arrival: float) -> Order:
        """Call it on the event loop."""
        self.require_room(len(requests))
        order = Order()
        order.jobs += [self._metered(order, index, *each, arrival) for index, each in enumerate(requests)]
        self._unfinished.update(order.jobs)
        self._start().waiting.extend(order.jobs)
        self._woken.set()
        return order

    def _metered(
        self, order: Order, index: int, request: Request, prompt: list[int], arrival: float
    ) -> RequestState:
        loop, meter = asyncio.get_running_loop(), Meter(self.metrics, arrival)

        def deliver(update: Update | None) -> None:
            if job not in self._unfinished:  # It was cancelled during this burst.
                return
            reason: str | None = "abort"
            if update is not None and update.error is None:
                meter.advance(job.stats)
                reason = update.completion.finish_reason if update.completion else None
            if reason:
                self._unfinished.discard(job)
                meter.finish(job.stats, reason)
            if not loop.is_closed():
                loop.call_soon_threadsafe(order.updates.put_nowait, update)

        job = self._job(index, request, prompt, deliver)
        return job

    def _drive(self) -> None:
        scheduler = self._start()
        while self._woken.wait() and not self._stopping:
            self._woken.clear()
            while (scheduler.running or scheduler.waiting) and not self._stopping:
                try:
                    scheduler.advance()
                except Exception:
                    log.exception("The batch failed, and its requests are lost.")

    def _count_compilation(self, event: str, duration_secs: float, **_: Any) -> None:
        self.metrics.compilations.inc(event == LOWERING)
