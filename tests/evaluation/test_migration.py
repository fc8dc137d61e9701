"""An evaluation of format version 1, with a row of each shape that it read, is scored by today's rules."""

import shutil
from pathlib import Path

import pytest

from tests.evaluation.scripted import cue, results, write_scripted

STORED = Path(__file__).with_name("version_1")
SCRIPTS = [[":", "<think>", "Lyon", "</think>", "Nantes"], [cue(0), "14"]]
COMMAND = ["eval", "--config", "config.yaml", "--out", "out", "--json"]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    write_scripted(Path("model"), SCRIPTS)


@pytest.mark.thorough
def test_it_is_scored_again_and_only_changed_requests_run_again(cli):
    stored, outcome = Path("out/results.jsonl").read_bytes(), cli(*COMMAND)
    assert outcome.status == 0, outcome.err
    assert Path("out/results.jsonl").read_bytes().startswith(stored)
    # Version 1 dropped a question's own max_tokens.
    assert [(each["data"], each["heat"]) for each in results(Path("out")) if each["version"] == 2] == [
        ("rows.jsonl", 2)
    ]
    own, long = (
        next(row for row in outcome.rows if row["data"] == name) for name in ("rows.jsonl", "long.jsonl")
    )
    assert {name: group["score"] for name, group in own["groups"].items()} == {
        "reasoned": 0,
        "answered": 100,
        "number": 0,
        "mt_bench": None,
        "short": 0,
    }
    assert (own["requests"], own["timing"], own["other_timings"][0]["timed_requests"]) == (
        7,
        "prefill first",
        5,
    )
    assert (long["groups"]["qasper"]["score"], long["timing"]) == (100, "prefill mixed in")
    assert cli(*COMMAND).rows == outcome.rows


@pytest.mark.parametrize("change", ["rows", "dtype"])
def test_other_rows_or_settings_are_still_refused(cli, change):
    before = Path("out/run.json").read_bytes()
    if change == "rows":
        Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("Lyon", "Nice"))
    outcome = cli(*COMMAND, *("--dtype", "float32") * (change == "dtype"))
    assert (outcome.status, Path("out/run.json").read_bytes()) == (2, before) and change in outcome.err
