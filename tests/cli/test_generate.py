import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from specjax.cli.options import gather
from specjax.cli.rows import read_requests
from specjax.engine.presets import choose_preset
from specjax.engine.settings import Settings
from specjax.utils import free_memory
from specjax_train.recipes import RECIPES
from tests.helpers import damaged_checkpoint
from tests.tiny import write_checkpoint

ROWS = '{"prompt": "one\u2028"}\n{"id": "b", "prompt": "two", "max_tokens": 3}\n'


@pytest.fixture
def generate(cli, tiny_folder):
    return lambda *arguments: cli(
        "generate", "--model", tiny_folder(), "--max-tokens", 8, "--set=method=plain", *arguments
    )


def assert_refused(outcome, cause):
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err


def nested_aliases(key):
    """A few hundred bytes of YAML that spell out as a million items."""
    yield f"{key}:"
    yield "- &level0 [x, x, x, x, x, x, x, x, x, x]"
    for level in range(5):
        yield f"- &level{level + 1} [{', '.join([f'*level{level}'] * 10)}]"


def test_text_goes_to_stdout_and_one_summary_line_to_stderr(generate, tiny_folder, monkeypatch):
    (row,) = generate("hello", "--json").rows
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfhello\r\n")))
    outcome = generate("-", "--method", "auto", "--draft-model", tiny_folder(), "--draft-length", 6)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (0, row["text"] + "\n", 1)
    assert "tokens/s" in outcome.err
    assert "accepted length 7.00 (draft, lossless" in outcome.err


def test_json_has_the_documented_fields(generate):
    (row,) = generate("hello", "--json", "--raw").rows
    assert list(row) == ["id", "text", "token_ids", "finish_reason", "stats"]
    assert " ".join(row["stats"]) == (
        "method lossless backend prompt_tokens cached_tokens preemptions rounds drafted accepted "
        "mean_accepted_length "
        "acceptance_histogram kv_bytes_read host_bytes_read compile_seconds prefill_seconds decode_seconds"
    )
    assert (row["id"], row["stats"]["prompt_tokens"], row["stats"]["rounds"]) == ("0", 5, 7)
    assert row["stats"]["kv_bytes_read"] == sum(range(6, 13)) * 512


def test_bad_rows_spoil_only_themselves_and_order_is_kept(generate, tmp_path):
    lines = [
        json.dumps({"id": "long", "prompt": "hi", "max_tokens": 30}),
        "{oops",
        json.dumps({"id": 7, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 2.0, "seed": None}),
        json.dumps({"prompt": "x" * 100}),
        json.dumps({"prompt": "hi", "temprature": 1}),
        json.dumps({"id": "é\u2028", "prompt_token_ids": [1, 2]}),
        "[]",
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    outcome = generate("--input", tmp_path / "rows.jsonl", "--json", "--batch-size", 2)
    rows = outcome.rows
    assert (outcome.status, [row["id"] for row in rows]) == (1, ["long", "1", 7, "3", "4", "é\u2028", "6"])
    assert [len(row.get("token_ids", [])) for row in rows] == [30, 0, 2, 0, 0, 8, 0]
    assert rows[2]["token_ids"] == rows[0]["token_ids"][:2]
    for index, cause in {1: "line 2: not valid JSON", 3: "context", 4: "'temperature'", 6: "object"}.items():
        assert list(rows[index]) == ["id", "error"]
        assert cause in rows[index]["error"]
    as_text = generate("--input", tmp_path / "rows.jsonl", "--batch-size", 2)
    assert as_text.out == "".join(row["text"] + "\n" for row in rows if "text" in row)


@pytest.mark.parametrize(
    "saved",
    [
        ROWS.encode("utf-8-sig"),
        ROWS.encode("utf-16"),
        ROWS.replace("\n", "\r\n").encode(),
        ("\n" + ROWS.replace("\n", "\n \n\n")).encode(),
        ROWS.strip().encode(),
        json.dumps([json.loads(line) for line in ROWS.strip().split("\n")], indent=2).encode(),
    ],
    ids=["bom", "utf-16", "crlf", "blank lines", "no last newline", "array"],
)
def test_files_as_people_save_them_read_as_clean_ones(tmp_path, saved):
    (tmp_path / "rows.jsonl").write_bytes(saved)
    rows = read_requests(tmp_path / "rows.jsonl", {"max_tokens": 9})
    read = [(row.id, row.request.prompt, row.request.max_tokens) for row in rows]
    assert read == [("0", "one\u2028", 9), ("b", "two", 3)]


def test_flags_override_set_which_overrides_the_config(tmp_path):
    text = "model: a\n\nseed: 1\ntop-k: 1\nmin_p: 1e-3\nstop: [no, '1']\nraw: yes\nbatch_size: 2\n"
    (tmp_path / "config.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    options = gather(tmp_path / "config.yaml", ["seed=2", "top_k=2"], {"top_k": 3, "seed": None})
    assert options.defaults == {"seed": 2, "top_k": 3, "min_p": 0.001, "stop": ["no", "1"], "raw": True}
    assert (options.model, options.settings) == ("a", {"batch_size": 2})


@pytest.mark.parametrize(
    "path",
    # The others are training recipes.
    [
        path
        for path in sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
        if path.name.partition("-")[0] not in RECIPES
    ],
    ids=lambda path: path.name,
)
def test_shipped_configs_load(path):
    options = gather(path, [], {})
    assert choose_preset(Settings(**options.settings), options.draft_model is not None).needs.draft_model


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["x" * 100], "the context holds 64"),
        ([""], "the prompt is empty"),
        ([], "exactly one of a prompt"),
        (["hi", "--set", "draft_lenght=3"], "did you mean 'draft_length'"),
        (["hi", "--set", "batch_size=two"], "batch_size must be a whole number"),
        (["hi", "--set", "batch_size"], "KEY=VALUE"),
        (["hi", "--method", "draft"], "--draft-model"),
        (["hi", "--method", "eagle"], "unknown method 'eagle'"),
        (["hi", "--kv-budget", 5], "does not use --kv-budget"),
        (["hi", "--temperature", -1], "temperature must be"),
        (["hi", "--top-k", "many"], "--top-k"),
        (["hi", "--colour"], "--colour"),
        (["hi", "--dtype", "int4"], "int4"),
        (["--input", "missing.jsonl"], "cannot read missing.jsonl"),
    ],
)
def test_a_bad_option_is_one_line_and_status_2(generate, arguments, cause):
    assert_refused(generate(*arguments), cause)


def test_the_budget_is_split_for_the_rows_at_hand(generate, tiny_folder):
    """Split for the model's whole context, it would leave the target too little for this prompt."""
    model = tiny_folder(max_position_embeddings=2048)
    models = ["--model", model, "--draft-model", model, "--method", "specstream"]
    (row,) = generate("x" * 600, *models, "--set", "device_kv_bytes=1.2MB", "--json").rows
    assert (row["stats"]["host_bytes_read"], "note" in row["stats"]) == (0, False)


@pytest.mark.parametrize(
    ("text", "size"), [("8e9", 8 * 10**9), ("1.5 GiB", 3 << 29), ("2kB", 2000), ("77", 77)]
)
def test_sizes_may_have_units(text, size):
    assert gather(None, [f"host_kv_bytes={text}"], {"model": "m"}).settings == {"host_kv_bytes": size}


@pytest.mark.parametrize("stored", ["float16", "float32"])
def test_by_default_no_bit_of_the_checkpoint_is_lost(generate, tiny_folder, tmp_path, stored):
    head = np.zeros((64, 64))
    head[:4, 0] = 1, 1.002, -1, -1.002  # In bfloat16 each pair is a tie, which its first token wins.
    model = damaged_checkpoint(tiny_folder(dtype=stored), tmp_path, "lm_head.weight", ..., head)
    (row,) = generate("hello", "--model", model, "--json").rows
    assert set(row["token_ids"]) <= {1, 3}


def test_a_float32_model_that_would_fit_in_bfloat16_is_told_so(generate, monkeypatch):
    monkeypatch.setattr(free_memory, "free_bytes", lambda devices: 300_000)
    assert_refused(generate("hello"), "--dtype bfloat16")


def test_a_pool_too_large_for_memory_is_refused(generate, tiny_folder):
    model = tiny_folder(max_position_embeddings=2**24)
    outcome = generate("hi", "--model", model, "--batch-size", 4096, "--set", f"device_kv_bytes={10**13}")
    assert_refused(outcome, "not enough memory")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("temprature: 1", "unknown config key"),
        ("a: [", "not valid YAML"),
        ("version: 2", "version 1"),
        ("- a", "key"),
        (f"version: {'[' * 1000}", "not valid YAML"),
        ("\n".join(nested_aliases("version")), "inside another"),
        ("\n".join(nested_aliases("stop")), "inside another"),
        (f"version: {'9' * 10**4}x", "version 1"),
        ("#" * 2**22, "no config"),
        ("seed: 1\nseed: 2", "'seed' is given twice"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_names_the_file(generate, tmp_path, text, cause):
    (tmp_path / "config.yaml").write_text(text)
    outcome = generate("hi", "--config", tmp_path / "config.yaml")
    assert_refused(outcome, cause)
    assert "config.yaml" in outcome.err
    assert len(outcome.err) < 1100


def test_whole_numbers_may_be_written_with_a_point(tmp_path):
    (tmp_path / "config.yaml").write_text("version: 1.0\nmodel: a\nmax_tokens: 8.0")
    assert gather(tmp_path / "config.yaml", [], {}).defaults == {"max_tokens": 8}


@pytest.mark.parametrize("prompt", ["def f():\n", "def\rf()\r\n"])
def test_a_raw_prompt_from_standard_input_keeps_its_line_ends(generate, monkeypatch, prompt):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(prompt.encode())))
    (piped,), (typed,) = generate("-", "--raw", "--json").rows, generate(prompt, "--raw", "--json").rows
    assert (piped["stats"]["prompt_tokens"], piped["token_ids"]) == (9, typed["token_ids"])


@pytest.mark.thorough
@pytest.mark.parametrize("command", ["generate", "eval"])
def test_a_huge_prompt_is_refused_within_3_gib(tiny_folder, tmp_path, command):
    text = "so many words " * (29_000_000 // 14)
    given, arguments = {
        "generate": (text, ["-"]),
        "eval": (json.dumps({"turns": ["Hi", text]}), ["--data", "-", "--out", tmp_path / "out"]),
    }[command]
    capped = ["sh", "-c", 'ulimit -v 3145728 && exec "$@"', "sh", sys.executable, "-m", "specjax"]
    done = subprocess.run(
        [*capped, command, "--model", tiny_folder(), "--method", "plain", *arguments],
        input=given,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    assert "context" in done.stderr and len(done.stderr) < 300


def test_stop_strings_stay_text(tmp_path):
    (tmp_path / "config.yaml").write_text('model: a\nstop: "null"\nseed: null')
    assert gather(tmp_path / "config.yaml", [], {}).defaults == {"stop": "null"}
    for assigned, stop in {'["a", "b"]': ["a", "b"], "[INST]": "[INST]", "1": "1"}.items():
        assert gather(tmp_path / "config.yaml", [f"stop={assigned}"], {}).defaults == {"stop": stop}


def test_nan_from_a_table_means_not_given(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"id": NaN, "prompt": "a", "seed": NaN}')
    (row,) = read_requests(tmp_path / "rows.jsonl", {"seed": 3})
    assert (row.id, row.request.seed) == ("0", 3)


def test_truncated_weights_are_refused(cli, tmp_path):
    weights = write_checkpoint(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert_refused(cli("generate", "hi", "--model", tmp_path), "model.safetensors")


def test_no_network_is_one_line_from_a_real_process(tmp_path):
    command = [sys.executable, "-m", "specjax", "generate", "hi", "--model", "some/model"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    result = subprocess.run(command, env=offline, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "some/model" in result.stderr
