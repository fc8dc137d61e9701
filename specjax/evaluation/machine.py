"""Names the hardware and the software that a time was measured with."""

import importlib.metadata
import platform
import re
from pathlib import Path

import jax

from specjax_kernels.host import thread_count


def describe_machine() -> str:
    """Names the devices and the software versions. Times are added up only where this text is the same."""
    kind = jax.devices()[0].device_kind
    devices = processor() if kind == "cpu" else f"{jax.local_device_count()} x {kind}"
    return ", ".join([devices, f"specjax {importlib.metadata.version('specjax')}", f"jax {jax.__version__}"])


def processor() -> str:
    """Names the processor and its core count, since JAX calls every processor `cpu`."""
    listing = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else []
    return f"{thread_count()} cores of {names[0] if names else platform.machine()}"
