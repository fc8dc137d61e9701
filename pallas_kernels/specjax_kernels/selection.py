"""Chooses a backend by name or by platform."""

import functools
import logging

import jax

from specjax_kernels.cpu import CpuBackend, build
from specjax_kernels.reference import Backend

BACKENDS = ("auto", "reference", "cpu")


@functools.cache
def select_backend(name: str = "auto") -> Backend:
    """A named backend, or ValueError. Only `auto` falls back, and it says so once."""
    platform = jax.default_backend()
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose one of {', '.join(BACKENDS)}")
    if name == "reference" or (name == "auto" and platform != "cpu"):
        return Backend()
    if platform != "cpu":
        raise ValueError(f"the cpu backend cannot run on a {platform}; set JAX_PLATFORMS=cpu")
    try:
        build.register()
    except build.BuildError as error:
        if name == "cpu":
            raise ValueError(f"the CPU kernels are not available: {error}") from error
        logging.getLogger(__name__).warning("Using the slower XLA reference kernels: %s.", error)
        return Backend()
    return CpuBackend()
