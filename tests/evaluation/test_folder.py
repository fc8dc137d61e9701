"""An evaluation's folder holds one run, and nothing in it is lost."""

import json
import resource
from pathlib import Path

import jax
import pytest

from specjax.evaluation import grid
from tests.evaluation.scripted import cue, results, write_rows, write_scripted

SCRIPTS = [[":", "yes"]]


@pytest.fixture
def evaluate(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scripted(Path("model"), SCRIPTS)
    write_rows(Path("data/rows.jsonl"), [{"prompt": "is it?", "answer": "yes"}] * 32)
    command = "eval --model model --method plain --data data --batch-size 16 --max-tokens 8 --out out --json"
    return lambda *more: cli(*command.split(), *more)


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "files",
    [
        {"run.json": '{"version": 1, "loss": 3}', "report.html": "<p>mine</p>"},
        {"run.json": ""},
        {"results.jsonl": '{"mine": 1}\n'},
        {".report.lock": "mine"},
    ],
    ids=" and ".join,
)
def test_a_folder_of_the_users_own_is_refused_and_untouched(evaluate, files):
    Path("out").mkdir()
    for name, text in files.items():
        Path("out", name).write_text(text)
    before, outcome = contents(), evaluate()
    assert (outcome.status, contents()) == (2, before) and "--out" in outcome.err


@pytest.mark.thorough
def test_a_file_that_the_user_put_into_a_run_is_not_written_over(evaluate):
    assert evaluate("--shard", "0/2").status == 0
    for path in (
        Path("out/summary.jsonl"),
        Path("out/report.html"),
        Path("out/results.jsonl"),
        *Path("out/plots").glob("*"),
        Path("out/tables/score.csv"),
        Path("out/tables/score.tex"),
    ):
        path.write_text("mine")
        outcome = evaluate()
        assert (outcome.status, path.read_text()) == (2, "mine") and str(path) in outcome.err
        path.unlink()


@pytest.mark.thorough
def test_a_second_run_with_other_settings_leaves_the_first_untouched(evaluate, monkeypatch):
    """The second comes before the first has stored any result."""
    run, seen = grid.Grid.run, []

    def interrupted(*arguments):
        seen.extend([contents(), evaluate("--limit", 3), contents()])
        return run(*arguments)

    monkeypatch.setattr(grid.Grid, "run", interrupted)
    assert evaluate().status == 0
    before, second, after = seen
    assert (second.status, after) == (2, before) and "limit None, not 3" in second.err


@pytest.mark.thorough
def test_a_run_is_not_resumed_on_other_weights_or_templates(evaluate):
    Path("templates.json").write_text('{"lcc": "{context}"}')
    first, before = evaluate("--set", "templates=templates.json"), contents()
    write_scripted(Path("model"), [[cue(0)], *SCRIPTS])
    other_weights = evaluate("--set", "templates=templates.json")
    write_scripted(Path("model"), SCRIPTS)
    assert evaluate("--set", "templates=templates.json").rows == first.rows
    Path("templates.json").write_text('{"lcc": "code: {context}"}')
    other_templates = evaluate("--set", "templates=templates.json")
    assert (other_weights.status, other_templates.status) == (2, 2)
    assert "other weights" in other_weights.err and "other templates" in other_templates.err
    assert contents()[Path("out/run.json")] == before[Path("out/run.json")]


@pytest.mark.thorough
def test_a_full_disk_names_the_file_and_the_run_resumes(evaluate, monkeypatch):
    run, limits = grid.Grid.run, resource.getrlimit(resource.RLIMIT_FSIZE)

    def filling(*arguments):
        first, second = run(*arguments)
        yield first
        resource.setrlimit(resource.RLIMIT_FSIZE, (Path("out/results.jsonl").stat().st_size + 100, limits[1]))
        yield second

    with monkeypatch.context() as patch:
        patch.setattr(grid.Grid, "run", filling)
        try:
            outcome = evaluate()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert outcome.status == 2 and "out/results.jsonl" in outcome.err and "repeat the command" in outcome.err
    (kept,) = results(Path("out"))
    assert evaluate().rows[0]["requests"] == 32 and results(Path("out"))[0] == kept


@pytest.mark.thorough
def test_files_left_out_are_counted_and_other_machines_times_kept_apart(evaluate, monkeypatch):
    Path("data/more.xlsx").touch()
    first = evaluate("--shard", "0/2")
    assert "unknown kind: 1" in first.err and "more.xlsx" in Path("out/report.html").read_text()
    monkeypatch.setattr(jax, "__version__", "99")
    (row,) = evaluate().rows
    (other,) = row["other_timings"]
    assert (row["requests"], row["timed_requests"], other["timed_requests"]) == (32, 16, 16)
    speeds = {each["machine"]: each["total_tokens_per_second"] for each in (row, other)}
    assert speeds[first.rows[0]["machine"]] == first.rows[0]["total_tokens_per_second"] and len(speeds) == 2


def test_a_later_version_is_refused(evaluate):
    Path("out").mkdir()
    Path("out/run.json").write_text(json.dumps({"version": 99, "run": {}}))
    assert "upgrade specjax" in evaluate().err


@pytest.mark.thorough
@pytest.mark.usefixtures("evaluate")
def test_a_resumed_run_keeps_its_methods_when_the_default_ones_grow(cli, monkeypatch):
    command = "eval --model model --data data --batch-size 16 --max-tokens 8 --out out --json --shard"
    for shard, defaults in (("0/2", ["plain"]), ("1/2", ["plain", "suffix"])):
        monkeypatch.setattr("specjax.cli.comparison.default_methods", lambda _, names=defaults: names)
        outcome = cli(*command.split(), shard)
        assert (outcome.status, [row["method"] for row in outcome.rows]) == (0, ["plain"])
