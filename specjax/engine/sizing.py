"""Sizes the KV pools to a budget, which by default is the memory that the weights leave."""

import dataclasses
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from specjax.engine.settings import Settings
from specjax.engine.source import Source
from specjax.kv.capacity import Capacity, Compression
from specjax.kv.sizes import bytes_per_token
from specjax.kv.store import ResidentKV
from specjax.kv.streamed import StreamedKV
from specjax.models.load import parse_dtype, weight_bytes
from specjax.models.parallel import TensorParallel, make_mesh
from specjax.networks.configs import TrainedConfig
from specjax.networks.folder import DrafterFolder
from specjax.utils.errors import SpecjaxError
from specjax.utils.free_memory import free_bytes, host_room, require_memory
from specjax.utils.hosts import agree

KV_SHARE = 0.8  # of what the weights leave; the rest is for activations and the compiler
HOST_SHARE = 0.5  # of free host memory, since pinned memory is lost to every other program
SMALLEST_POOL = 1024  # tokens


@dataclasses.dataclass(frozen=True)
class MemoryBudget:
    """Bytes, all for one device."""

    device: int
    host: int
    target_token: int
    drafter_token: int = 0  # for each of a request's tokens, after any compression
    compression: Compression = Compression()
    target: tuple[TensorParallel, jnp.dtype] | None = None


def token_budget(
    splits: Sequence[TensorParallel], dtype: jnp.dtype, trained: TrainedConfig | None
) -> MemoryBudget:
    """What a token costs with these models and this trained drafter, before any bytes are granted."""
    trained = trained or TrainedConfig()
    splits = [*splits, *(TensorParallel(each, splits[0].mesh) for each in trained.paged)]
    compression = trained.compression
    target, drafter, *_ = *(bytes_per_token(parallel, dtype) for parallel in splits), 0
    return MemoryBudget(0, 0, target, -(-drafter // compression.ratio), compression, (splits[0], dtype))


def measure_budget(
    settings: Settings, sources: Sequence[Source], context: int, trained: DrafterFolder | None = None
) -> MemoryBudget:
    """What the settings ask for, or else what is free. It refuses what the devices cannot hold."""
    dtype, devices = parse_dtype(settings.dtype), settings.tensor_parallel
    splits = {
        source: TensorParallel(source.checkpoint.known_config(), make_mesh(devices)) for source in sources
    }
    weights = sum(
        weight_bytes(splits[source], jnp.int8 if int8 else dtype)
        for source, int8 in set(zip(sources, settings.rounded, strict=False))
        if not source.is_loaded(settings, int8)
    )
    costs = token_budget([splits[source] for source in sources], dtype, trained.config if trained else None)
    tokens = costs.target_token + costs.drafter_token
    if trained is not None:
        weights += trained.weight_count * dtype.itemsize
        unpaged = trained.config.unpaged_tokens(settings.page_size, settings.draft_length or 0)
        weights += settings.batch_size * unpaged * costs.drafter_token * costs.compression.ratio

    def in_whole_pages(count: int) -> int:
        return (count + -count % settings.page_size) * tokens

    if settings.kv_tokens is not None:
        device = in_whole_pages(settings.kv_tokens)
    elif settings.device_kv_bytes is not None:
        device = settings.device_kv_bytes
    else:
        fitting = int(KV_SHARE * (free_bytes(devices) - weights) / tokens)
        device = in_whole_pages(steady(max(SMALLEST_POOL, fitting)))
    device = min(device, settings.batch_size * in_whole_pages(context))
    remedy = "use a smaller model, more devices, or a lower kv_tokens or device_kv_bytes"
    if dtype == jnp.float32:
        remedy = f"halve both with --dtype bfloat16, which rounds them, or {remedy}"
    require_memory(weights + device, devices, f"the weights and {device // tokens} tokens of KV", remedy)

    free = agree(host_room()) // min(devices, jax.local_device_count())
    if jax.default_backend() == "cpu":  # It is all one memory.
        free = max(0, free - weights - device)
    host = steady(int(HOST_SHARE * free))
    if settings.host_kv_bytes is not None:
        host = min(settings.host_kv_bytes, steady(free))
    return replace(costs, device=device, host=host)


def steady(amount: int) -> int:
    """Only its top three bits, so that drift in free memory rarely misses the compilation cache."""
    spare_bits = max(0, amount.bit_length() - 3)
    return amount >> spare_bits << spare_bits


def rounded_context(needed: int, most: int) -> int:
    """Rounded up, so that like runs share their programs."""
    step = 1 << max(0, needed.bit_length() - 5)
    return min(needed + -needed % step, most)


def plan_memory(
    settings: Settings, budget: MemoryBudget, context: int, drafts: int
) -> tuple[ResidentKV, Capacity]:
    """Room for every row's whole context if it fits. If not, requests stream, or queue for pages."""
    page_size, token_bytes = settings.page_size, budget.target_token + budget.drafter_token
    pages = budget.device // (page_size * token_bytes)
    if pages * page_size < 2:
        raise SpecjaxError(f"device_kv_bytes holds no page of KV; raise it well past {page_size * token_bytes}")
    capacity = Capacity(settings.batch_size, context, page_size, widest=context, drafts=drafts)
    everything = capacity.batch * capacity.pages_for(context)
    if settings.offload == "always" or (settings.offload == "auto" and pages < everything):
        return plan_streaming(settings, budget, capacity, drafts)
    pages = min(pages, everything)
    context, drafter_pages = min(context, pages * page_size), pages if budget.drafter_token else 0
    return ResidentKV(), replace(capacity, context=context, pages=pages, drafter_pages=drafter_pages)


def plan_streaming(
    settings: Settings, budget: MemoryBudget, capacity: Capacity, drafts: int
) -> tuple[StreamedKV, Capacity]:
    """As many rings as the budget holds, each with a whole context for the draft model."""
    page_size, whole = capacity.page_size, capacity.pages_for(capacity.context)
    target_page, drafter_page = page_size * budget.target_token, page_size * budget.drafter_token
    for chunk in chunk_sizes(settings):
        tail = chunk // 4 if settings.offload_tail is None else settings.offload_tail
        store = StreamedKV(chunk, tail, settings.full_restore)
        capacity = replace(capacity, widest=max(settings.prefill_chunk or chunk // 4, drafts + 1))
        ring = store.reservations(capacity, capacity.context)[0].pages
        if ring * target_page + whole * drafter_page <= budget.device:
            break
    else:
        # No whole context fits, so take the longest that does: past one ring if it can be.
        resident = budget.device // (target_page + drafter_page)
        whole = resident if resident <= ring else (budget.device - ring * target_page) // drafter_page
        capacity, ring = replace(capacity, context=whole * page_size), min(ring, whole)

    requests = min(capacity.batch, budget.device // (ring * target_page + whole * drafter_page))
    drafter_pages = requests * whole if drafter_page else 0
    pages = (budget.device - drafter_pages * drafter_page) // target_page
    pages = min(pages, capacity.batch * (ring if settings.offload == "always" else whole))
    host_chunks = min(
        min(capacity.batch, -(-pages // ring)) * store.reservations(capacity, capacity.context)[0].host_chunks,
        budget.host // (store.chunk * budget.target_token),
    )
    return store, replace(capacity, pages=pages, drafter_pages=drafter_pages, host_chunks=host_chunks)


def chunk_sizes(settings: Settings) -> list[int]:
    """To try in turn. A smaller chunk makes a smaller ring, but slower transfers and prefill."""
    step = 2 * settings.page_size
    if settings.offload_chunk is not None:
        return [settings.offload_chunk]
    return [-(-(StreamedKV.chunk >> halvings) // step) * step for halvings in range(4)]
