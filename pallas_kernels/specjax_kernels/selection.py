"""Chooses a backend by name or by platform."""

import functools
import logging
from collections.abc import Callable

import jax

from specjax_kernels.cpu import CpuBackend, build
from specjax_kernels.pages import PAGE_SIZE
from specjax_kernels.reference import Backend


class UnavailableError(ValueError):
    """A backend cannot run here, or not this model."""


def device_of(platform: str) -> jax.Device:
    if jax.default_backend() != platform:
        raise UnavailableError(f"JAX is running on a {jax.default_backend()}")
    return jax.local_devices()[0]


def cpu() -> Backend:
    device_of("cpu")
    try:
        return CpuBackend(*build.register())
    except build.BuildError as error:
        raise UnavailableError(str(error)) from error


# Pallas is imported only when needed, as it takes a while.
def gpu(interpret: bool = False) -> Backend:
    from specjax_kernels.gpu import GpuBackend

    if interpret:
        return GpuBackend(cores=16, interpret=True)
    device = device_of("gpu")
    if "cuda" not in device.client.platform_version or float(device.compute_capability) < 8:
        raise UnavailableError(f"{device.device_kind} is not an NVIDIA GPU of the Ampere generation or later")
    return GpuBackend(
        cores=device.core_count, roomy=device.compute_capability in ("8.0", "9.0", "10.0", "10.3")
    )


def tpu(interpret: bool = False) -> Backend:
    from specjax_kernels.tpu import TpuBackend

    if interpret:
        device_of("cpu")
        return TpuBackend(cores=2, interpret=True)
    return TpuBackend(cores=device_of("tpu").num_cores)


BACKENDS: dict[str, Callable[[], Backend]] = {
    "reference": Backend,
    "cpu": cpu,
    "gpu": gpu,
    "tpu": tpu,
    "gpu-interpreted": functools.partial(gpu, interpret=True),
    "tpu-interpreted": functools.partial(tpu, interpret=True),
}


@functools.cache
def select_backend(name: str = "auto", head_dims: tuple[int, ...] = (), page_size: int = PAGE_SIZE) -> Backend:
    """Returns a backend for models with these head sizes.

    If it cannot serve them, `auto` logs a warning and gives the reference kernels. Any other name raises.
    """
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose from auto, {', '.join(BACKENDS)}")
    wanted = jax.default_backend() if name == "auto" else name
    try:
        backend = BACKENDS.get(wanted, Backend)()
        for head_dim in head_dims:
            if reason := backend.unsupported(head_dim, page_size):
                raise UnavailableError(reason)
    except UnavailableError as error:
        if name != "auto":
            raise UnavailableError(f"the {name} kernels are not available: {error}") from error
        warn_once(f"Using the slower XLA reference kernels: {error}.")
        return Backend()
    return backend


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)
