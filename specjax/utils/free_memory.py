"""How much memory is left, so that a model too large is refused before the system kills the process."""

import ctypes
import functools
import os
import platform
import resource
import time
from pathlib import Path

import jax
import numpy as np
import psutil

from specjax.utils.cards import first_card, is_memory_open, outside_jax
from specjax.utils.errors import SpecjaxError
from specjax.utils.hosts import agree

# (limit, usage, statistics, the statistics that count reclaimable file pages), for cgroups v2 and v1.
CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", ("active_file", "inactive_file")),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        ("total_active_file", "total_inactive_file"),
    ),
)
PINNED_LIMIT, DEFAULT_PINNED_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64
PINNED_AT_ONCE, DEFAULT_PINNED_AT_ONCE_GIB = "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE", 16
STAGING = 4 << 30  # of the pinned memory, through which XLA also copies arrays to the device


def container_room(root: Path = Path("/sys/fs/cgroup")) -> int | None:
    for limit, usage, statistics, reclaimable in CGROUP_FILES:
        try:
            counters = dict(line.split() for line in (root / statistics).read_text().splitlines())
            used = int((root / usage).read_text()) - sum(int(counters.get(name, 0)) for name in reclaimable)
            return int((root / limit).read_text()) - used
        except (OSError, ValueError):  # Not this version of cgroups, or a limit of "max".
            continue
    return None


def host_room() -> int:
    rooms = [psutil.virtual_memory().available, container_room()]
    address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_limit != resource.RLIM_INFINITY:
        rooms.append(address_limit - psutil.Process().memory_info().vms)
    return max(0, min(room for room in rooms if room is not None))


def pinned_room() -> int:
    """Returns the bytes of pinned host memory that XLA will give to one GPU's arrays."""
    at_once = os.environ.get(PINNED_AT_ONCE, "").lower() in ("1", "true")
    try:
        limit = max(0, int(os.environ[PINNED_LIMIT])) << 30
    except (KeyError, ValueError):  # XLA too ignores what is no whole number.
        limit = (DEFAULT_PINNED_AT_ONCE_GIB if at_once else DEFAULT_PINNED_GIB) << 30
    return limit - min(STAGING, limit // 2)


@functools.cache
def usable(limit: int) -> int:
    """Cuts an allocator's limit to what CUDA can spare. By default, jax 0.12's may grow to the whole card."""
    card = first_card(os.environ) if is_memory_open(os.environ) else None
    return min(limit, card.total - outside_jax(card.total)) if card and card.total else limit


def free_bytes(devices: int = 1) -> int:
    """Returns the free bytes that each of this many devices can count on."""
    chosen = jax.default_device.value if devices == 1 else None
    local = [chosen] if isinstance(chosen, jax.Device) else jax.local_devices()[:devices]
    stats = [device.memory_stats() or {} for device in local]
    if "bytes_limit" in stats[0]:
        return agree(min(usable(each["bytes_limit"]) - each["bytes_in_use"] for each in stats))
    return agree(host_room() // len(local))


def link_speed(size: int = 64 << 20) -> float:
    """Measures the bytes a second that go from pinned host memory to a device."""
    device = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], "one"), jax.P())
    pinned, times = jax.device_put(np.ones(size, np.uint8), device.with_memory_kind("pinned_host")), []
    for _ in range(4):
        start = time.perf_counter()
        jax.device_put(pinned, device).block_until_ready()
        times.append(time.perf_counter() - start)
    return size / min(times)


def reuse_freed_memory() -> None:
    """Makes glibc's allocator keep freed memory for reuse. Call it before JAX starts its threads.

    It does nothing with any other C library.

    A CPU program's temporaries are allocated at each call. glibc would map large ones afresh, and faulting
    their pages in can take as long as the arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for parameter, value in ((arena_max, 1), (mmap_max, 0), (trim_threshold, -1)):
            ctypes.CDLL(None).mallopt(parameter, value)


def require_memory(
    needed: int, devices: int, what: str, remedy: str = "use a smaller model or bfloat16"
) -> None:
    if needed > (free := free_bytes(devices)):
        where = " on each device" if devices > 1 else ""
        sizes = f"{needed / 1e9:.2f} GB needed, {free / 1e9:.2f} GB free{where}"
        raise SpecjaxError(f"not enough memory for {what}: {sizes}; {remedy}")
