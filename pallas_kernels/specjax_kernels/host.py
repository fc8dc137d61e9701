"""What this machine offers a process: a cache folder and some cores."""

import math
import os
from pathlib import Path

import psutil


def cache_folder() -> Path:
    if chosen := os.environ.get("SPECJAX_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specjax"


def thread_count() -> int:
    """SPECJAX_THREADS, or else the physical cores that affinity and a container's quota allow."""
    if chosen := os.environ.get("SPECJAX_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
            raise ValueError(f"SPECJAX_THREADS must be a whole number from 1 to 1024, not {chosen!r}")
        return int(chosen)
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # No container, or a quota of "max".
        pass
    return min(limits)
