"""Keeps compiled programs on disk, so that only the first run pays for them."""

import os

import jax
from jax.experimental.compilation_cache import compilation_cache

from specjax_kernels.host import cache_folder


def enable_compilation_cache() -> None:
    """Uses specjax's cache folder, unless the program has chosen one of its own."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    folder = cache_folder() / "xla"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:  # A read-only home only makes start-up slower.
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        compilation_cache.reset_cache()  # JAX looks for a cache once, at its first compilation.
