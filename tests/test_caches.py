"""The caches of compiled programs and of the CPU kernels, across processes."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from specjax_kernels import select_backend
from specjax_kernels.cache import BLOCK, Cache

# Compiles one program as an engine would, and prints how often the cache spared the compiler.
COMPILE = """
import jax, numpy as np
from specjax.engine.compilation import enable_compilation_cache

enable_compilation_cache()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
assert jax.jit(lambda x: 2 * x)(np.float32(3)).tolist() == 6
print(events.count("/jax/compilation_cache/cache_hits"))
"""


def python(cache, *arguments, **environment):
    environment = os.environ | {"SPECJAX_CACHE": str(cache)} | environment
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "compilation cache" not in done.stderr
    return done.stdout


def fill(path, size, age=0):
    """A sparse file, which takes no room."""
    path.parent.mkdir(exist_ok=True)
    path.touch()
    os.truncate(path, size)
    os.utime(path, (1e9 - age,) * 2)
    return path


@pytest.mark.thorough
def test_the_compile_cache_heals_after_a_full_disk_and_after_damage(tmp_path):
    full_disk = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (100, 100))"
    assert python(tmp_path, "-B", "-c", full_disk + COMPILE) == "0\n"
    assert python(tmp_path, "-c", COMPILE) == "0\n"
    (entry,) = (tmp_path / "xla").iterdir()
    entry.write_bytes(entry.read_bytes()[:-20] + bytes(20))
    assert [python(tmp_path, "-c", COMPILE) for _ in range(2)] == ["0\n", "1\n"]


def test_the_compile_cache_is_bounded_and_spares_other_files(tmp_path):
    old, new = (fill(tmp_path / "xla" / f"jit_step-{f'{age}' * 64}-cache", 1 << 30, age) for age in (2, 1))
    theirs = fill(tmp_path / "xla" / "my-cache", 3 << 30, age=3)
    python(tmp_path, "-c", COMPILE)
    assert [path.exists() for path in (old, new, theirs)] == [False, True, True]


@pytest.mark.thorough
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU platform")
def test_doctor_rebuilds_a_damaged_kernel_library_in_a_bounded_cache(tmp_path):
    select_backend("cpu")
    (built,) = Path(os.environ["SPECJAX_CACHE"], "kernels").glob("*.so")
    old = fill(tmp_path / "kernels" / f"kernels-{'0' * 16}.so", 64 << 20)
    theirs = fill(tmp_path / "kernels" / "kernels-mine.so", 64 << 20)
    damaged = Path(shutil.copy(built, tmp_path / "kernels"))
    os.truncate(damaged, built.stat().st_size // 2)
    compiler = tmp_path / "copying-compiler"
    compiler.write_text(f'#!/bin/sh\nfor output; do :; done\ncp {built} "$output"\n')
    compiler.chmod(0o755)
    doctor = (
        "from specjax.cli import main; from specjax.diagnostics import devices;"
        "devices.problem_size = lambda backend: (256, 1); main(['doctor', '--backend', 'cpu'])"
    )
    assert python(tmp_path, "-c", doctor, CXX=str(compiler)).count(" ok ") == 10
    assert (damaged.read_bytes(), old.exists(), theirs.exists()) == (built.read_bytes(), False, True)


def test_a_cache_evicts_what_was_used_longest_ago_and_what_a_killed_writer_left(tmp_path):
    cache = Cache(tmp_path, "[a-z]", 3 * BLOCK)
    for age, name in enumerate(["c", "b", "a", f".specjax-{'0' * 16}.partial", "notes"]):
        fill(tmp_path / name, 1, age)
    (tmp_path / "l").symlink_to("notes")
    (tmp_path / "f").mkdir()
    assert cache.read("a") == b"\0"
    cache.write("d", b"new")
    assert {path.name for path in tmp_path.iterdir()} == {"a", "c", "d", "f", "l", "notes"}
