"""Compiles the C++ kernels for this processor on first use, into the user's cache."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import filelock
import jax
import jaxlib

from specjax_kernels.cache import Cache, checksum
from specjax_kernels.host import cache_folder, thread_count

SOURCES = Path(__file__).parent
HANDLERS = [
    f"specjax_{name}"
    for name in (
        "allocate",
        "zeros",
        "linear",
        "experts",
        "take",
        "quantize",
        "write",
        "attention",
        "scores",
        "top",
    )
]
MOST_BYTES = 64 << 20
# A library's name holds a key for what it was built from and, except in specjax 0.1.0, its own checksum.
LIBRARY = r"kernels(-[0-9a-f]{16}){1,2}\.so"


class BuildError(RuntimeError):
    """The kernels cannot be built on this machine."""


def find_compiler() -> list[str]:
    candidates = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    names = ", ".join(command[0] for command in candidates)
    raise BuildError(f"no C++ compiler was found (tried {names}); install one or set CXX")


def compiler_flags() -> list[str]:
    native = "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
    return [
        "-std=c++17",
        "-O2",
        native,
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        "-fvisibility-inlines-hidden",
        "-DNDEBUG",
        "-shared",
        "-fPIC",
        "-pthread",
        "-w",
    ]


def processor_features() -> str:
    """What `-march=native` builds for. Machines with different processors may share one cache folder."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())


def library_key() -> str:
    sources = sorted(path for path in SOURCES.iterdir() if path.suffix in (".h", ".cc"))
    parts = [jaxlib.__version__, platform.machine(), *platform.libc_ver(), processor_features()]
    parts += [*compiler_flags(), *(path.read_text() for path in sources)]
    return f"kernels-{checksum(repr(parts).encode())}"


def find_intact(cache: Cache, key: str) -> Path | None:
    """Finds a cached library that matches its checksum, since loading a damaged one would kill the process."""
    paths = cache.folder.glob(f"{key}-*.so")
    return next((path for path in paths if path.stem == f"{key}-{checksum(cache.read(path.name))}"), None)


def compile_library(compiler: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / "kernels.so"
        arguments = [*compiler_flags(), "-I", jax.ffi.include_dir(), SOURCES / "handlers.cc", "-o", built]
        result = subprocess.run([*compiler, *map(str, arguments)], capture_output=True, text=True, check=False)
        if result.returncode:
            cause = next((line for line in result.stderr.splitlines() if "error" in line), "no message")
            raise BuildError(f"{compiler[0]} failed ({cause.strip()}); set CXX to a C++17 compiler")
        return built.read_bytes()


def build(folder: Path) -> Path:
    """Returns the library, compiling it unless some process already has."""
    cache, key = Cache(folder, LIBRARY, MOST_BYTES), library_key()
    if library := find_intact(cache, key):
        return library
    compiler = find_compiler()
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".specjax.lock"):
        if library := find_intact(cache, key):
            return library
        code = compile_library(compiler)
        return cache.write(f"{key}-{checksum(code)}.so", code)


@functools.cache
def register() -> tuple[int, int]:
    """Builds and loads the kernels, and tells XLA their names. It returns a strip's columns and streams."""
    try:
        library = ctypes.CDLL(str(build(cache_folder() / "kernels")))
    except OSError as error:
        raise BuildError(f"{error}; clear that folder, or set SPECJAX_CACHE to a writable one") from error
    library.specjax_start(thread_count())
    for name in HANDLERS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library.specjax_strip(), library.specjax_streams()
