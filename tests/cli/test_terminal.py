"""Nothing that a model says or a file is named can drive the user's terminal."""

import json
import shutil
import sys

import pytest

CLEAR_SCREEN = "\x1b[2J"


@pytest.fixture
def say_escape(cli, tiny_folder, tmp_path):
    """Runs a model whose token 0 is an escape sequence, and makes it say that."""
    file = shutil.copytree(tiny_folder(), tmp_path / "model") / "tokenizer.json"
    file.write_text(file.read_text().replace('"a": 0', f"{json.dumps(CLEAR_SCREEN + chr(0x9B))}: 0"))
    options = ["--method", "plain", "--max-tokens", 1, "--set", 'logit_bias={"0": 100}']
    return lambda *more: cli("generate", "hi", "--model", file.parent, *options, *more).out


def test_a_terminal_is_shown_a_models_escape_sequence_and_a_pipe_gets_it(say_escape, monkeypatch):
    assert say_escape() == CLEAR_SCREEN + "\x9b\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert say_escape() == "\\x1b[2J\\x9b\n"
    line = say_escape("--json")
    assert (line.isascii(), json.loads(line)["text"]) == (True, CLEAR_SCREEN + "\x9b")


@pytest.mark.parametrize("content", [None, "", "{oops"], ids=["missing", "empty", "bad row"])
def test_a_files_name_is_shown_as_text(cli, tiny_folder, tmp_path, content):
    file = tmp_path / f"rows{CLEAR_SCREEN}.jsonl"
    if content is not None:
        file.write_text(content)
    outcome = cli("generate", "--model", tiny_folder(), "--input", file)
    assert outcome.status
    assert "rows\\x1b[2J.jsonl" in outcome.err
    assert "\x1b" not in outcome.err + outcome.out
