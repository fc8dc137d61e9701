import dataclasses
import functools
import gc
import itertools
import json
import os
from pathlib import Path

import hypothesis
import jax
import pytest

import specjax
from specjax.cli import main
from specjax.engine.compilation import enable_compilation_cache
from tests import tiny_chat
from tests.tiny import write_checkpoint
from tests.tiny_drafters import write_drafter

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
# In 64-bit mode an index is int64 until it is stored, which strict promotion would refuse.
jax.config.update("jax_numpy_dtype_promotion", "standard" if jax.enable_x64.value else "strict")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Every run builds the kernels afresh, and tests share each other's compiled programs."""
    own = tmp_path_factory.getbasetemp()
    os.environ["SPECJAX_CACHE"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")
    enable_compilation_cache()


@pytest.fixture(scope="module", autouse=True)
def unload_programs():
    """Each compiled program holds many memory mappings, and a process crashes at Linux's limit of 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """`tiny_folder(**config)` is a checkpoint that several tests share, so none may change it."""
    root, names, folders = tmp_path_factory.mktemp("models"), itertools.count(), {}

    def folder(**config):
        key = repr(sorted(config.items()))
        if key not in folders:
            folders[key] = write_checkpoint(root / str(next(names)), **config)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def chat_folder(tiny_folder, tmp_path_factory):
    """Like `tiny_folder`, with a tokenizer that grammars can use."""

    @functools.cache
    def folder(**config):
        return tiny_chat.with_chat_tokenizer(
            tiny_folder(**tiny_chat.CONFIG | config), tmp_path_factory.mktemp("chat")
        )

    return folder


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    load = functools.cache(specjax.load_model)
    return lambda backend="auto", **config: load(tiny_folder(**config), dtype="float32", backend=backend)


@pytest.fixture(scope="session")
def tiny_drafter(tiny_folder, tmp_path_factory):
    """`tiny_drafter(method, config)` is a random drafter for `tiny_folder(**config)`."""
    return lambda method, config=None, **options: write_drafter(
        tmp_path_factory.mktemp(method), method, tiny_folder(**config or {}), **options
    )


@dataclasses.dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Outcome(stopped.value.code or 0, *capsys.readouterr())

    return call


@pytest.fixture
def compilations():
    """A list that grows whenever JAX lowers a program, whether or not a cache then spares the compiler."""
    events = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
