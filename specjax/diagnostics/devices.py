"""Gathers the facts about this machine that `specjax doctor` shows."""

import dataclasses
import importlib.metadata

import jax

from specjax.diagnostics.kernels import TOKEN_BYTES, Check, check_kernels, copy_bandwidth
from specjax.models.load import parse_backend
from specjax.utils.free_memory import free_bytes
from specjax_kernels import BACKENDS, Backend


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str]
    devices: list[str]
    free_bytes: int
    backends: dict[str, str]  # "available", or why not
    backend: str
    context: int
    copy_gigabytes_per_second: float
    checks: list[Check]


def availability(name: str) -> str:
    try:
        BACKENDS[name]()
    except ValueError as error:
        return str(error)
    return "available"


def problem_size(backend: Backend) -> tuple[int, int]:
    """Returns a context and a number of layers whose KV overflows the last-level cache, unless interpreted."""
    if backend.name.endswith("interpreted"):
        return 256, 1
    return 4096 if jax.default_backend() == "cpu" else 32768, 16


def diagnose(backend_name: str = "auto") -> Diagnosis:
    backend = parse_backend(backend_name)
    context, layers = problem_size(backend)
    return Diagnosis(
        versions={name: importlib.metadata.version(name) for name in ("jax", "jaxlib")},
        devices=[device.device_kind for device in jax.devices()],
        free_bytes=free_bytes(),
        backends={name: availability(name) for name in BACKENDS},
        backend=backend.name,
        context=context,
        copy_gigabytes_per_second=copy_bandwidth(context * layers * TOKEN_BYTES),
        checks=list(check_kernels(backend, context, layers)),
    )
