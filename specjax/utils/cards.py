"""Finds the NVIDIA card that JAX is about to use. It asks the driver's own tool, so that JAX does not start."""

import csv
import importlib.metadata
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

QUERY = "index", "uuid", "name", "driver_version", "memory.total", "memory.free", "mig.mode.current"
SECONDS = 20  # A driver that is not kept loaded takes several to start.
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
# Whoever sets one of these has decided how JAX takes the card. JAX refuses the first two together.
MEMORY_VARIABLES = (
    FRACTION,
    "XLA_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_COLLECTIVE_MEM_SIZE_MB",
    "TF_FORCE_UNIFIED_MEMORY",
    "JAX_PJRT_CLIENT_CREATE_OPTIONS",
)
OUTSIDE = 3 << 30


class Card(NamedTuple):
    name: str
    driver: str
    total: int | None  # bytes; None if the tool cannot tell what JAX will find
    free: int | None


def is_memory_open(environment: Mapping[str, str]) -> bool:
    """Whether nobody has yet said how much of a card JAX takes."""
    flags = environment.get("XLA_FLAGS", "")
    return not any(map(environment.get, MEMORY_VARIABLES)) and "xla_gpu_memory_fraction" not in flags


def outside_jax(total: int) -> int:
    """Returns the bytes of a card to leave for CUDA's context, its libraries, its graphs and NCCL."""
    return min(OUTSIDE, total // 5)


def has_cuda_plugin() -> bool:
    return any("cuda" in each.name for each in importlib.metadata.entry_points(group="jax_plugins"))


def first_card(environment: Mapping[str, str]) -> Card | None:
    """Returns JAX's first device, or None if that will not be an NVIDIA card."""
    platforms = environment.get("JAX_PLATFORMS") or environment.get("JAX_PLATFORM_NAME") or "cuda"
    if platforms.split(",")[0] not in ("cuda", "gpu") or not has_cuda_plugin() or not (listed := list_cards()):
        return None
    visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(each[0] for each in listed)).split(",")
    among_them = environment.get("JAX_LOCAL_DEVICE_IDS") or environment.get("JAX_CUDA_VISIBLE_DEVICES") or "0"
    place = int(first) if (first := among_them.split(",")[0].strip()).isdecimal() else 0
    wanted = visible[place].strip() if place < len(visible) else ""
    is_uuid = wanted.startswith("GPU-")
    found = [each for each in listed if (each[1].startswith(wanted) if is_uuid else each[0] == wanted)]
    if wanted.startswith("MIG-"):
        return Card(wanted, listed[0][3], None, None)
    if not found:
        return None
    _, _, name, driver, total, free, partitioned = found[0]
    # CUDA numbers unlike cards by their speed, and the tool by their bus.
    is_known = (
        is_uuid
        or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or all(each[2] == name for each in listed)
    )
    if is_known and partitioned != "Enabled" and total.isdecimal() and free.isdecimal():
        return Card(name, driver, int(total) << 20, int(free) << 20)
    return Card(name, driver, None, None)


def list_cards() -> list[list[str]]:
    """Returns the fields of `QUERY` for each card."""
    command = ["nvidia-smi", f"--query-gpu={','.join(QUERY)}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=True, timeout=SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return [
        row for row in csv.reader(done.stdout.splitlines(), skipinitialspace=True) if len(row) == len(QUERY)
    ]
