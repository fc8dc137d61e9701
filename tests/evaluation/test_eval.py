"""`specjax eval` on a tiny model. Its engines are compiled once, for all of these tests."""

import csv
import html.parser
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from specjax import SpecjaxError
from specjax.cli.evaluate import KEYS, Experiment
from specjax.cli.options import gather_values
from specjax.engine.presets import PRESETS
from specjax.evaluation import comparison, methods, trials
from specjax.evaluation.sums import Sums
from specjax.utils.fields import scalar_types
from tests.evaluation.scripted import results
from tests.helpers import all_logits

MARKUP = "<script>alert(1)</script> $x$ &amp;"
ROWS = [
    {"question_id": MARKUP, "category": "coding", "turns": ["hello", "more"]},
    *({"question": f"sum {index}", "answer": "#### 1", "category": MARKUP} for index in range(4)),
]
TWIN, ROUNDED, TOO_SMALL = "draft draft_length=4", "plain int4=all", "ngram device_kv_bytes=1"
MODEL = {"max_position_embeddings": 256}


@pytest.fixture(scope="module")
def engines():
    return {}


@pytest.fixture
def evaluate(cli, tiny_folder, tmp_path, engines, monkeypatch):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    make = methods.TimedEngine

    def once(target, draft_model, **settings):
        if (key := repr(settings)) not in engines:
            engines[key] = make(target, draft_model=draft_model, **settings)
        return engines[key]

    monkeypatch.setattr(methods, "TimedEngine", once)
    common = ["--model", tiny_folder(**MODEL), "--draft-model", tiny_folder(**MODEL), "--dtype", "float32"]
    common += ["--data-dir", tmp_path, "--data", "rows.jsonl", "--batch-size", 2, "--max-tokens", 21]
    return lambda *more, out="out": cli(
        "eval", *common, "--method", TWIN, "--out", tmp_path / out, "--json", *more
    )


def test_it_reports_each_cell_and_goes_on_past_a_failed_one(evaluate, tiny, tmp_path, engines):
    outcome = evaluate("--method", TOO_SMALL, "--method", ROUNDED)
    plain, twin, failed, rounded = outcome.rows
    assert (outcome.status, failed["failed_heats"]) == (1, 3) and "no page of KV" in failed["error"]
    assert (plain["requests"], plain["speedup"], plain["acceptance_by_position"]) == (6, 1, [])
    assert (twin["mean_accepted_length"], twin["acceptance_by_position"], twin["agreement"]) == (5, [1] * 4, 1)
    assert twin["kv_bytes_held"] == 2 * plain["kv_bytes_held"] == 2 * 2 * 128 * 512
    assert twin["groups"]["mt_bench"]["requests"] == 2 and twin["score"] is not None
    assert not rounded["lossless"] and rounded["agreement"] < 1

    trials = next(each["trials"] for each in results(tmp_path / "out")[1:] if "difference" in str(each))
    request = next(each for each in trials[-1]["requests"] if "difference" in each)
    untimed = (each.engine for each in engines.values())
    engine = next(each for each in untimed if each.setup.method == "plain" and each.setup.lossless)
    at, ids = request["difference"], engine.generate(request["prompt"], max_tokens=21).token_ids
    logits = all_logits(tiny(**MODEL), np.array([engine.tokenize(request["prompt"]) + ids[: at["position"]]]))[
        0, -1
    ]
    (other,) = engine.setup.target.tokenizer.encode(at["token"], special_tokens=False)
    assert at["logit_gap"] == pytest.approx(float(logits.max() - logits[other]), abs=1e-4) != 0


def test_users_text_stays_text_in_a_report_that_needs_nothing_else(evaluate, tmp_path):
    evaluate()
    tags, texts, reader = [], [], html.parser.HTMLParser()
    reader.handle_starttag, reader.handle_data = lambda *tag: tags.append(tag), texts.append
    reader.feed((tmp_path / "out" / "report.html").read_text())
    assert MARKUP in "".join(texts)
    assert "svg" in dict(tags) and "script" not in dict(tags)
    assert all(
        value.startswith("#") for _, pairs in tags for key, value in pairs if key.endswith(("src", "href"))
    )


def test_a_finished_run_gives_ratios_to_any_baseline_and_keeps_no_stale_ones(evaluate, tmp_path):
    first, stored = evaluate().rows, (tmp_path / "out/run.json").read_text()
    assert evaluate("--baseline", "draft").rows == first and (tmp_path / "out/run.json").read_text() == stored
    ratios = tmp_path / "out/tables/speedup_over_baseline.csv"
    lines = list(csv.DictReader(ratios.read_text().splitlines()))
    assert [(line["task"], line[TWIN]) for line in lines] == [(MARKUP, "1.0"), ("mt_bench", "1.0"), ("", "1.0")]
    assert float(lines[-1]["plain"]) == pytest.approx(1 / first[1]["speedup"])
    assert f"Decode speed-up over {TWIN}" in (tmp_path / "out/report.html").read_text()

    # A config's baseline goes with its methods, which the command line replaces here.
    (tmp_path / "paper.yaml").write_text("methods: [ngram]\nbaseline: ngram")
    assert evaluate("--config", tmp_path / "paper.yaml").rows == first and not ratios.exists()
    ratios.write_text("mine")
    assert (evaluate().status, ratios.read_text()) == (2, "mine")


def test_an_unknown_baseline_is_refused_before_anything_runs(evaluate, tmp_path):
    outcome = evaluate("--baseline", "dflash")
    assert outcome.status == 2 and TWIN in outcome.err and not (tmp_path / "out").exists()


def test_a_stopped_run_resumes_and_shards_add_up(evaluate, tmp_path, monkeypatch):
    run, ran = comparison.Comparison.run, []

    def stopping(self, problems):
        ran.append([each.id for each in problems])
        if len(ran) == 2:
            raise SpecjaxError("killed")
        return run(self, problems)

    monkeypatch.setattr(comparison.Comparison, "run", stopping)
    assert evaluate().status == 2
    with (tmp_path / "out" / "results.jsonl").open("a") as file:
        file.write('{"time": 1, "data": "rows')
    resumed = evaluate().rows
    assert ran == [[MARKUP, "1"], ["2", "3"], ["2", "3"], ["4"]]
    *_, sharded = (evaluate("--shard", shard, out="shards").rows for shard in ("1/2", "0/2", "0/1"))
    assert len(ran) == 4 + 3
    for key in ("method", "requests", "mean_accepted_length", "kv_bytes_per_token", "score"):
        assert [row[key] for row in resumed] == [row[key] for row in sharded]

    assert "has limit None, not 2" in evaluate("--limit", 2).err
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROWS[0]))
    assert "has other rows" in evaluate().err


def test_a_failed_batch_runs_again_only_if_asked(evaluate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trials.TimedEngine, "trial", mock.Mock(side_effect=MemoryError))
        assert evaluate().rows[0]["error"] == "out of memory"
    assert evaluate().status == 1
    retried = evaluate("--retry")
    assert (retried.status, retried.rows[0]["requests"]) == (0, 6)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--method", "eagle"], "unknown method"),
        (["--method", "hspec"], "needs --drafter"),
        (["--method", "draft lenght=3"], "unknown config key"),
        (["--method", "'"], "a method is NAME"),
        (["--dtype", "int4"], "int4"),
        (["--method", "ngram backend=fpga"], "unknown backend"),
        (["--shard", "2/2"], "--shard takes"),
        (["--context", 999], "past the model's"),
        (["--batch-size", 0], "batch_sizes must be"),
        (["--data", "missing.jsonl"], "cannot read"),
        (["--data", "hf://datasets/nameless"], "owner/name/path"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(evaluate, tmp_path, arguments, cause):
    outcome = evaluate(*arguments)
    assert (outcome.status, outcome.err.count("\n"), (tmp_path / "out").exists()) == (2, 1, False)
    assert cause in outcome.err


def test_the_metrics_of_three_rounds_that_accept_four_none_and_two():
    sums, request = (
        Sums(),
        dict.fromkeys(["prompt_tokens", "kv_bytes_read", "host_bytes_read", "prefill_seconds"], 18),
    )
    request |= {"rounds": 3, "drafted": 12, "accepted": 6, "acceptance_histogram": [1, 0, 1, 0, 1]}
    sums.add(request | {"decode_seconds": 0.9, "ttft_seconds": 2.0, "score": 0.5, "finish_reason": "stop"})
    figures = sums.counts() | sums.times()
    assert figures["acceptance_by_position"] == pytest.approx([2 / 3, 2 / 3, 1 / 3, 1 / 3])
    keys = "mean_accepted_length", "tpot_seconds", "kv_bytes_per_token", "score"
    assert [figures[key] for key in keys] == pytest.approx([3, 0.1, 2, 50])


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "configs" / "eval").glob("*.yaml")), ids=lambda path: path.name
)
def test_shipped_experiments_load(path):
    values = gather_values(path, [], {}, KEYS)
    experiment = Experiment(**{key: values[key] for key in scalar_types(Experiment) if key in values})
    assert {each.split()[0] for each in experiment.methods} <= PRESETS.keys()
