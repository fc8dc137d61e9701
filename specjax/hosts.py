"""Several hosts run one program in lockstep, so whatever a host decides for itself must first be agreed."""

import ipaddress

import jax
import numpy as np
from jax.experimental import multihost_utils

from specjax.errors import SpecjaxError

JOIN_SECONDS = 300


def agree(value: int) -> int:
    """The least of all hosts' values, each from 0 to 2**63. Every host must call it."""
    if jax.process_count() == 1:
        return value
    halves = multihost_utils.process_allgather(np.array([value], np.uint64).view(np.uint32))
    return int(np.ascontiguousarray(halves).view(np.uint64).min())


def first_hosts(text: str) -> str:
    """The first host's text. Every host must call it."""
    if jax.process_count() == 1:
        return text
    own = np.frombuffer(text.encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(own))))
    shared = multihost_utils.broadcast_one_to_all(np.resize(own, size).astype(np.int32)) if size else own[:0]
    return np.asarray(shared, np.uint8).tobytes().decode()


def join_hosts(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Starts jax.distributed. `auto` lets JAX find the others, as it can under Slurm, MPI or on a TPU pod."""
    if coordinator is None and num_processes is None and process_id is None:
        return
    try:
        if coordinator == "auto":
            jax.distributed.initialize(initialization_timeout=JOIN_SECONDS)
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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
