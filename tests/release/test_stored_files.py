"""What a release stored opens whole, and what it left half done is finished."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import specjax
from tests.release.commands import EVALUATE, TRAIN, TRAINED, USES, write_models


@pytest.fixture(autouse=True)
def in_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "copy"))
    write_models(Path.cwd())


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


@pytest.fixture
def succeed(cli):
    def run(command):
        outcome = cli(*shlex.split(command))
        assert outcome.status == 0, outcome.err
        return outcome

    return run


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines() if line.endswith("]}")]


@pytest.mark.parametrize("method", TRAINED)
def test_a_drafter_tells_its_own_model_from_another(method, capsys):
    own, other = ("small", "target") if method == "memory" else ("target", "small")
    assert specjax.load_drafter(f"drafters/{method}", own) is not None
    assert "weights differ" not in capsys.readouterr().err
    if method == "dflash":  # Its shapes fit both.
        specjax.load_drafter(f"drafters/{method}", other)
        assert "weights differ" in capsys.readouterr().err
    else:
        with pytest.raises(specjax.SpecjaxError, match="does not fit"):
            specjax.load_drafter(f"drafters/{method}", other)


@pytest.mark.parametrize(
    "name", [name if name == "config" else pytest.param(name, marks=pytest.mark.thorough) for name in USES]
)
def test_the_config_the_drafters_and_the_calibration_decode_as_they_did(succeed, expected, name):
    outcome = succeed(USES[name])
    (row,) = outcome.rows
    assert row["token_ids"] == expected[name]["token_ids"]
    # A calibration stores only which layer scores the pages. The rule that selects among them may change.
    slack = 2 if name == "refresh_layer" else 0
    assert abs(row["stats"]["accepted"] - expected[name]["accepted"]) <= slack
    assert "finding" not in outcome.err  # So nothing was calibrated again.


@pytest.mark.thorough
def test_a_killed_training_run_resumes_as_the_unbroken_run_went(succeed, expected):
    assert "resuming after step 20" in succeed(TRAIN.format(method="hspec", out="training")).err
    log = [json.loads(line) for line in Path("training/log.jsonl").read_text().splitlines()]
    for row, unbroken in zip(log, expected["log"], strict=True):
        shared = unbroken.keys() - {"seconds"}
        # Processors round differently.
        assert {key: row[key] for key in shared} == pytest.approx({key: unbroken[key] for key in shared}, 1e-2)
    assert specjax.load_drafter("training", "target") is not None


def answers(folder):
    heats = [heat for path in Path(folder).glob("results*.jsonl") for heat in rows(path)]
    return sorted(
        (heat["heat"], trial["method"], str(request["id"]), request["turn"], request["text"])
        for heat in heats
        for trial in heat["trials"]
        for request in trial["requests"]
    )


@pytest.mark.thorough
def test_a_killed_evaluation_runs_only_the_heats_that_it_lacks(succeed):
    (kept,) = rows("evaluation/results.jsonl")
    succeed(EVALUATE.format(out="evaluation"))
    assert answers("evaluation") == answers("finished_evaluation")
    assert rows("evaluation/results.jsonl")[0]["time"] == kept["time"]


def test_a_finished_evaluation_keeps_its_results_and_its_figures(succeed):
    stored = [json.loads(line) for line in Path("finished_evaluation/summary.jsonl").read_text().splitlines()]
    before = answers("finished_evaluation")
    summary = succeed(EVALUATE.format(out="finished_evaluation") + " --json").rows
    assert answers("finished_evaluation") == before
    figures = "method", "requests", "speedup", "mean_accepted_length", "agreement", "total_tokens_per_second"
    for row, then in zip(summary, stored, strict=True):
        assert row.keys() >= then.keys()
        assert {key: row[key] for key in figures} == {key: then[key] for key in figures}


@pytest.mark.thorough
def test_the_doctor_prints_every_key_that_it_did(succeed):
    (now,), then = (
        succeed("doctor --json --backend gpu-interpreted").rows,
        json.loads(Path("doctor.json").read_text()),
    )
    assert now.keys() >= then.keys() and now["checks"][0].keys() >= then["checks"][0].keys()
