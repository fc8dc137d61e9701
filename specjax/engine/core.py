"""Continuous batching over token ids, as in vLLM's `EngineCore`."""

import functools
import random
import secrets
import time
from collections.abc import Collection, Iterable
from dataclasses import replace

import jax
import numpy as np

from specjax.core.packed import can_decode_in_prefill
from specjax.core.state import Info, Params
from specjax.core.tuner import Load
from specjax.engine import constraints
from specjax.engine.core_request import CoreOutput, CoreRequest, CoreStats, FinishReason
from specjax.engine.prompt_cache import PromptCache
from specjax.engine.prompt_logprobs import add_scores
from specjax.engine.repeatability import depends_on_drafts, drafts_vary, must_replay
from specjax.engine.rounding import with_copy_of, with_fresh_copy
from specjax.engine.runner import Runner
from specjax.engine.scheduler import Scheduler
from specjax.engine.tuners import Tuners
from specjax.kv.disk import BlockFolder
from specjax.utils.errors import SpecjaxError
from specjax.utils.hosts import agree


class EngineCore:
    """Runs requests in one batch. Callers `add` requests, and call `step` for tokens until none is left.

    Only one thread may use it at a time, though any may read `stats`. If a call is interrupted or the device
    fails, the batch's state may be lost, so the caller must `reset` it.
    """

    def __init__(self, runner: Runner, scheduler: Scheduler, folder: BlockFolder | None = None) -> None:
        self.runner, self._scheduler, self._allocator = runner, scheduler, scheduler.allocator
        self.decoder, self.capacity = runner.decoder, runner.capacity
        self.prompt_cache = None if folder is None else PromptCache(folder, runner, scheduler.allocator)
        self.tuners = Tuners(runner.decoder, runner.params)
        # For measurements: no row decodes while a prompt can be read, and clocks start with the first round.
        self.prefill_first = False
        self._stalled = 0  # the tokens that have been prefilled since every decoding row last went on
        self._vocabulary = runner.params.target.config.vocab_size
        self._drafts_vary = drafts_vary(runner.decoder, runner.params)
        self._restart_lengths = runner.params.restart_lengths
        self._rounds = self._rows_decoded = self._preemptions = 0
        self._seeds = random.Random(agree(secrets.randbits(63)))

    @property
    def params(self) -> Params:
        return self.runner.params

    @property
    def running(self) -> Collection[CoreRequest]:
        return self._scheduler.running.keys()

    @property
    def waiting(self) -> Collection[CoreRequest]:
        return self._scheduler.waiting.keys()

    def add(self, request: CoreRequest) -> None:
        """Puts a new request at the back of the queue. One that could never run is refused."""
        prompt, most = len(request.prompt), request.max_length
        if not (0 < prompt < most and self._allocator.could_hold(most)):
            raise SpecjaxError(f"a prompt of {prompt} tokens cannot be continued to {most} in this engine")
        if not request.is_seeded:
            request.sampling = replace(request.sampling, seed=self._seeds.getrandbits(32))
        elif self._drafts_vary:  # Only coupling then lets a seed repeat its tokens.
            request.sampling = replace(request.sampling, coupled=True)
        request.replays = must_replay(self.decoder, request)
        request.plan_restart(self._restart_lengths)
        self._scheduler.waiting[request] = None

    def abort(self, request: CoreRequest) -> None:
        """Drops a request, and frees its row and pages. It does nothing to one that has already ended."""
        self._scheduler.waiting.pop(request, None)
        if request in self.running:
            self._finish(request)

    def preempt(self, request: CoreRequest) -> None:
        """Frees a running request's row and pages, and puts it at the front of the queue.

        When it is admitted again it recomputes whatever KV the prefix cache has not kept, and goes on from
        where it was. No token is emitted twice, and under a lossless method none changes.
        """
        if request in self.running:
            self._release(request)
            self._scheduler.requeue(request)
            self._preemptions += 1

    def step(self) -> list[CoreOutput]:
        """Runs one pass of prefill, or one burst of rounds. Returns the new tokens, a pass at a time.

        Decoding rows take a token in each pass of prefill. If any cannot, bursts come between the passes.
        """
        while not self._scheduler.make_room_for_prompts():
            self.preempt(next(reversed(self._scheduler.running)))
        decoding = self._scheduler.decoding
        if not decoding or self.prefill_first:
            self._stalled = 0
        if self._stalled < self.runner.chunk and (self.waiting or len(decoding) < len(self.running)):
            joining = self._joining_prefill(decoding)
            if prompts := self._next_to_prefill(len(joining)):
                return self._prefill(prompts, joining, stalls=len(joining) < len(decoding))
        self._stalled = 0
        return self._decode() if decoding else []

    def stats(self) -> CoreStats:
        requests, pages = (len(self.running), len(self.waiting)), (self._allocator.taken, self._allocator.usage)
        return CoreStats(*requests, *pages, self._rounds, self._rows_decoded, self._preemptions)

    def set_params(self, params: Params) -> None:
        """Takes new weights of the same shapes, with no compilation. KV from the old ones is never read again.

        Running requests keep the output that they have, and resume under the new weights. The output cache
        stays, since its drafts are verified like any others. A rounded copy is made anew from the new target.
        """
        self.runner.check_params(params := with_copy_of(self.params, params))
        self.free_kv()
        params = with_fresh_copy(params)
        self._scheduler.raise_weights_version()
        self.runner.params = params
        if self.prompt_cache:
            self.prompt_cache.weights_changed()

    def free_kv(self) -> None:
        """Frees the target's KV until the next step, to make room. Running requests are preempted."""
        self._preempt_all()
        self.runner.free_kv()
        self._scheduler.clear()

    def sleep(self) -> None:
        """Frees the device's KV and output cache until the next step. Running requests are preempted."""
        self._preempt_all()
        self.runner.sleep()
        self._scheduler.clear()

    def wake_up(self) -> None:
        """Allocates the device's KV now, so that the next step does not have to."""
        jax.block_until_ready(self.runner.state)

    def reset(self) -> None:
        """Starts again from an empty batch. Running requests are dropped, and waiting ones stay."""
        self.runner.reset()
        if self.prompt_cache:
            self.prompt_cache.clear()
        self._scheduler.clear()

    def _preempt_all(self) -> None:
        for request in reversed(list(self.running)):  # So the queue keeps their order.
            self.preempt(request)

    def _joining_prefill(self, decoding: list[CoreRequest]) -> list[CoreRequest]:
        """Returns the decoding requests that take a token in the next pass of prefill."""
        if self.prefill_first or not can_decode_in_prefill(self.decoder):
            return []
        joining = [request for request in decoding if not depends_on_drafts(self.decoder, request)]
        has_room = self.runner.budget.can_decode(len(joining)) and self._scheduler.make_room(1)
        return joining if has_room else []

    def _next_to_prefill(self, decoding: int) -> list[CoreRequest]:
        """Returns the requests to prefill next, and admits waiting ones while the pass has room for more.

        A request whose prompt begins like one of theirs is kept back, so that it can reuse that one's KV.
        """
        scheduler, reuses = self._scheduler, self._scheduler.prefixes or self.prompt_cache
        while self.waiting and self.runner.budget.has_room(decoding, scheduler.prefilling):
            if (reuses and scheduler.next_shares_prefill()) or not (admitted := scheduler.admit()):
                break
            if self.prompt_cache:
                self.prompt_cache.admit(admitted, scheduler.running[admitted])
            else:
                self.runner.admit(scheduler.running[admitted], admitted, self._allocator.page_tables)
        return scheduler.prefilling

    def _prefill(
        self, prompts: list[CoreRequest], joining: list[CoreRequest], stalls: bool
    ) -> list[CoreOutput]:
        start, rows = time.perf_counter(), self._scheduler.running
        for request in prompts:
            if self.prompt_cache and (cost := self.prompt_cache.restore(request)):
                self._stalled += cost
                self._add_prefill_time([request], start)
                return []

        tail = int(self._allocator.row_tables(rows[prompts[0]]).target.tails[0])
        width, counts = self.runner.budget.share_out(len(joining), prompts, tail)
        served = {request: count for request, count in zip(prompts, counts, strict=True) if count}
        by_row, decoding = (
            {rows[each]: count for each, count in served.items()},
            [rows[each] for each in joining],
        )
        for request in joining:
            request.decode_start = request.decode_start or start
        bitmasks = None
        if constrained := self._constrained([*served, *joining]):
            bitmasks = constraints.for_next_tokens(constrained, self.capacity.batch, self._vocabulary)
        info, hidden = self.runner.prefill(by_row, decoding, width, self._allocator.page_tables, bitmasks)
        add_scores(self.runner, served, hidden)
        for request, count in served.items():
            request.unread -= count
        self._store()
        self._stalled = self._stalled + len(joining) + sum(counts) if stalls else 0
        self._rounds += bool(joining)
        self._rows_decoded += len(joining)
        self._add_prefill_time(served, start)
        outputs = self._collect(info)
        for request in served:
            # Under a sliding window, a long prompt's first pages are freed before it ends.
            if request in self.running and (not request.unread or self.capacity.window):
                self._publish(request)
        return outputs

    def _add_prefill_time(self, requests: Collection[CoreRequest], start: float) -> None:
        end = time.perf_counter()
        for request in requests:
            if not request.output:
                request.prefill_seconds += end - start
                request.decode_start = 0.0 if self.prefill_first else end

    def _decode(self) -> list[CoreOutput]:
        # The oldest request would fit alone, so it always goes on, and none can starve.
        while not (most := self._scheduler.make_room(self.runner.burst_rounds)):
            self.preempt(next(reversed(self._scheduler.running)))
        if not (requests := self._scheduler.decoding):
            return []
        plans = self.tuners.plan(Load(len(requests), sum(request.length for request in requests)))
        start = time.perf_counter()
        for request in requests:
            request.decode_start = request.decode_start or start
        if constrained := self._constrained(requests):
            constrain = functools.partial(constraints.for_round, constrained, self._vocabulary)
            rounds, seconds = self.runner.decode_constrained(self._allocator.page_tables, plans, constrain)
        else:
            rounds, seconds = self.runner.decode(self._allocator.page_tables, plans, most)
        self.tuners.record(rounds, seconds)
        self._store()  # A lazy draft model reads its prompt in these rounds.
        self._rounds += len(rounds)
        self._rows_decoded += sum(int(((info.emitted > 0) | info.drafting).sum()) for info in rounds)
        return [output for info in rounds for output in self._collect(info)]

    def _constrained(self, requests: Iterable[CoreRequest]) -> dict[int, CoreRequest]:
        """Returns those that have a grammar, by row."""
        return {self._scheduler.running[request]: request for request in requests if request.matcher}

    def _store(self) -> None:
        if self.prompt_cache:
            self.prompt_cache.store(self._scheduler.running)

    def _collect(self, info: Info) -> list[CoreOutput]:
        """Hands one pass's tokens to their requests, and releases those that it ended."""
        outputs, emitted, failed = [], info.emitted.tolist(), np.asarray(info.failed).tolist()
        for request, row in list(self._scheduler.running.items()):
            tokens = info.tokens[row, : emitted[row]].tolist()
            if request.matcher and request.matcher.error:
                outputs.append(CoreOutput(request, [], "error", info, row))
                self._release(request)
            elif failed[row]:
                request.output += (new := [] if request.behind else tokens)
                outputs.append(CoreOutput(request, new, "error", info, row))
                self._release(request, has_failed=True)
            elif tokens and request.behind:
                request.replay(tokens)
                if not request.replays:  # Rounding changed a token, so its output has to be prefilled.
                    self.preempt(request)
            elif tokens:
                request.output += tokens
                outputs.append(CoreOutput(request, tokens, reason := self._finish_reason(request), info, row))
                if reason:
                    self._finish(request)
                elif request.length == request.restarts_at:
                    self._restart(request)
        return outputs

    def _restart(self, request: CoreRequest) -> None:
        """Preempts a request whose KV has LongRoPE's short factors, so that it resumes with the long ones."""
        self._release(request)  # Its pages are published under the factors that they have.
        request.plan_restart(self._restart_lengths)
        self._scheduler.requeue(request)
        self._preemptions += 1

    def _finish_reason(self, request: CoreRequest) -> FinishReason | None:
        if request.stops_at(request.output[-1], self.params.target.config.eos_ids):
            return "stop"
        return "length" if request.length >= request.max_length else None

    def _publish(self, request: CoreRequest) -> None:
        if self._scheduler.prefixes and request.length >= self.capacity.page_size:
            self._scheduler.publish(request, self.runner.cached(self._scheduler.running[request]))

    def _finish(self, request: CoreRequest) -> None:
        """Releases a request for good. One that is aborted leaves its output too, as a stop string ends so."""
        if request.output and request.share_output:
            self.runner.remember(self._scheduler.running[request])
        self._release(request)

    def _release(self, request: CoreRequest, has_failed: bool = False) -> None:
        if not has_failed:  # Its pages may hold NaN.
            self._publish(request)
        if self.prompt_cache:
            self.prompt_cache.release(request, has_failed)
        row = self._scheduler.release(request)
        self.runner.admit(row, None, self._allocator.page_tables)
