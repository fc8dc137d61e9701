"""The accelerator report's file, waves, script and plans. `make accelerator-check` runs all its parts."""

import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from scripts import accelerator_report
from scripts.accelerators import rounds
from scripts.accelerators.cells import Cell, plan_cell
from scripts.accelerators.jobs import DoesNotFit, Job, run_wave, unprepared
from scripts.accelerators.methods import ACCEPTANCE, METHODS
from scripts.accelerators.parts import PARTS, jobs_by_part
from scripts.accelerators.scripted import Scripted
from scripts.accelerators.sizes import FULL, SMALL, Batch
from scripts.accelerators.stored import Report, read_report
from scripts.accelerators.summary import summarize
from specjax.core.state import Proposal
from specjax.engine import sizing
from specjax.engine.presets import PRESETS
from specjax.utils import free_memory
from specjax_kernels import Backend
from specjax_kernels.gpu import GpuBackend

H100 = 80 * 10**9  # the bytes that JAX gets
VERSION_2 = {
    "version": 2,
    "models": ["SmolLM2-360M", "SmolLM2-135M"],
    "doctor": {"devices": ["cpu"], "versions": {"jax": "0.10.2"}, "checks": []},
    "link_gigabytes_per_second": 3.5,
    "attention": [{"context": 512, "queries": 1, "specjax_microseconds": 123.0}],
    "rounds": [{"method": "ngram", "batch": 1, "context": 1024, "milliseconds": 45.6}],
    "seconds": 7.0,
}


@pytest.fixture
def report(tmp_path, monkeypatch):
    """`report.run()` is the command as on a card, with `report.measures` as the rows of its one part."""
    own = SimpleNamespace(path=tmp_path / "report.json", measures={}, calls=[])

    def job(name):
        return unprepared("other", {"name": name}, lambda: own.calls.append(name) or own.measures[name](), 10)

    for name, value in {
        "jobs_by_part": lambda *_: {"matmul": [job(name) for name in own.measures]},
        "DOCTOR": unprepared("doctor", {}, dict, 0),
        "enable_compilation_cache": lambda: None,
        "set_up_card": lambda _: {},
        "select_backend": Backend,
        "jax": SimpleNamespace(default_backend=lambda: "gpu", devices=jax.devices),
    }.items():
        monkeypatch.setattr(accelerator_report, name, value)
    own.run = lambda *options: accelerator_report.main(["--out", str(own.path), "--only", "matmul", *options])
    return own


def raising(error):
    def measure(*_):
        raise error

    return measure


def test_a_killed_run_resumes_and_tries_what_failed_last(report):
    report.measures = {"a": dict, "b": raising(ValueError("no")), "c": raising(KeyboardInterrupt()), "d": dict}
    with pytest.raises(KeyboardInterrupt):
        report.run()
    assert read_report(report.path).rows["other name=b"]["error"] == "ValueError: no"
    report.measures["c"] = dict
    assert report.run() == 1
    report.measures["b"] = raising(DoesNotFit("too large"))
    assert (report.run(), report.run()) == (0, 0)
    assert "".join(report.calls) == "abc" + "dbc" + "b"
    assert "| other name=b | does not fit | too large |" in summarize(read_report(report.path))


def test_a_run_out_of_time_says_what_is_left(report, capsys):
    report.measures = {"a": dict, "b": dict}
    assert report.run("--minutes", "0.3") == 0
    assert report.calls == ["a"] and "no time for these rows: 1 of matmul" in capsys.readouterr().err


def test_a_small_run_measures_everything_again_and_fails_on_an_error(report):
    report.measures = {"a": dict}
    assert report.run("--small") == 0
    report.measures = {"a": raising(ValueError())}
    assert report.run("--small") == 1


def test_a_job_that_cannot_be_prepared_stops_no_other():
    jobs, rows = [Job("a", {}, raising(TypeError("bad")), 0), unprepared("b", {}, lambda: {"x": 1}, 0)], {}
    run_wave(jobs, lambda job, row: rows.update({job.name: row}), time.monotonic() + 600)
    assert (rows["a"], rows["b"]["x"]) == ({"error": "TypeError: bad"}, 1)


def test_version_2_opens_whole(report, capsys):
    report.path.write_text(json.dumps(VERSION_2))
    report.measures = {"a": dict}
    assert report.run("--small") == 0
    written = json.loads(report.path.read_text())
    assert (written["version"], written["version_2"]) == (3, VERSION_2) and "other name=a" in written["rows"]
    assert "| ngram | 1 | 1,024 | 45.6 |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ('{"version": 3, "dev', "cannot read"),
        ("[]", "cannot read"),
        ('{"version": 4}', "it has version 4"),
        ('{"version": 3, "device": "cpu", "small": false, "rows": {"a": 1}}', "cannot read"),
        ('{"version": 3, "device": "NVIDIA H200", "small": false}', "measured on NVIDIA H200"),
        (json.dumps(VERSION_2), "measured on cpu with --small"),
    ],
)
def test_another_file_is_left_as_it_is(report, capsys, stored, message):
    report.path.write_text(stored)
    assert report.run() == 2
    assert message in capsys.readouterr().err and report.path.read_text() == stored


def test_the_summary_compares_with_plain_in_the_same_cell():
    def row(method, batch, milliseconds, speed):
        key = {"table": "rounds", "model": "m", "method": method, "batch": batch, "context": 8}
        figures = {"milliseconds": milliseconds, "scripted_tokens_per_second": speed, "drafts": 3}
        return key | figures | {"scripted_accepted_length": 2.5, "lossless": method == "plain"}

    rows = row("plain", 1, 1.0, 1.0), row("plain", 2, 10.0, 200.0), row("dustin", 2, 12.5, 400.0)
    text = summarize(Report("card", False, dict(zip("abc", rows, strict=True))))
    assert "| dustin (lossy) | 12.5 | 1.25 | 3 | 2.5 | 400 | 2 |" in text and "Scripted acceptance" in text


@pytest.mark.parametrize("name", ACCEPTANCE)
def test_each_rate_is_from_the_page_that_it_names(name):
    length, _, source = ACCEPTANCE[name]
    page = (Path(__file__).parents[1] / source.partition(":")[0]).read_text()
    assert re.search(rf"\|.*\b{length:.2f}\b", page)


def test_the_engines_burst_keeps_drafts_at_the_scripted_rate():
    cell = Cell(SMALL.llama, "ngram", Batch(8, 256))
    with ThreadPoolExecutor() as pool:
        programs = rounds.compile_cell(cell, 1024, SMALL.chunk, Backend(), pool)
    row = rounds.time_cell(cell, programs, 24, Backend())
    assert row["scripted_accepted_length"] == pytest.approx(1.51, abs=0.01)
    # A round's tokens have a standard deviation of 0.85, and unscripted they would be 1 on average.
    assert abs(row["counted_accepted_length"] - 1.51) < 4 * 0.85 / math.sqrt(8 * row["rounds"])


def test_each_source_of_auto_has_its_own_rate():
    state = SimpleNamespace(lengths=jnp.array([5, 5]), drafter=SimpleNamespace(sources=jnp.array([1, 0])))
    proposal = Proposal(jnp.full((2, 3), 4), jnp.array([2, 3]))
    choices = jax.jit(lambda: Scripted(rates=(0.0, 1.0), alphabet=7).choices(state, proposal))()
    assert (choices[:, :3] == 4).tolist() == [[True, True, False], [False] * 3]


def test_every_method_is_in_every_cell():
    parts = jobs_by_part(FULL, Backend())
    keys = [job.key for jobs in parts.values() for job in jobs if job.table == "rounds"]
    assert tuple(parts) == PARTS and {tuple(key.values()) for key in keys} >= {
        (model, method, *size)
        for model in ("Llama-3.1-8B", "Qwen3-8B")
        for method in PRESETS
        for size in ((1, 2**15), (8, 2**15), (1, 2**17), (2, 2**17))
    }


@pytest.fixture
def planned(monkeypatch):
    """`planned(pair, method, batch, context)` is a full-size cell's plan on an H100."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(sizing, "host_room", lambda: 120 * 2**30)
    monkeypatch.delenv(free_memory.PINNED_LIMIT, raising=False)

    def plan(pair, method, *size, free=H100):
        for module in (sizing, free_memory):
            monkeypatch.setattr(module, "free_bytes", lambda devices: free)
        return plan_cell(Cell(pair, method, Batch(*size)), FULL.room, FULL.chunk, GpuBackend())[0]

    return plan


def test_a_cell_that_does_not_fit_says_so(planned):
    assert planned(FULL.qwen, "specstream", 2, 2**17).streams_history
    with pytest.raises(DoesNotFit, match=r"its KV takes 70\.9 GB"):
        planned(FULL.qwen, "dustin", 2, 2**17)
    with pytest.raises(DoesNotFit, match="not enough memory for the weights"):
        planned(FULL.llama, "plain", 1, 2**15, free=15 * 10**9)


@pytest.mark.parametrize("method", METHODS)
def test_llamas_largest_cell_fits_an_h100(planned, method):
    plan = planned(FULL.llama, method, 8, 2**15)
    assert (plan.capacity.context, plan.streams_history) == (2**15 + FULL.room, "specstream" in method)
