import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax import Costs, Engine, SpecjaxError
from specjax.calibration import cache, timing
from specjax.calibration.answers import without_middle
from specjax.calibration.heads import find_retrieval
from specjax.calibration.results import Calibration, Retrieval, read_calibration
from specjax.calibration.traces import Trace, copied
from specjax.core.costs import Work
from specjax.engine.presets import PRESETS
from specjax.engine.settings import Settings
from specjax.engine.source import Source

VERSION_1 = {
    "version": 1,
    "target": None,
    "draft": None,
    "costs": {"per_pass": 0.01, "per_token": 0.001, "per_key": 7e-07, "per_pair": 0},
    "refresh_layer": 0,
    "retrieval": {"target_heads": [[1, 2]], "draft_heads": [[0, 1], [0, 3]], "split": 0.25, "recovery": 0.9},
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """An empty cache of calibrations."""
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    return tmp_path / "calibration"


@pytest.fixture
def pair(tiny_folder):
    return ["--model", tiny_folder(), "--draft-model", tiny_folder(num_hidden_layers=1)]


@pytest.mark.thorough
def test_a_first_run_calibrates_and_a_damaged_cache_heals(cli, pair, stored):
    def run():
        return cli("generate", "hello there", *pair, "--method", "dustin", "--kv-budget", 8, "--json")

    first, second = run(), run()
    assert "finding the retrieval heads" in first.err and "finding" not in second.err
    assert "(dustin, lossy," in first.err and first.rows[0]["stats"]["lossless"] is False
    (path,) = stored.iterdir()
    whole = path.read_text()
    found = json.loads(whole)
    no_such_head = found | {"retrieval": found["retrieval"] | {"target_heads": [[7, 0]]}}
    for damaged in (whole[:30], json.dumps(no_such_head)):
        path.write_text(damaged)
        assert run().rows[0]["token_ids"] == first.rows[0]["token_ids"]
        assert path.read_text() == whole


@pytest.mark.thorough
def test_without_a_draft_model_the_heads_are_found_from_the_target_alone(cli, pair, stored, tiny_folder):
    outcome = cli("generate", "hello there", *pair, "--method", "ngram", "--verifier", "dustin")
    assert "finding the retrieval heads" in outcome.err and "(ngram, lossy," in outcome.err
    (path,) = stored.iterdir()
    found = read_calibration(path)
    assert (found.draft, found.retrieval.draft_heads, len(found.retrieval.target_heads)) == (None, (), 4)

    small = tiny_folder(num_hidden_layers=1)
    engine = Engine(tiny_folder(), draft_model=small, method="dustin", calibration=path)
    decoder = engine.setup.load().decoder
    assert decoder.drafter.heads and decoder.verifier.heads == found.retrieval.target_heads


@pytest.fixture
def calibrate(cli, tiny_folder, stored, monkeypatch):
    """The command, with nothing to time."""
    monkeypatch.setattr(cache, "measure_costs", lambda model: Costs())
    return lambda *arguments: cli("calibrate", "--model", tiny_folder(), "--costs-only", *arguments)


def test_the_cache_drops_its_oldest_calibrations_and_no_other_file(calibrate, stored):
    stored.mkdir()
    old, notes = stored / f"refresh_layer-{'0' * 12}.json", stored / "mine.json"
    for path in (old, notes):
        path.touch()
        os.truncate(path, 64 << 20)
    assert calibrate().status == 0
    assert (old.exists(), notes.exists(), len(list(stored.glob("costs-*")))) == (False, True, 1)


@pytest.mark.parametrize("content", ["my notes", '{"version": 1}', '{"version": 1, "target": "es2020"}'])
def test_out_never_overwrites_another_programs_file(calibrate, stored, tmp_path, content):
    (tmp_path / "theirs.json").write_text(content)
    outcome = calibrate("--out", tmp_path / "theirs.json")
    assert outcome.status == 2 and "did not write it" in outcome.err
    assert (tmp_path / "theirs.json").read_text() == content and not stored.exists()


def test_out_replaces_an_empty_file_and_an_earlier_calibration_even_if_cut(calibrate, tmp_path):
    path, whole = tmp_path / "out.json", calibrate("--json").out
    for earlier in ("", whole[:50], json.dumps(json.loads(whole), indent=2)):
        path.write_text(earlier)
        assert (calibrate("--out", path).status, path.read_text()) == (0, whole)


@pytest.mark.thorough
def test_later_runs_use_what_calibrate_found_on_the_users_prompts(cli, pair, stored, tmp_path, tiny_folder):
    (tmp_path / "rows.jsonl").write_text(json.dumps([{"prompt": "too long. " * 20}, {"prompt": "a" * 30}]))
    (tmp_path / "out.json").symlink_to(tmp_path / "linked.json")
    outcome = cli("calibrate", *pair, "--input", tmp_path / "rows.jsonl", "--out", tmp_path / "out.json")
    result = read_calibration(tmp_path / "linked.json")
    assert outcome.status == 0 and f"recovered: {result.retrieval.recovery:.1%}" in outcome.out
    assert len(result.retrieval.target_heads) == 4 and result.costs.roofline.time(Work.of_pass(1, 1)) > 0

    engine = Engine(tiny_folder(), method="aspire", batch_size=3)
    assert engine.generate("hi").token_ids == Engine(tiny_folder(), method="plain").generate("hi").token_ids
    assert engine.core.runner.decoder.schedule.costs == result.costs
    assert engine.core.runner.decoder.drafter.refresh_layer == result.refresh_layer
    assert engine.core.runner.capacity.page_size == 16
    with pytest.raises(SpecjaxError, match="was not made for"):
        Engine(tiny_folder(seed=1), method="aspire", calibration=tmp_path / "out.json").warm_up()


def test_a_version_1_file_opens_whole_and_spares_all_measuring(cli, pair, stored, tmp_path):
    path = tmp_path / "saved by an editor.json"
    path.write_text(json.dumps(VERSION_1, indent=2).replace("\n", "\r\n"), encoding="utf-8-sig")
    assert read_calibration(path) == Calibration(
        costs=Costs(per_pass=0.01, per_token=0.001, per_key=7e-7, per_pair=0),
        refresh_layer=0,
        retrieval=Retrieval(target_heads=((1, 2),), draft_heads=((0, 1), (0, 3)), split=0.25, recovery=0.9),
    )
    outcome = cli("generate", "hi", *pair, "--method", "dustin", "--set", f"calibration={path}")
    assert outcome.status == 0 and not stored.exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "reads calibration versions 1 and 2, not 3"),
        ({"cost": {}}, "did you mean 'costs'"),
        ({"costs": {"per_pass": 1}}, "costs lacks per_token"),
        ({"costs": VERSION_1["costs"] | {"per_key": -1}}, "per_key must be from 0"),
        ({"retrieval": VERSION_1["retrieval"] | {"target_heads": [3]}}, "pairs of"),
        ({"refresh_layer": 2}, "has no layer 2"),
        ({"retrieval": VERSION_1["retrieval"] | {"target_heads": [[0, 4]]}}, "no head 4"),
        ({"retrieval": []}, "must be a JSON object"),
    ],
)
def test_a_bad_file_is_named_before_the_weights_load(cli, tiny_folder, tmp_path, change, cause):
    (tmp_path / "c.json").write_text(json.dumps(VERSION_1 | change))
    outcome = cli("generate", "hi", "--model", tiny_folder(), "--set", f"calibration={tmp_path}/c.json")
    assert outcome.status == 2 and cause in outcome.err and "c.json" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["calibrate", "--input", "rows.jsonl", "--costs-only"], "leave out --input"),
        (["bench", "--kv-budget", 16], "is for sparse methods"),
        (["calibrate", "--out", "no/such/folder.json"], "cannot write"),
        (["generate", "hi", "--method", "aspire", "--set", "offload=auto"], "use method sparsespec-l"),
        (["generate", "hi", "--method", "window", "--kv-budget", 0], "kv_budget must be from 4"),
        (["generate", "hi", "--method", "aspire", "--set", "refresh_layer=7"], "layers are 0 to 1"),
    ],
)
def test_bad_options_are_one_line(cli, tiny_folder, arguments, cause):
    outcome = cli(*arguments, "--model", tiny_folder())
    assert (outcome.status, outcome.err.count("\n")) == (2, 1) and cause in outcome.err


def test_a_device_without_spare_arithmetic_gets_short_drafts():
    def longest(per_token):
        return (
            PRESETS["aspire"]
            .build(Settings(), Calibration(costs=Costs(per_pass=1, per_token=per_token)))
            .max_drafts
        )

    assert (longest(0.1), longest(0.003)) == (5, 16)


def test_a_short_prompt_is_refused(cli, pair, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "hi"}')
    outcome = cli("calibrate", *pair, "--input", tmp_path / "rows.jsonl")
    assert outcome.status == 2 and "give 32 or more" in outcome.err


def test_a_fingerprint_follows_the_weights_and_not_the_name(tiny_folder, tmp_path):
    renamed = shutil.copytree(tiny_folder(), tmp_path / "renamed")
    same = [
        Source(each).checkpoint.fingerprint()
        for each in (tiny_folder(), renamed, tiny_folder(dtype="bfloat16"))
    ]
    assert same == ["39d1a0d6cff6"] * 3  # Stored calibrations depend on it.
    original = load_file(tiny_folder() / "model.safetensors")
    for name in original:
        save_file(original | {name: original[name] * np.float32(1.1)}, renamed / "model.safetensors")
        assert Source(renamed).checkpoint.fingerprint() not in same


@pytest.mark.parametrize("overlap", [1, 5])
def test_the_fit_recovers_known_costs_and_never_goes_negative(overlap):
    works = [Work.of_pass(tokens, keys) for tokens in (1, 3, 9) for keys in (10, 2000, 4000)]
    costs = Costs(per_pass=0.01, per_token=0.002, per_key=1e-6, per_pair=3e-7, overlap=overlap)
    assert timing.fit_costs(works, [costs.roofline.time(work) for work in works]) == costs
    assert timing.fit_costs(works, [1 - 1e-5 * work.keys for work in works]).per_key == 0


def test_the_search_finds_planted_heads():
    """Verification needs 20 tokens. One target layer sees 5 of them, and three draft layers 5 more each."""

    def attention(layers, planted):
        values = np.zeros((layers, 1, 6, 400), np.float32)
        values[..., 200:300] = 0.01
        for layer, first in planted.items():
            values[layer, :, 2:] = 0
            values[layer, :, 2:, first : first + 5] = 0.2
        return values

    needed = np.where((np.arange(400) >= 100) & (np.arange(400) < 120), 0.05, 0)
    history, ahead = attention(3, {1: 100}), attention(5, {0: 105, 2: 110, 4: 115})
    found = find_retrieval([Trace(np.array([400], np.int32), history, ahead, needed[None], np.ceil(needed))])
    assert found.target_heads == tuple((1, head) for head in range(2, 6))
    assert found.draft_heads == tuple((layer, head) for layer in (0, 2, 4) for head in range(2, 6))
    assert (found.split, found.recovery) == (0.5, 1.0)


def test_a_layer_that_finds_the_copied_text_beats_one_that_finds_more_attention():
    history, needed, worth = np.zeros((2, 1, 1, 400), np.float32), np.zeros((1, 400)), np.zeros(400)
    history[0, ..., 100], history[1, ..., 200] = 1, 1
    needed[0, [0, 100, 200]], worth[200] = (0.85, 0.1, 0.05), 1
    found = find_retrieval([Trace(np.array([400], np.int32), history, 0 * history, needed, worth)])
    assert (found.target_heads, found.recovery) == (((1, 0),), 0.9)


def test_copied_runs_and_cut_middles():
    assert np.flatnonzero(copied([9, 1, 2, 3, 4, 9, 1, 2, 9], [7, 1, 2, 3, 4])).tolist() == [1, 2, 3, 4]
    assert [without_middle(list(range(length)), 5) for length in (3, 9)] == [[0, 1, 2], [0, 1, 6, 7, 8]]
