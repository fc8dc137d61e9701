"""Continuous batching: which job holds which row and pages, and what runs next."""

import itertools
import random
import secrets
import threading
import time
from collections import deque

import jax

from specjax.engine.control import Controller
from specjax.engine.job import Job, Outbox
from specjax.engine.results import Update
from specjax.engine.runner import Runner
from specjax.hosts import agree
from specjax.kv.allocator import Allocator

# Rounds go to the device in bursts of about this long: few enough calls, and text still flows.
BURST_SECONDS = 0.1
LOCKSTEP_BURST = 8  # rounds


class Scheduler:
    """First come, first served.

    There is no background thread: whichever caller is waiting for text drives the whole batch.
    """

    def __init__(self, runner: Runner, allocator: Allocator, controller: Controller) -> None:
        self.runner, self.allocator, self.controller = runner, allocator, controller
        self.waiting: deque[Job] = deque()
        self.running: dict[int, Job] = {}  # by row, in order of admission
        self._burst = 1
        self._seeds = random.Random(agree(secrets.randbits(63)))
        self._turn = threading.Condition()
        self._driving = False

    def next_update(self, outbox: Outbox) -> Update:
        while not outbox:
            with self._turn:
                self._turn.wait_for(lambda: outbox or not self._driving)
                if outbox:
                    break
                self._driving = True
            try:
                self._advance()
            except BaseException:
                self._restart()
                raise
            finally:
                with self._turn:
                    self._driving = False
                    self._turn.notify_all()
        if (update := outbox.popleft()) is None:
            raise RuntimeError(
                "the batch was interrupted while another caller drove it; send the request again"
            )
        return update

    def _advance(self) -> None:
        """Admits what fits, runs about one chunk's worth of prompts, then a burst of rounds."""
        for row in [row for row, job in self.running.items() if job.finished]:  # Cancelled.
            self._release(row)
        self._admit()
        was_decoding = any(job.output for job in self.running.values())
        budget = self.runner.chunk
        for row, job in list(self.running.items()):
            if not job.output and budget > 0:
                budget -= self._prefill(row, job)
        if was_decoding:  # Otherwise a first token would wait for the burst.
            self._decode()

    def _restart(self) -> None:
        """After Ctrl-C or an error in mid-call, the donated state or a burst's tokens may be lost."""
        self.runner.reset()
        for job in self.running.values():
            job.abort()
        self.running = {}
        self.allocator.clear()

    def _admit(self) -> None:
        capacity = self.runner.capacity
        while self.waiting and len(self.running) < capacity.batch:
            if self.waiting[0].finished:  # Cancelled.
                self.waiting.popleft()
                continue
            row = next(row for row in range(capacity.batch) if row not in self.running)
            # A copy, since other threads add to the queue.
            job, *others = itertools.islice(self.waiting.copy(), capacity.batch - len(self.running))
            placement = self.allocator.take(row, job.limit, [other.limit for other in others])
            if placement is None:
                return
            self.running[row] = self.waiting.popleft()
            lengths_vary = self.controller.chooses_lengths or self.runner.decoder.controller is not None
            sampling = job.sampling(self._seeds.getrandbits(32), lengths_vary)
            self.runner.admit(row, job.prompt, job.horizon, sampling, placement)

    def _release(self, row: int) -> None:
        del self.running[row]
        self.allocator.release(row)
        self.runner.idle(row)

    def _prefill(self, row: int, job: Job) -> int:
        count = min(self.runner.chunk, len(job.prompt) - job.prefilled)
        start = time.perf_counter()
        info = self.runner.prefill(row)
        job.add_prefill(count, time.perf_counter() - start, info.tokens[row, : info.emitted[row]].tolist())
        if job.finished:
            self._release(row)
        return count

    def _decode(self) -> None:
        allowance = self.controller.plan({row: job for row, job in self.running.items() if job.output})
        start = time.perf_counter()
        rounds = self.runner.decode(self._burst, allowance)
        seconds = time.perf_counter() - start
        self.controller.record(rounds, seconds)
        self._burst = max(1, int(BURST_SECONDS * len(rounds) / seconds))
        if jax.process_count() > 1:  # Their clocks would disagree.
            self._burst = LOCKSTEP_BURST
        for info in rounds:
            for row, job in list(self.running.items()):
                if info.emitted[row]:
                    job.add_round(info, row)
                if job.finished:
                    self._release(row)
