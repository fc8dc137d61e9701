"""Adds up the memory that a decoder's parts declare, and sizes the KV pools to what is left."""

import bisect
import dataclasses
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from specjax.core.decoder import Decoder
from specjax.core.drafter import PagedCache
from specjax.core.state import MAX_DRAFTS, Params
from specjax.engine.reserve import activation_bytes, reserved_bytes, temporary_bytes
from specjax.engine.settings import Settings
from specjax.kv.capacity import Capacity, Compression, OnDevice
from specjax.kv.sizes import bytes_per_token, page_shape
from specjax.kv.store import ResidentKV
from specjax.kv.streamed import StreamedKV
from specjax.models.parallel import TensorParallel
from specjax.utils.errors import SpecjaxError
from specjax.utils.free_memory import free_bytes, host_room, pinned_room, require_memory
from specjax.utils.hosts import agree
from specjax_kernels import Backend

KV_SHARE = (
    0.8  # on a CPU, of what the weights leave; the rest is for activations, the compiler and other programs
)
STEADY_BITS_ON_A_CPU, STEADY_BITS_ON_AN_ACCELERATOR = 3, 7  # JAX's share of an accelerator hardly drifts.
HOST_SHARE = 0.5  # of free host memory, since pinned memory is lost to every other program
SMALLEST_POOL = 1024  # tokens


@dataclasses.dataclass(frozen=True)
class MemoryBudget:
    """The bytes that one device has for KV, on itself and on the host, and the bytes that a token takes."""

    device: int
    host: int
    target_token: int
    drafter_token: int = 0  # for each of a request's tokens, after any compression
    compression: Compression = Compression()
    target: tuple[TensorParallel, jnp.dtype, jnp.dtype] | None = None  # with its dtype, and its KV's
    spare: int = 0  # what the KV could have had on the device too, but has no use for
    on_device: OnDevice = OnDevice()
    # On an accelerator: the tokens of a pass whose temporaries are left room for, and the bytes of one more.
    pass_tokens: int = 0
    pass_token: int = 0
    # If the target's pages are freed behind a sliding window: its size, and the most tokens of a row in a pass.
    window: int = 0
    widest: int = 0

    def pages(self, page_size: int) -> int:
        """Returns how many of the target's pages the device holds, with the drafter's for the same tokens."""
        return self.device // (page_size * (self.target_token + self.drafter_token))

    def requests(self, context: int, page_size: int) -> int:
        return self.device // self.request_bytes(context, page_size)

    def request_bytes(self, context: int, page_size: int) -> int:
        """Returns the most that a resident request of `context` tokens holds."""
        row = Capacity(1, context, page_size, self.widest, window=self.window)
        own, drafters = row.pages_held(context), row.pages_for(context)
        return page_size * (own * self.target_token + drafters * self.drafter_token)


def token_budget(decoder: Decoder, params: Params) -> MemoryBudget:
    """Returns what a token costs this decoder, with no memory granted yet. The params may be mere shapes."""
    target, cache = params.target, decoder.paged_cache(params) or PagedCache(0)
    return MemoryBudget(
        device=0,
        host=0,
        target_token=bytes_per_token(target.parallel, target.kv_dtype),
        drafter_token=-(-cache.entry_bytes // cache.compression.ratio),
        compression=cache.compression,
        target=(target.parallel, target.dtype, target.kv_dtype),
        on_device=decoder.on_device(params),
    )


def state_bytes(decoder: Decoder, params: Params, settings: Settings, context: int) -> int:
    """Returns the bytes that the parts hold for a whole batch, however short its requests are.

    A sharded array is counted as if each device held all of it.
    """
    batch, page_size = settings.batch_size, settings.page_size
    entry_bytes, compression, _ = decoder.paged_cache(params) or PagedCache(0)
    capacity = Capacity(batch, context, page_size, context, drafts=decoder.max_drafts, compression=compression)
    capacity = replace(capacity, output_cache_tokens=settings.output_cache_tokens)

    def slots(params: Params) -> list[Any]:
        schedule = decoder.schedule_in_use.init(decoder, params, capacity)
        return [schedule, *(each.init(params, capacity) for each in decoder.observers)]

    # A compressed cache also holds each row's sinks, and a page that is filling.
    uncompressed = batch * (compression.sinks + page_size) * entry_bytes if compression.ratio > 1 else 0
    return tree_bytes(jax.eval_shape(slots, params)) + uncompressed


def tree_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def running_bytes(decoder: Decoder, params: Params, settings: Settings, context: int, backend: Backend) -> int:
    """Bounds the programs' temporaries on an accelerator. On a CPU they come out of what `KV_SHARE` leaves."""
    if jax.default_backend() == "cpu":
        return 0
    if settings.offload in ("auto", "always"):
        decoder = replace(decoder, store=StreamedKV(chunk_sizes(settings)[0], restore=settings.full_restore))
    capacity = Capacity(settings.batch_size, context, settings.page_size, context)
    return temporary_bytes(
        decoder, params, capacity, min(context, settings.prefill_chunk or backend.token_budget)
    )


def measure_budget(
    settings: Settings,
    decoder: Decoder,
    params: Params,
    backend: Backend,
    weights: int,
    context: int,
    copy: int = 0,
) -> MemoryBudget:
    """Grants the KV what the settings ask for, or else what is free. It refuses what the devices cannot hold.

    The `params` may be mere shapes, and `weights` are the bytes of them that each device has yet to load.
    `copy` is the same for the target's rounded copy.
    """
    costs, devices = token_budget(decoder, params), settings.tensor_parallel
    if (window := params.target.config.shared_window) and window < context:
        widest = max(settings.prefill_chunk or backend.token_budget, MAX_DRAFTS + 1)
        costs = replace(costs, window=window, widest=widest)
    token_bytes, state = (
        costs.target_token + costs.drafter_token,
        state_bytes(decoder, params, settings, context),
    )
    fixed, running = weights + copy + state, running_bytes(decoder, params, settings, context, backend)
    left, on_a_cpu = free_bytes(devices) - fixed, jax.default_backend() == "cpu"
    room = int(KV_SHARE * left) if on_a_cpu else left - reserved_bytes(running, params.target, backend, left)

    def in_whole_pages(count: int) -> int:
        return (count + -count % settings.page_size) * token_bytes

    if settings.kv_tokens is not None:
        device = in_whole_pages(settings.kv_tokens)
    elif settings.device_kv_bytes is not None:
        device = settings.device_kv_bytes
    else:
        bits = STEADY_BITS_ON_A_CPU if on_a_cpu else STEADY_BITS_ON_AN_ACCELERATOR
        device = in_whole_pages(steady(max(SMALLEST_POOL, room // token_bytes), bits))
    device = min(device, settings.batch_size * costs.request_bytes(context, settings.page_size))
    if params.target.kv_dtype == jnp.int8:
        pages = backend.largest_int8_pool // math.prod(page_shape(params.target, settings.page_size))
        device = min(device, in_whole_pages(pages * settings.page_size))
    remedy = "use a smaller model, more devices, or a lower kv_tokens or device_kv_bytes"
    if state > weights + device:
        remedy = f"the decoder's own state takes {state / 1e9:.2f} GB, so lower batch_size or max_context"
    elif params.target.dtype == jnp.float32:
        remedy = f"halve both with --dtype bfloat16, which rounds them, or {remedy}"
    kv = f"{device // token_bytes} tokens of KV"
    require_memory(fixed - copy + device, devices, f"the weights and {kv}", remedy)
    if copy:
        remedy = f"the rest fits, so use method auto, which goes without the copy, or {remedy}"
        require_memory(fixed + device, devices, f"the weights, their rounded copy and {kv}", remedy)
    if running and not is_given(
        settings
    ):  # The bound is generous, so it does not overrule the user's own size.
        remedy = "lower batch_size, max_context or prefill_chunk, or set kv_tokens to try regardless"
        require_memory(fixed + device + running, devices, f"the weights, {kv} and a pass", remedy)

    free = agree(host_room()) // min(devices, jax.local_device_count())
    if on_a_cpu:  # The device's memory is the host's.
        free = max(0, free - fixed - device)
    host = steady(int(HOST_SHARE * free))
    if settings.host_kv_bytes is not None:
        host = min(settings.host_kv_bytes, steady(free))
    if jax.default_backend() == "gpu":
        host = min(host, agree(pinned_room()))
    if running:
        costs = replace(costs, pass_tokens=backend.token_budget, pass_token=activation_bytes(decoder, params))
    return replace(costs, device=device, host=host, spare=max(0, room - device))


def is_given(settings: Settings) -> bool:
    """Whether the user has chosen the size of the KV on the device."""
    return settings.kv_tokens is not None or settings.device_kv_bytes is not None


def steady(amount: int, bits: int = STEADY_BITS_ON_A_CPU) -> int:
    """Rounds down to a few significant bits, so that drift in free memory rarely causes a recompilation."""
    spare_bits = max(0, amount.bit_length() - bits)
    return amount >> spare_bits << spare_bits


def rounded_context(needed: int, most: int) -> int:
    """Rounds a context up, so that runs of similar lengths share their compiled programs."""
    step = 1 << max(0, needed.bit_length() - 5)
    return min(needed + -needed % step, most)


def plan_memory(
    settings: Settings, budget: MemoryBudget, context: int, drafts: int
) -> tuple[ResidentKV, Capacity]:
    """Makes room for every row's whole context if it fits. If not, requests stream or queue for pages."""
    page_size, token_bytes = settings.page_size, budget.target_token + budget.drafter_token
    pages = budget.pages(page_size)
    if pages * page_size < 2:
        raise SpecjaxError(f"device_kv_bytes holds no page of KV; raise it well past {page_size * token_bytes}")
    capacity = Capacity(settings.batch_size, context, page_size, widest=context, drafts=drafts)
    capacity = replace(capacity, output_cache_tokens=settings.output_cache_tokens)
    if settings.offload != "never":
        return plan_streaming(settings, budget, capacity, drafts)
    if budget.window:
        return ResidentKV(), plan_sliding(budget, capacity)
    pages = min(pages, capacity.batch * capacity.pages_for(context))
    context, drafter_pages = min(context, pages * page_size), pages if budget.drafter_token else 0
    return ResidentKV(), replace(capacity, context=context, pages=pages, drafter_pages=drafter_pages)


def plan_sliding(budget: MemoryBudget, capacity: Capacity) -> Capacity:
    """Divides the budget as the longest request does: a window of the target's pages, and all the drafter's."""
    page_size = capacity.page_size

    def bytes_for(whole: int) -> int:
        return budget.request_bytes(whole * page_size, page_size)

    whole = bisect.bisect(range(1, capacity.pages_for(capacity.context) + 1), budget.device, key=bytes_for)
    context, each = min(capacity.context, whole * page_size), bytes_for(whole)
    capacity = replace(capacity, context=context, window=budget.window, widest=budget.widest)
    total = min(budget.device, capacity.batch * each)
    drafter_pages = whole * total // each if budget.drafter_token else 0
    return replace(capacity, pages=capacity.pages_held(context) * total // each, drafter_pages=drafter_pages)


def plan_streaming(
    settings: Settings, budget: MemoryBudget, capacity: Capacity, drafts: int
) -> tuple[StreamedKV, Capacity]:
    """Fits as many streaming requests as the budget holds.

    Each needs a ring of the target's pages, those that its drafter reads, and a whole context of the drafter's.
    """
    page_size, whole = capacity.page_size, capacity.pages_for(capacity.context)
    target_page, drafter_page = page_size * budget.target_token, page_size * budget.drafter_token
    capacity = replace(capacity, on_device=budget.on_device)

    def ring_for(whole: int) -> int:
        return store.reservations(capacity, min(whole * page_size, capacity.context))[0].pages

    def bytes_for(whole: int) -> int:
        return ring_for(whole) * target_page + whole * drafter_page

    for chunk in chunk_sizes(settings):
        store = StreamedKV(chunk, tail_size(settings, chunk), settings.full_restore)
        capacity = replace(capacity, widest=max(settings.prefill_chunk or chunk // 4, drafts + 1))
        if bytes_for(whole) <= budget.device:
            break
    else:
        # No whole context fits, so shorten it to the longest that does.
        whole = bisect.bisect(range(1, whole), budget.device, key=bytes_for)
        capacity = replace(capacity, context=whole * page_size)

    # Each pass of prefill reads all history again, so passes are as wide as leaves room for every row.
    if budget.pass_token and settings.prefill_chunk is None:
        narrow = capacity
        for widest in (min(4 * store.chunk >> halvings, narrow.context) for halvings in range(4)):
            capacity = replace(narrow, widest=max(widest, narrow.widest))
            more = max(0, (capacity.widest - budget.pass_tokens) * budget.pass_token - budget.spare)
            if capacity.batch * bytes_for(whole) + more <= budget.device:
                budget = replace(budget, device=budget.device - more)
                break
        else:
            capacity = narrow

    ring, requests = ring_for(whole), min(capacity.batch, budget.device // bytes_for(whole))
    drafter_pages = requests * whole if drafter_page else 0
    pages = (budget.device - drafter_pages * drafter_page) // target_page
    pages = min(pages, capacity.batch * (ring if settings.offload == "always" else whole))
    host_chunks = min(
        min(capacity.batch, -(-pages // ring)) * store.reservations(capacity, capacity.context)[0].host_chunks,
        budget.host // (store.chunk * budget.target_token),
    )
    return store, replace(capacity, pages=pages, drafter_pages=drafter_pages, host_chunks=host_chunks)


def tail_size(settings: Settings, chunk: int) -> int:
    return chunk // 4 if settings.offload_tail is None else settings.offload_tail


def chunk_sizes(settings: Settings) -> list[int]:
    """Returns the chunk sizes to try. A smaller one makes a smaller ring, but slower transfers and prefill."""
    step = 2 * settings.page_size
    if settings.offload_chunk is not None:
        return [settings.offload_chunk]
    return [-(-(StreamedKV.chunk >> halvings) // step) * step for halvings in range(4)]
