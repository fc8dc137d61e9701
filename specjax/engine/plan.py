"""Chooses an engine's store and the sizes of its caches, from its method and the memory at hand."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax

from specjax.calibration.results import Calibration
from specjax.core.decoder import Decoder
from specjax.engine.prefixes import Prefixes
from specjax.engine.preset import UNMEASURED, Preset
from specjax.engine.settings import Settings
from specjax.engine.sizing import MemoryBudget, plan_memory
from specjax.kv.allocator import Allocator
from specjax.kv.capacity import Capacity, Reservation
from specjax.kv.streamed import StreamedKV
from specjax.models.config import ModelConfig
from specjax.utils.cards import first_card
from specjax.utils.errors import SpecjaxError, TooLong
from specjax.utils.free_memory import PINNED_LIMIT, pinned_room
from specjax.utils.hosts import host_count
from specjax.utils.verdicts import ZERO_COPY


@dataclasses.dataclass(frozen=True)
class Plan:
    """What an engine will compile and allocate. Making a plan loads no weights and takes no device memory."""

    preset: Preset
    settings: Settings
    budget: MemoryBudget
    decoder: Decoder
    capacity: Capacity

    def calibrated(self, calibration: Calibration) -> "Plan":
        decoder = replace(self.preset.build(self.settings, calibration), store=self.decoder.store)
        return replace(self, decoder=decoder, capacity=replace(self.capacity, drafts=decoder.max_drafts))

    @property
    def streams_history(self) -> bool:
        return not self.decoder.store.is_resident

    def allocator(self) -> Allocator:
        return Allocator(self.decoder.store, self.capacity, prefer_resident=self.settings.offload != "always")

    def prefixes(self, configs: Sequence[ModelConfig]) -> Prefixes | None:
        ropes = [config.rope for config in configs]
        return Prefixes(self.decoder, self.capacity, ropes) if self.settings.prefix_cache else None

    def bytes_in(self, taken: Sequence[int]) -> tuple[int, int]:
        """Converts an allocator's `taken` to bytes: those on all devices, and those on the host."""
        (pages, drafter_pages, chunks), budget, devices = taken, self.budget, self.settings.tensor_parallel
        token_bytes = (
            pages * budget.target_token + drafter_pages * budget.drafter_token * budget.compression.ratio
        )
        on_host = chunks * self.decoder.store.chunk_size * budget.target_token
        return devices * self.capacity.page_size * token_bytes, devices * on_host

    @functools.cached_property
    def _reservations(self) -> Callable[[int], list[Reservation]]:
        return self.allocator().reservations

    @property
    def remedy_for_context(self) -> str:
        """What the user can do about a context that the KV budget has shortened."""
        streaming = (
            "set offload=auto" if self.decoder.store.is_resident else "lower offload_tail or prefill_chunk"
        )
        has_window = self.budget.target is not None and self.budget.target[0].config.window is not None
        can_stream = not (self.decoder.needs.resident_kv or has_window)
        return "raise the KV budget if memory allows" + f", or {streaming}" * can_stream

    def advice(self, limit: int) -> str | None:
        """Returns a remedy if a request has to stream only because the budget was split for longer ones."""
        capacity, could_hold = self.capacity, self.budget.pages(self.capacity.page_size)
        if self.settings.offload == "auto" and capacity.pages < capacity.pages_for(limit) <= could_hold:
            return f"the KV budget is split for {capacity.context} tokens; lower max_context to stay resident"
        return None

    def require_room(self, prompt_tokens: int, max_tokens: int) -> None:
        """Refuses a request that could not run even alone."""
        if prompt_tokens >= self.capacity.context:
            raise too_long(prompt_tokens, self.capacity.context, self.remedy_for_context)
        limit = min(prompt_tokens + max_tokens, self.capacity.context)
        needed = min(
            reservation.host_chunks
            for reservation in self._reservations(limit)
            if reservation.pages <= self.capacity.pages
        )
        if needed > self.capacity.host_chunks:
            size = needed * self.decoder.store.chunk_size * self.budget.target_token
            is_capped = jax.default_backend() == "gpu" and size > pinned_room()
            more = f"raise {PINNED_LIMIT}" if is_capped else "free some memory or raise host_kv_bytes"
            remedy = self.advice(limit) or f"shorten it, {'or ' * is_capped}{more}"
            raise SpecjaxError(
                f"not enough host memory for the history of {limit} tokens, answer included: {size:,} bytes "
                f"needed, {self.budget.host:,} allowed; {remedy}"
            )


def too_long(count: int | str, context: int, remedy: str) -> TooLong:
    remedies = f"shorten it, or {remedy}" if remedy else "shorten it"
    return TooLong(
        f"the prompt has {count} tokens, but the context holds {context}, answer included; {remedies}"
    )


def settled(
    preset: Preset, given: Settings, measure: Callable[[Settings], MemoryBudget], context: int
) -> tuple[Settings, MemoryBudget]:
    """Settles what depends on memory, and measures again, since a part that the method adds takes memory too.

    Sparse drafts that nobody asked for are left out if the longest request would fit only without them.
    """
    first = measure(given)
    settings = preset.for_memory(given, first, context)
    if settings.self_draft != given.self_draft:
        with contextlib.suppress(SpecjaxError):  # They leave no room at all.
            budget = measure(settings)
            if budget.requests(context, settings.page_size) or not first.requests(context, settings.page_size):
                return settings, budget
        settings = replace(settings, self_draft="never")
    return settings, measure(settings)


def make_plan(preset: Preset, settings: Settings, budget: MemoryBudget, context: int) -> Plan:
    settings = preset.for_memory(settings, budget, context)
    store, capacity = plan_memory(settings, budget, context, preset.build(settings, UNMEASURED).max_drafts)
    if isinstance(store, StreamedKV):  # A drafter that reads the tail has to know its size.
        settings = replace(settings, offload_chunk=store.chunk_size)
        store = replace(store, zero_copy=reads_in_place(settings))
    if settings.overlap == "auto" and not (capacity.host_chunks and can_overlap()):
        settings = replace(settings, overlap="never")
    decoder = replace(preset.build(settings, UNMEASURED), store=store)
    return Plan(preset, settings, budget, decoder, capacity.compressed(budget.compression))


def reads_in_place(settings: Settings) -> bool:
    """Settles `zero_copy`. Several hosts must compile one program, and their verdicts could differ."""
    platform = jax.default_backend()
    has_kernels = platform == "gpu" and settings.backend in ("auto", "gpu")
    if settings.zero_copy == "always":
        if not has_kernels and platform != "cpu":
            raise SpecjaxError("zero_copy=always needs the gpu backend: no other can address host memory")
        return True
    if settings.zero_copy == "never" or settings.full_restore or not has_kernels or host_count() > 1:
        return False
    return (card := first_card(os.environ)) is not None and ZERO_COPY.has_passed(card)


def can_overlap() -> bool:
    """Whether drafting during transfers can pay. A CPU has no transfers, and hosts would disagree on times."""
    return jax.default_backend() != "cpu" and host_count() == 1
