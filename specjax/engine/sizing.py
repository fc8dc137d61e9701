"""Sizes the KV pool to the memory that the weights leave."""

from collections.abc import Sequence

from specjax.engine.source import Source
from specjax.kv.paged import Capacity, bytes_per_token
from specjax.memory import free_bytes, require_memory
from specjax.models.load import parse_dtype, weight_bytes
from specjax.models.split import Split, make_mesh
from specjax.settings import Settings

KV_SHARE = 0.8  # of what the weights leave; the rest is for activations and the compiler
SMALLEST_POOL = 1024  # tokens


def plan_capacity(settings: Settings, sources: Sequence[Source], context: int) -> Capacity:
    """Pages for every row's whole context if they fit. If not, requests queue for pages as for rows."""
    page_size, dtype = settings.page_size, parse_dtype(settings.dtype)
    devices = settings.tensor_parallel
    splits = {source: Split(source.config, make_mesh(devices)) for source in sources}
    weights = sum(
        weight_bytes(split, dtype) for source, split in splits.items() if not source.is_loaded(settings)
    )
    token_bytes = sum(bytes_per_token(splits[source], dtype) for source in sources)
    tokens = settings.kv_tokens
    if tokens is None:
        tokens = settings.batch_size * -(-context // page_size) * page_size
        fitting = max(SMALLEST_POOL, int(KV_SHARE * (free_bytes(devices) - weights) / token_bytes))
        if fitting < tokens:
            # Only its top three bits, so that drift in free memory rarely misses the compilation cache.
            spare_bits = fitting.bit_length() - 3
            tokens = fitting >> spare_bits << spare_bits
    require_memory(
        weights + tokens * token_bytes,
        devices,
        f"the weights and {tokens} tokens of KV",
        remedy="use a smaller model, bfloat16, more devices or a lower kv_tokens",
    )
    pages = -(-tokens // page_size)
    return Capacity(settings.batch_size, min(context, pages * page_size), pages, page_size)
