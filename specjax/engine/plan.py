"""Settles what the settings leave open, from the method and the memory at hand."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax

from specjax.auto.pricing import self_drafting_can_pay
from specjax.calibration.results import Calibration
from specjax.core.decoder import Decoder
from specjax.engine.prefixes import Prefixes
from specjax.engine.presets import UNMEASURED, Preset
from specjax.engine.settings import Settings
from specjax.engine.sizing import MemoryBudget, measure_budget, plan_memory
from specjax.engine.source import Source, common_backend, with_dtype
from specjax.kv.allocator import Allocator
from specjax.kv.capacity import Capacity, Reservation
from specjax.models.config import ModelConfig
from specjax.networks.folder import DrafterFolder
from specjax.utils.errors import SpecjaxError, TooLong


@dataclasses.dataclass(frozen=True)
class Plan:
    """It needs no weights, and no device memory."""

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
        """What an allocator has `taken`, on all devices and on the host."""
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
        """For a context that the KV budget has shortened."""
        streaming = (
            "set offload=auto" if self.decoder.store.is_resident else "lower offload_tail or prefill_chunk"
        )
        return "raise the KV budget if memory allows" + f", or {streaming}" * (
            not self.decoder.needs.resident_kv
        )

    def advice(self, limit: int) -> str | None:
        """For a request that has to stream only because the budget was split for longer ones."""
        capacity, budget = self.capacity, self.budget
        could_hold = budget.device // (capacity.page_size * (budget.target_token + budget.drafter_token))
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
            remedy = self.advice(limit) or "shorten it, free some memory or raise host_kv_bytes"
            raise SpecjaxError(
                f"not enough host memory for the history of {limit} tokens, answer included: {size:,} bytes "
                f"needed, {self.budget.host:,} allowed; {remedy}"
            )


def too_long(count: int | str, context: int, remedy: str) -> TooLong:
    remedies = f"shorten it, or {remedy}" if remedy else "shorten it"
    return TooLong(
        f"the prompt has {count} tokens, but the context holds {context}, answer included; {remedies}"
    )


def plan_here(
    preset: Preset, settings: Settings, sources: Sequence[Source], trained: DrafterFolder | None, context: int
) -> Plan:
    """For this machine's devices and these checkpoints."""
    # Only the CPU has an int8 kernel of ours, and float32 is asked for to rule out rounding.
    if preset.is_automatic and jax.default_backend() == "cpu" and settings.dtype != "float32":
        settings = replace(settings, int8=settings.int8 or "drafter")
    # What cannot fit at best is refused before it is downloaded. Only the weights tell their true size.
    at_best = replace(settings, dtype="bfloat16") if settings.dtype == "auto" else settings
    measure_budget(at_best, sources, context, trained)
    for source in sources:
        source.check_weights()
    settings = with_dtype(settings, sources[0], common_backend(sources, settings, trained))
    return make_plan(preset, settings, measure_budget(settings, sources, context, trained), context)


def make_plan(preset: Preset, settings: Settings, budget: MemoryBudget, context: int) -> Plan:
    if preset.is_automatic:
        settings = settle(preset, settings, budget, context)
    settings = replace(settings, offload=settings.offload or preset.offload)
    store, capacity = plan_memory(settings, budget, context, preset.build(settings, UNMEASURED).max_drafts)
    if settings.overlap == "auto" and not (capacity.host_chunks and can_overlap()):
        settings = replace(settings, overlap="never")
    decoder = replace(preset.build(settings, UNMEASURED), store=store)
    return Plan(preset, settings, budget, decoder, capacity.compressed(budget.compression))


def settle(preset: Preset, settings: Settings, budget: MemoryBudget, context: int) -> Settings:
    """`auto` streams history only if a request could not fit alone, since a queue is faster than the link.

    It compiles self-drafting only if a full batch could gain from it.
    """
    fits = context * (budget.target_token + budget.drafter_token) <= budget.device
    if settings.offload is None and not (fits or preset.build(settings, UNMEASURED).needs.resident_kv):
        settings = replace(settings, offload="auto")
    if settings.self_draft == "auto" and settings.offload in (None, "never") and budget.target:
        keys = min(settings.batch_size * context, budget.device // budget.target_token)
        if self_drafting_can_pay(*budget.target, settings.batch_size, keys):
            settings = replace(settings, self_draft="always")
    return settings


def can_overlap() -> bool:
    """A CPU has no transfer to hide work behind, and several hosts cannot each follow a clock."""
    return jax.default_backend() != "cpu" and jax.process_count() == 1
