"""What the command sets for XLA, beside a script that stands in for nvidia-smi."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from specjax.cli import environment
from specjax.cli.environment import defaults
from specjax.diagnostics import graphs
from specjax.diagnostics.devices import Diagnosis
from specjax.diagnostics.zero_copy import try_zero_copy
from specjax.engine.plan import reads_in_place
from specjax.engine.settings import Settings
from specjax.utils import cards, free_memory
from specjax.utils.cards import FRACTION, MEMORY_VARIABLES
from specjax.utils.errors import SpecjaxError
from specjax.utils.free_memory import PINNED_AT_ONCE, PINNED_LIMIT
from specjax_kernels import Backend

IDLE = "0, GPU-aa11, NVIDIA H100, 580.65, 81559, 80990, Disabled"
BUSY = "1, GPU-bb22, NVIDIA H100, 580.65, 81559, 40000, Disabled"
SMALL = "1, GPU-cc33, NVIDIA GeForce RTX 4090, 580.65, 24564, 24090, [N/A]"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(*lines)` has the CUDA plugin, 64 GiB of free memory, and the cards that these lines list."""
    own = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SPECJAX_CACHE": str(tmp_path / "cache")}
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(cards, "has_cuda_plugin", lambda: True)
    monkeypatch.setattr(environment, "host_room", lambda: 64 << 30)

    def install(*lines, status=0):
        (tmp_path / "nvidia-smi").write_text(
            "\n".join(["#!/bin/sh", "cat <<END", *lines, "END", f"exit {status}"])
        )
        (tmp_path / "nvidia-smi").chmod(0o755)

    install(IDLE)
    return install


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """`trial(script)` runs the doctor's trial of CUDA graphs, with a shell script in the place of Python."""

    def run(script, **variables):
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "python").chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
        return graphs.try_flags(cards.first_card({}), variables)

    return run


@pytest.mark.parametrize(
    ("lines", "variables", "fraction"),
    [
        ([IDLE, BUSY], {}, "0.94"),
        ([IDLE, BUSY], {"CUDA_VISIBLE_DEVICES": "1,0"}, "0.45"),
        ([IDLE, BUSY], {"CUDA_VISIBLE_DEVICES": "GPU-bb"}, "0.45"),
        ([IDLE, BUSY], {"JAX_LOCAL_DEVICE_IDS": "1"}, "0.45"),
        ([IDLE, BUSY], {"CUDA_VISIBLE_DEVICES": "1,0", "JAX_CUDA_VISIBLE_DEVICES": "1"}, "0.94"),
        ([IDLE, SMALL], {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, "0.85"),
        ([IDLE.replace("80990", "100")], {}, "0.01"),
        # The tool's figures may not be those of the device that JAX gets.
        ([IDLE, SMALL], {}, None),
        ([IDLE.replace("Disabled", "Enabled")], {}, None),
        ([IDLE], {"CUDA_VISIBLE_DEVICES": "MIG-1234"}, None),
        ([IDLE.replace("80990", "[N/A]")], {}, None),
    ],
)
def test_the_fraction_is_what_the_card_has_free(machine, lines, variables, fraction):
    machine(*lines)
    assert defaults(variables, decodes=True).get(FRACTION) == fraction


def test_the_users_own_memory_settings_stand(machine):
    for own in [
        *({name: "0"} for name in MEMORY_VARIABLES),
        {"XLA_FLAGS": "--xla_gpu_memory_fraction_policy=1"},
    ]:
        assert defaults(own, decodes=True) == {}


def test_the_library_leaves_cuda_its_room_under_an_allocator_with_no_limit(machine, monkeypatch):
    def free(limit, **variables):
        device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": limit << 20, "bytes_in_use": 1 << 20})
        with monkeypatch.context() as patch:
            patch.setattr(jax, "local_devices", lambda: [device])
            patch.setattr(os, "environ", {"PATH": os.environ["PATH"]} | variables)
            patch.setattr(free_memory, "usable", free_memory.usable.__wrapped__)
            return free_memory.free_bytes() >> 20

    assert (free(81_000), free(60_000), free(81_000, **{FRACTION: "1"})) == (81_558 - 3072, 59_999, 80_999)


def test_nothing_is_set_unless_jax_will_use_a_card(machine, trial, monkeypatch):
    monkeypatch.setattr(environment, "host_room", lambda: 500 << 30)
    trial("exit 0")
    assert set(defaults({"JAX_PLATFORMS": "cuda,cpu"}, decodes=True)) == {FRACTION, PINNED_LIMIT, "XLA_FLAGS"}
    for hidden in ({"JAX_PLATFORMS": "cpu"}, {"JAX_PLATFORMS": "tpu,cuda"}, {"CUDA_VISIBLE_DEVICES": ""}):
        assert defaults(hidden, decodes=True) == {}
    for lines, status in (([IDLE], 9), (["No devices were found"], 0)):
        machine(*lines, status=status)
        assert defaults({}, decodes=True) == {}
    machine(IDLE)
    monkeypatch.setattr(cards, "has_cuda_plugin", lambda: False)
    assert defaults({}, decodes=True) == {}


def test_the_limit_on_pinned_memory_is_only_ever_raised(machine, monkeypatch):
    assert PINNED_LIMIT not in defaults({}, decodes=True)
    monkeypatch.setattr(environment, "host_room", lambda: 500 << 30)
    assert defaults({}, decodes=True)[PINNED_LIMIT] == "368"
    for own in ({PINNED_LIMIT: "32"}, {PINNED_AT_ONCE: "true"}):
        assert PINNED_LIMIT not in defaults(own, decodes=True)


def test_loops_enter_graphs_only_after_a_trial_on_this_card_and_driver(machine, trial):
    def flags(own="", decodes=True):
        return defaults({"XLA_FLAGS": own}, decodes).get("XLA_FLAGS")

    assert flags() is None
    assert (
        trial(
            'test "$XLA_FLAGS" = "--xla_dump_to=x ' + " ".join(graphs.FLAGS) + '"', XLA_FLAGS="--xla_dump_to=x"
        )
        == "on"
    )
    assert flags("--xla_dump_to=x").split() == ["--xla_dump_to=x", *graphs.FLAGS]
    assert flags(decodes=False) is None
    for own in ("--xla_gpu_enable_command_buffer=", "--xla_gpu_graph_min_graph_size=9", "flags.txt"):
        assert flags(own) is None and trial("exit 1", XLA_FLAGS=own) == "left to your XLA_FLAGS"
    machine(IDLE.replace("580.65", "590.1"))
    assert flags() is None
    machine(IDLE)
    assert trial("echo Check failed >&2; exit 134", XLA_FLAGS=flags()).endswith("status 134: Check failed")
    assert flags() is None


def test_the_doctor_runs_the_trial_and_a_failure_is_no_wrong_kernel(machine, trial, cli, monkeypatch):
    trial("exit 3")
    monkeypatch.setattr(os, "environ", {name: os.environ[name] for name in ("PATH", "SPECJAX_CACHE")})
    found = Diagnosis({"jax": "0"}, ["H100"], 0, {}, "gpu", 256, 1.0, [])
    monkeypatch.setattr(sys.modules["specjax.cli.doctor"], "diagnose", lambda _: found)
    as_text, as_json = cli("doctor"), cli("doctor", "--json")
    assert as_text.status == 0 and "CUDA graphs: off, since the trial ended with status 3" in as_text.out
    assert "host memory: off, since the trial ended with status 3" in as_text.out
    assert [as_json.rows[0][key][:3] for key in ("loops_in_graphs", "zero_copy")] == ["off"] * 2


def test_zero_copy_is_chosen_only_after_its_own_trial_on_this_card_and_driver(machine, trial, monkeypatch):
    def chosen(**settings):
        return reads_in_place(Settings(**settings))

    def tried(script):
        trial(script)
        return try_zero_copy(cards.first_card({}), {})

    monkeypatch.setattr(os, "environ", {name: os.environ[name] for name in ("PATH", "SPECJAX_CACHE")})
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert trial("exit 0") == "on" and not chosen() and chosen(zero_copy="always")
    assert tried("echo 50 GB/s") == "on: 50 GB/s" and chosen()
    assert not (chosen(zero_copy="never") or chosen(full_restore=True) or chosen(backend="reference"))
    with pytest.raises(SpecjaxError, match="needs the gpu backend"):
        chosen(zero_copy="always", backend="reference")
    with monkeypatch.context() as patch:
        patch.setattr(jax, "process_count", lambda: 2)
        assert not chosen()
    machine(IDLE.replace("580.65", "590.1"))
    assert not chosen()
    machine(IDLE)
    assert tried("echo illegal address >&2; exit 134").endswith("134: illegal address") and not chosen()


def test_the_command_sets_them_before_it_runs(machine, cli, monkeypatch):
    own = {name: os.environ[name] for name in ("PATH", "SPECJAX_CACHE")}
    monkeypatch.setattr(os, "environ", own)
    assert cli("--version").status == 0 and FRACTION not in own
    assert cli("generate").status == 2 and own[FRACTION] == "0.94"


@pytest.mark.thorough
def test_importing_sets_nothing_and_leaves_time_to_set_flags_that_xla_knows(tmp_path):
    program = f"""
import os, jax
before = dict(os.environ)
import specjax.cli
assert os.environ == before and not jax._src.xla_bridge.backends_are_initialized()
os.environ["XLA_FLAGS"] = specjax.diagnostics.graphs.with_flags("--xla_dump_to={tmp_path}")
jax.jit(abs)(1)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    (options,) = (each.read_text() for each in tmp_path.glob("*abs*.debug_options"))
    assert "buffer: WHILE" in options and "buffer: FUSION" in options


@pytest.mark.thorough
def test_the_trial_notices_a_loop_that_misses_a_turn(monkeypatch):
    assert max(graphs.errors(Backend())) < graphs.TOLERANCE / 4
    loop = jax.lax.fori_loop
    wrong = type("lax", (), {"fori_loop": lambda start, stop, *rest: loop(start, stop.clip(max=4), *rest)})
    monkeypatch.setattr(graphs, "lax", wrong)
    assert max(graphs.errors(Backend())) > 10 * graphs.TOLERANCE
