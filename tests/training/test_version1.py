"""A run of version 1 resumes on the tokens that it began with, whatever its data held."""

import json

import pytest

from tests.data.saving import write

CALLS = [{"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}]
TOOL_CHAT = [
    {"role": "user", "content": "add"},
    {"role": "assistant", "content": "wait", "tool_calls": CALLS, "reasoning_content": "hm"},
    {"role": "tool", "content": [{"type": "text", "text": "3"}]},
    {"role": "assistant", "content": "three"},
]
ROWS = [
    *({"prompt": f"{index % 3}", "response": "yes"} for index in range(9)),
    {"prompt": "a</s><s>b", "response": "c</s>d"},
    {"prompt": "ab", "raw": True, "completion": [{"role": "assistant", "content": "cd"}]},
    {"question": "2 + 2", "answer": 4},
    {"question": "who", "context": "he did", "answers": {"text": ["he"]}, "system": "be"},
    {"instruction": "name a tree", "output": "elm"},
    {"instruction": "name a tree", "output": "elm", "text": "### name a tree: elm"},
    {"turns": ["hello", "more"]},
    {"messages": TOOL_CHAT},
    {"conversations": [{"from": "human", "value": "hi"}, {"from": "bing", "value": "hello"}]},
    {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "a"}]},
    {"messages": [{"role": "system", "content": "alone"}]},
    {"prompt": "y" * 70},
    {"text": " "},
    {"text": "ab"},
    {"text": "z" * 150},
    "{broken",
]


# The digests are those that commit 1913ca5 wrote.
@pytest.mark.parametrize(
    ("recipe", "digest"),
    [
        ({"responses": "write"}, "608e9bd6edea83b4"),
        ({"responses": "keep"}, "ed3723e4ada646d5"),
        ({"max_rows": 12, "seed": 3}, "de2d70257ed572d3"),
    ],
)
def test_its_rows_give_the_same_tokens_as_then(prepare, tmp_path, recipe, digest):
    prepare(ROWS, out=tmp_path / "out", **recipe)
    run = json.loads((path := tmp_path / "out/training/run.json").read_text())["run"]
    write(path, json.dumps({"version": 1, "run": run | {"the data": digest}}))
    write(tmp_path / "out/training/checkpoints/7/weights", "")
    assert prepare(ROWS, out=tmp_path / "out", **recipe)[1].endswith("stopped\n")
    assert json.loads(path.read_text())["version"] == 1
    assert "has the data" in prepare(ROWS[1:], out=tmp_path / "out", **recipe)[1]
