"""Several hosts run one program in lockstep, so whatever a host decides for itself must first be agreed."""

import contextlib
import contextvars
import ipaddress
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from specjax.utils.errors import SpecjaxError

JOIN_SECONDS = 300
VISIBLE_GPUS = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")


_is_alone = contextvars.ContextVar("is_alone", default=False)


def host_count() -> int:
    """Returns how many hosts run in lockstep with this thread."""
    return 1 if _is_alone.get() else jax.process_count()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Lets this thread use its own host's devices as if there were no other hosts."""
    before = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(before)


def agree(value: int) -> int:
    """Returns the least of all hosts' values, each from 0 to 2**63. Every host must call it."""
    if host_count() == 1:
        return value
    halves = multihost_utils.process_allgather(np.array([value], np.uint64).view(np.uint32))
    return int(np.ascontiguousarray(halves).view(np.uint64).min())


def first_hosts(text: str) -> str:
    """Returns the first host's text. Every host must call it."""
    if host_count() == 1:
        return text
    own = np.frombuffer(text.encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(own))))
    shared = multihost_utils.broadcast_one_to_all(np.resize(own, size).astype(np.int32)) if size else own[:0]
    return np.asarray(shared, np.uint8).tobytes().decode()


def join_hosts(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Starts jax.distributed. `auto` lets JAX find the others, as it can under Slurm, MPI or on a TPU pod."""
    if coordinator is None and num_processes is None and process_id is None:
        return
    # That service takes over SIGTERM for programs that poll it, so the process would never stop.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        if coordinator == "auto":
            join_cluster(num_processes, process_id)
            return
        host, _, port = (coordinator or "").rpartition(":")
        numbers = isinstance(num_processes, int) and isinstance(process_id, int)
        if not (host and port.isdecimal() and numbers and process_id in range(num_processes or 0)):
            raise ValueError("give coordinator=HOST:PORT, num_processes, and a process_id below that")
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if is_loopback(host) else None,  # JAX would listen everywhere.
            initialization_timeout=JOIN_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise SpecjaxError(f"cannot join the other hosts: {error}") from error


def join_cluster(num_processes: int | None, process_id: int | None) -> None:
    """Joins a cluster that JAX detects, and shares out each host's GPUs among its processes.

    Under Slurm and MPI, JAX alone would give each process one GPU, and leave a host's others idle.
    """
    before = {name: jax.config.read(name) for name in VISIBLE_GPUS}
    jax.distributed.initialize(None, num_processes, process_id, initialization_timeout=JOIN_SECONDS)
    if os.environ.get("JAX_LOCAL_DEVICE_IDS") or (share := gpu_share(os.environ)) is None:
        return
    for name, chosen in before.items():
        jax.config.update(name, share if chosen == "all" else chosen)


def gpu_share(environment: Mapping[str, str]) -> str | None:
    """Returns which of the visible GPUs are this process's own, in JAX's notation, or None if unknown."""
    if (place := place_on_host(environment)) is None:
        return None
    index, processes = place
    if processes == 1 or "SLURM_GPUS_PER_TASK" in environment:
        return "all"
    if listed := environment.get("CUDA_VISIBLE_DEVICES"):
        gpus = len(listed.split(","))
    elif not (gpus := len(list(Path("/dev").glob("nvidia[0-9]*")))):
        return None
    each = gpus // processes
    # With too few to share out, the launcher has already given each process its own.
    return ",".join(map(str, range(index * each, (index + 1) * each))) or "all"


def place_on_host(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """Returns this process's index among those of its host, and their number."""
    with contextlib.suppress(KeyError):
        return int(environment["OMPI_COMM_WORLD_LOCAL_RANK"]), int(environment["OMPI_COMM_WORLD_LOCAL_SIZE"])
    with contextlib.suppress(KeyError, IndexError):
        # "2(x3),1" is three hosts of two processes, and then a host of one.
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
        by_host = [int(processes) for processes, hosts in runs for _ in range(int(hosts or 1))]
        return int(environment["SLURM_LOCALID"]), by_host[int(environment["SLURM_NODEID"])]
    return None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
