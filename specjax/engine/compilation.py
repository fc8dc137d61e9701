"""Keeps compiled programs on disk, so that only the first run pays for them."""

import contextlib
import os
from pathlib import Path

import jax
from jax._src import compilation_cache

from specjax_kernels.cache import Cache, checksum
from specjax_kernels.host import cache_folder

MOST_BYTES = 2 << 30
# JAX's key is a function's name and a hash. JAX's own store, which specjax 0.1.0 used, ends it in "-cache".
ENTRY = r".+-[0-9a-f]{64}(\.program|-cache)"


class ProgramStore:
    """Stores compiled programs with checksums.

    It replaces JAX's own store, which writes in place and never replaces a damaged entry.
    """

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._path = folder  # JAX logs it.
        self._cache = Cache(folder, ENTRY, most_bytes)

    def get(self, key: str) -> bytes | None:
        expected, _, program = self._cache.read(f"{key}.program").partition(b"\n")
        return program if expected == checksum(program).encode() else None

    def put(self, key: str, program: bytes) -> None:
        entry = checksum(program).encode() + b"\n" + program
        if len(entry) <= self._cache.most_bytes:
            with contextlib.suppress(OSError):  # A full disk only makes the next start slower.
                self._cache.write(f"{key}.program", entry)


def enable_compilation_cache() -> None:
    """Uses specjax's cache folder, unless the program has chosen one of its own."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    folder = cache_folder() / "xla"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:  # A read-only home only makes start-up slower.
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        # XLA would keep a GPU's autotuning results there too, unchecked and without a bound.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    chosen = jax.config.jax_compilation_cache_max_size  # type: ignore[attr-defined]
    compilation_cache.reset_cache()  # JAX looks for a cache once, at its first compilation.
    # JAX has no public way to supply a store.
    compilation_cache._cache = ProgramStore(folder, chosen if chosen >= 0 else MOST_BYTES)  # type: ignore[assignment]
