"""Decides which request holds which row of the batch and which pages. Nothing here touches a device."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from specjax.engine.core_request import CoreRequest
from specjax.engine.prefixes import Prefixes
from specjax.kv.allocator import Allocator, Prefix


class Scheduler:
    """Serves requests in the order in which they came. A preempted request goes first.

    A row decodes only with room for whole rounds, since a round that its pages cut short would change what a
    seed gives.
    """

    def __init__(self, allocator: Allocator, prefixes: Prefixes | None) -> None:
        self.allocator, self.prefixes = allocator, prefixes
        self._round = allocator.capacity.drafts + 1  # the most tokens that one gives
        self.waiting: OrderedDict[CoreRequest, None] = OrderedDict()  # a queue that any request can leave
        self.running: dict[CoreRequest, int] = {}  # each one's row, in order of admission

    @property
    def decoding(self) -> list[CoreRequest]:
        return [request for request in self.running if not request.unread]

    @property
    def prefilling(self) -> list[CoreRequest]:
        return [request for request in self.running if request.unread]

    def next_shares_prefill(self) -> bool:
        """Whether the first waiting request begins with a page that a running one is still prefilling."""
        request = next(iter(self.waiting))

        def is_shared(other: CoreRequest) -> bool:
            end = int(self.allocator.row_tables(self.running[other]).target.reused[0])
            end += self.allocator.capacity.page_size
            return end < request.length and other.tokens[:end] == request.tokens[:end]

        return any(is_shared(other) for other in self.prefilling if other.cache_scope == request.cache_scope)

    def admit(self) -> CoreRequest | None:
        """Gives a row and pages to the first waiting request, if there is one and it fits."""
        batch = self.allocator.capacity.batch
        if not self.waiting or len(self.running) == batch:
            return None
        free_rows = set(range(batch)).difference(self.running.values())
        row, (request, *later) = min(free_rows), itertools.islice(self.waiting, len(free_rows))
        prefix = self.prefixes.wanted(request) if self.prefixes else Prefix()
        # Its output counts even if it has to be decoded again, and prefill may give one token more.
        tokens = len(request.prompt) + len(request.output) + 1 + self._round
        tables = self.allocator.take(
            row, request.max_length, [each.max_length for each in later], prefix, tokens
        )
        if tables is None:
            return None
        request.found(int(tables.target.reused[0]))
        request.first_admitted = request.first_admitted or time.perf_counter()
        del self.waiting[request]
        self.running[request] = row
        return request

    def make_room(self, rounds: int) -> int:
        """Gives every decoding row the pages for up to this many rounds, and returns how many it got."""
        decoding = {self.running[request]: request.length for request in self.decoding}
        if (capacity := self.allocator.capacity).window:
            rounds = min(rounds, capacity.widest // self._round)
        while rounds and not self.allocator.grow(
            {row: at + rounds * self._round for row, at in decoding.items()}
        ):
            rounds //= 2
        return rounds

    def make_room_for_prompts(self) -> bool:
        """Moves each prompt's sliding window on for a pass. Without one, a prompt has had its pages all along.

        It can fail, since a page that a row frees may still be another's.
        """
        if not (capacity := self.allocator.capacity).window:
            return True
        ends = {
            self.running[request]: request.prefill_length - max(0, request.unread - capacity.widest)
            for request in self.prefilling
        }
        return self.allocator.grow(ends)

    def publish(self, request: CoreRequest, cached: Sequence[int]) -> None:
        """Offers later requests a row's full pages, as far as the target and the drafter have `cached` KV."""
        if self.prefixes:
            self.allocator.publish(self.running[request], self.prefixes.offered(request), cached)

    def release(self, request: CoreRequest) -> int:
        """Takes back a running request's pages, and returns the row that it held."""
        row = self.running.pop(request)
        self.allocator.release(row)
        return row

    def requeue(self, request: CoreRequest) -> None:
        """Puts a released request at the front of the queue."""
        request.preemptions += 1
        request.rewind()
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)

    def raise_weights_version(self) -> None:
        """Stops requests from reusing what the old weights computed. No request may be running."""
        if self.prefixes:
            self.prefixes = replace(self.prefixes, weights_version=self.prefixes.weights_version + 1)
        for request in self.waiting:
            if request.output:  # The new weights would not give the same output again.
                request.replays = False
                request.rewind()

    def clear(self) -> None:
        """Forgets the running requests and every cached prefix. The waiting requests stay."""
        self.running.clear()
        self.allocator.clear()
