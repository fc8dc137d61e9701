"""Continuous batching: which job holds which row and pages, and what runs next."""

import contextlib
import queue
import random
import secrets
import threading
import time
from collections import deque

import jax
import numpy as np

from specjax.core.state import MAX_DRAFTS
from specjax.core.tuner import Load
from specjax.engine.prefixes import Prefixes
from specjax.engine.request_state import RequestState
from specjax.engine.results import Update
from specjax.engine.runner import RowRequest, Runner
from specjax.engine.tuners import Tuners
from specjax.kv.allocator import Allocator, Prefix
from specjax.utils.hosts import agree

# Rounds go to the device in bursts of about this long: few enough calls, and text still flows.
BURST_SECONDS = 0.1
LOCKSTEP_BURST = 8  # rounds
HANDOVER_SECONDS = 0.005  # How soon a waiting caller notices that nobody drives the batch.


class Scheduler:
    """First come, first served.

    Whichever caller waits in `next_update` drives the whole batch, or a server calls `advance`.
    """

    def __init__(self, runner: Runner, allocator: Allocator, prefixes: Prefixes | None) -> None:
        self.runner, self.allocator, self._prefixes = runner, allocator, prefixes
        self.tuners = Tuners(runner.decoder, runner.params)
        self.waiting: deque[RequestState] = deque()
        self.running: dict[int, RequestState] = {}  # by row, in order of admission
        # For measurements: no row decodes while a prompt can be read, and clocks start with the first round.
        self.prefill_first = False
        self.rounds = self.rows_decoded = 0
        self._burst = 1
        self._seeds = random.Random(agree(secrets.randbits(63)))
        self._driving = threading.Lock()

    def next_update(self, outbox: queue.SimpleQueue[Update | None]) -> Update | None:
        """The lock and the queue are written in C, so no KeyboardInterrupt can leave either half changed."""
        while True:
            with contextlib.suppress(queue.Empty):
                return outbox.get(block=self._driving.locked(), timeout=HANDOVER_SECONDS)
            if not self._driving.locked():
                with self._driving:
                    if outbox.empty():
                        self.advance()

    def advance(self) -> None:
        """Runs about one chunk's worth of prompts, then a burst of rounds. Only one thread may at a time."""
        try:
            for cancelled in [row for row, job in self.running.items() if job.finished]:
                self._release(cancelled)
            was_decoding, budget = any(job.output for job in self.running.values()), self.runner.chunk
            while (budget > 0 or self.prefill_first) and (row := self._next_to_prefill()) is not None:
                budget -= self._prefill(row)
            if was_decoding:  # Otherwise a first token would wait for the burst.
                self._decode()
        except BaseException:  # After Ctrl-C or an error in mid-call, the donated state may be lost.
            self.runner.reset()
            self._drop_all()
            raise

    def set_aside(self) -> None:
        """Frees the device's KV until the next request."""
        self.runner.set_aside()
        self._drop_all()

    def _drop_all(self) -> None:
        lost, self.running = self.running, {}
        self.allocator.clear()
        for job in lost.values():
            job.abort()

    def _next_to_prefill(self) -> int | None:
        """A job is admitted only when its turn comes, so that it can share the pages of the one before."""
        for row, job in self.running.items():
            if not job.output:
                return row
        while self.waiting and self.waiting[0].finished:  # Cancelled.
            self.waiting.popleft()
        rows = [row for row in range(self.runner.capacity.batch) if row not in self.running]
        return rows[0] if rows and self.waiting and self._admit(rows) else None

    def _admit(self, free_rows: list[int]) -> bool:
        # By index, since other threads add to the queue.
        job, *others = (self.waiting[at] for at in range(min(len(free_rows), len(self.waiting))))
        row, prefix = free_rows[0], self._prefixes.wanted(job) if self._prefixes else Prefix()
        page_tables = self.allocator.take(row, job.limit, [other.limit for other in others], prefix)
        if page_tables is None:
            return False
        self.running[row] = job  # Before it leaves the queue, so that an interrupt cannot lose it.
        self.waiting.popleft()
        job.skip_prefill(int(page_tables.target.reused[0]))
        lengths_vary = not self.runner.decoder.schedule_in_use.is_fixed
        sampling = job.sampling(self._seeds.getrandbits(32), lengths_vary)
        self.runner.admit(
            row, RowRequest(job.prompt, job.limit, sampling, page_tables, MAX_DRAFTS * job.request.speculation)
        )
        return True

    def _publish(self, row: int) -> None:
        if self._prefixes and (keys := self._prefixes.offered(self.running[row])):
            self.allocator.publish(row, keys, self.runner.cached(row))

    def _release(self, row: int, is_sound: bool = True) -> None:
        if is_sound:  # A failed row's pages may hold NaN.
            self._publish(row)
        self.runner.admit(row, RowRequest())
        self.allocator.release(row)
        del self.running[row]

    def _prefill(self, row: int) -> int:
        job, start = self.running[row], time.perf_counter()
        count, info = min(self.runner.chunk, len(job.prompt) - job.prefilled), self.runner.prefill(row)
        job.add_prefill(count, time.perf_counter() - start, info, row)
        if failed := np.asarray(info.failed)[row]:
            job.fail()
        if job.finished:
            self._release(row, is_sound=not failed)
        elif job.output:
            self._publish(row)
        return count

    def _decode(self) -> None:
        lengths = [len(job.prompt) + len(job.output) for job in self.running.values() if job.output]
        plans = self.tuners.plan(Load(len(lengths), sum(lengths)))
        start = time.perf_counter()
        if self.prefill_first:
            for job in self.running.values():
                job.restart_clock_once(start)
        rounds = self.runner.decode(self._burst, plans)
        seconds = time.perf_counter() - start
        self.tuners.record(rounds, seconds)
        self._burst = max(1, int(BURST_SECONDS * len(rounds) / seconds))
        if jax.process_count() > 1:  # Their clocks would disagree.
            self._burst = LOCKSTEP_BURST
        for info in rounds:
            self.rounds += 1
            self.rows_decoded += int(((info.emitted > 0) | info.drafting).sum())
            for row, job in list(self.running.items()):
                if info.emitted[row]:
                    job.add_round(info, row)
                if (failed := np.asarray(info.failed)[row]) and not job.finished:
                    job.fail()
                if job.finished:
                    self._release(row, is_sound=not failed)
