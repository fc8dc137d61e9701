"""Scores, from `specjax eval` on a model that says the outputs to be scored."""

import json
import statistics
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tests.evaluation.scripted import cue, requests, write_rows, write_scripted

OFFICIAL = json.loads(Path(__file__).with_name("official_scores.json").read_text(encoding="utf-8"))
OWN_PROMPTS = "differ from published ones"


@pytest.fixture
def evaluate(cli, tmp_path):
    def call(scripts, data, *more, special=()):
        model = write_scripted(tmp_path / "model", scripts, special)
        outcome = cli(
            *("eval", "--model", model, "--method", "plain", "--batch-size", 16, "--max-tokens", 8),
            *("--data", data, "--out", tmp_path / "out", *more),
        )
        assert outcome.status == 0, outcome.err
        return outcome, requests(tmp_path / "out")

    return call


def scripts_for(outputs):
    """Each output's cue, and the scripts that say them."""
    cues = {output: cue(index) for index, output in enumerate(dict.fromkeys(outputs))}
    return cues, [[each, output] if output else [each] for output, each in cues.items()]


def outputs_of(*parts):
    return [output for part in parts for each in OFFICIAL[part] for output, _ in each["outputs"]]


def bare_templates(folder):
    """With these and `raw`, a prompt is its row's context."""
    tasks = [*(each["task"] for each in OFFICIAL["longbench"]), "v2"]
    (folder / "templates.json").write_text(json.dumps(dict.fromkeys(tasks, "{context}")))
    return "--set", f"templates={folder / 'templates.json'}", "--set", "raw=true"


@pytest.mark.thorough
def test_longbench_scores_equal_its_own_scorers(evaluate, tmp_path):
    cues, scripts = scripts_for(outputs_of("longbench", "longbench_e"))
    for each in OFFICIAL["longbench"] + OFFICIAL["longbench_e"]:
        task, is_even = each["task"], each["task"].endswith("_e")
        row = {"dataset": task, "answers": each["answers"], "all_classes": each["all_classes"]}
        rows = (
            row | {"_id": f"{task} {at}", "context": cues[output], "length": number if is_even else 100}
            for at, (output, number) in enumerate(each["outputs"])
        )
        write_rows(tmp_path / "data" / f"{task}.jsonl", rows)
    outcome, said = evaluate(scripts, tmp_path / "data", "--json", *bare_templates(tmp_path))
    (summary,), scored = (
        outcome.rows,
        {each["id"]: [each["text"], round(100 * each["score"], 2)] for each in said},
    )

    assert len(OFFICIAL["longbench"]) == 21
    for each in OFFICIAL["longbench"]:
        assert [scored[f"{each['task']} {at}"] for at in range(len(each["outputs"]))] == each["outputs"]
    assert all(summary["groups"][each["task"]]["score"] == each["score"] for each in OFFICIAL["longbench"])
    for each in OFFICIAL["longbench_e"]:
        assert {size: summary["groups"][f"{each['task']} {size}"]["score"] for size in each["scores"]} == each[
            "scores"
        ]
    assert summary["score"] == pytest.approx(statistics.fmean(each["score"] for each in OFFICIAL["longbench"]))
    page = (tmp_path / "out" / "report.html").read_text()
    assert "leaves out LongBench-E" in page and OWN_PROMPTS not in page


@pytest.mark.thorough
def test_longbench_v2_scores_equal_its_own_scorers(evaluate, tmp_path):
    (recorded,), (cues, scripts) = OFFICIAL["longbench_v2"], scripts_for(outputs_of("longbench_v2"))
    row = {"question": "q", "answer": recorded["answer"], **{f"choice_{letter}": letter for letter in "ABCD"}}
    data = write_rows(tmp_path / "v2.jsonl", (row | {"context": cues[each]} for each, _ in recorded["outputs"]))
    _, said = evaluate(scripts, data, *bare_templates(tmp_path))
    assert [[each["text"], each["score"]] for each in said] == recorded["outputs"]


@pytest.mark.thorough
def test_scores_from_our_own_longbench_prompts_say_so(evaluate, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"dataset": "qasper", "context": "c", "answers": ["no"]}])
    outcome, _ = evaluate([[":", "no"]], data)
    assert OWN_PROMPTS in outcome.out and OWN_PROMPTS in (tmp_path / "out" / "report.html").read_text()


# Each is a reference, an output, and its score.
GSM8K = [(each["answer"], *pair) for each in OFFICIAL["gsm8k"] for pair in each["outputs"]]
GSM8K_UNMARKED = [
    ("#### 18", "#### Step 2\nSo she has 18.", 1),
    ("#### 2", "#### Step 2\nSo she has 18.", 0),
    ("#### 18", "#### 1. Multiply\n3 * 6 = 18", 1),
    ("#### 18", "#### **18**\nThat took 2 steps.", 1),
    ("#### 70000", "It is $70{,}000$.", 1),
    ("#### 70000", "\\boxed{70,\\!000}", 1),
    ("#### 70000", "#### 70{,}000", 1),
    ("2 + 2\n#### 1,250", "First 3, so it is $1,250.00.", 1),
    ("#### 5", "-5", 0),
    ("#### 5", "pages 3-5", 1),
    ("#### -5", "\N{MINUS SIGN}5", 1),
    ("#### 5", "no idea", 0),
    ("#### 18", "#### 1 - Add\nso 18", 1),
    ("#### 18", "#### 2 Add them\nso 18 m^2", 1),
    ("#### 2", "\\frac{1}{2}", 0),
]
SHARDED = [
    (4, "14", 0),
    (4, "4.5", 0),
    (4, "3/4", 0),
    (4, "It is -4", 0),
    (4, "It is 4.", 1),
    (18.0, "18 pens", 1),
    ("18", "18.00", 1),
    ("1000", "1,000", 1),
    (0.5, ".50", 1),
    (0, "0", 1),
    ("Paris ", "It is PARIS.", 1),
    ("Paris", "Parisian", 0),
    ("no", "I do not know", 0),
    ("New York", "new\nyork", 1),
    ("Zu\u0308rich", "Z\u00fcrich", 1),
    ("C++", "It is C.", 0),
    ("北京", "首都是北京。", 1),
    (["Lyon", "Nantes"], "Nantes", 1),
    ({"text": ["Nantes"], "answer_start": [3]}, "Nantes", 1),
    ("#### 2024\nA good year.", "2024", 0),
    ("", "anything", None),
    ("$18", "18", 1),
    ("$", "18", 0),
    (5, "0,5", 0),
    (0.5, "0,5", 1),
    ("(3,4)", "(3, 4)", 1),
    (2, "1,2,3", 1),
    (2, "\\frac{1}{2}", 0),
    ("1/2", "\\frac{1}{2}", 1),
    (2, "\\dfrac{\\pi}{2} or \\sqrt{2} or x^{2}", 0),
    (10, "2^10", 0),
    ("2^{10}", "2¹⁰", 1),
    ("<think>Lyon?</think>\n\nNantes", "Nantes", 1),
    ("Lyon?</think>Nantes", "Nantes", 1),
    ("<think>Nantes", "Nantes", None),
]


@pytest.mark.parametrize(
    ("key", "cases"),
    [
        pytest.param("question", GSM8K, id="gsm8k as its own scorer", marks=pytest.mark.thorough),
        pytest.param("question", GSM8K_UNMARKED, id="gsm8k in other formats", marks=pytest.mark.thorough),
        pytest.param("prompt", SHARDED + GSM8K_UNMARKED, id="own rows"),
    ],
)
def test_each_output_gets_its_score(evaluate, tmp_path, key, cases):
    cues, scripts = scripts_for(output for _, output, _ in cases)
    data = write_rows(
        tmp_path / "rows.jsonl", ({key: cues[output], "answer": each} for each, output, _ in cases)
    )
    _, said = evaluate(scripts, data, "--set", "raw=true")
    assert [(case[0], each["text"], each["score"]) for case, each in zip(cases, said, strict=True)] == cases


@pytest.mark.thorough
def test_a_missing_answer_in_parquet_is_not_scored(evaluate, tmp_path):
    table = pyarrow.table({"question": ["a", "b"], "answer": [18.0, float("nan")]})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    outcome, said = evaluate([[":", "18"]], tmp_path / "rows.parquet", "--json")
    assert [each["score"] for each in said] == [1, None] and outcome.rows[0]["score"] == 100


@pytest.mark.parametrize("special", [(), pytest.param(("<think>", "</think>"), marks=pytest.mark.thorough)])
def test_reasoning_is_not_scored(evaluate, tmp_path, special):
    scripts = [[cue(0), "<think>", "Is it Lyon?", "</think>", "\n\n", "Nantes"]]
    opening = [64 + scripts[0].index("<think>")]  # The prompt opens the reasoning, as some chat templates do.
    rows = [
        {"prompt": cue(0), "answer": "Lyon"},
        {"prompt": cue(0), "answer": "Nantes"},
        {"dataset": "qasper", "context": cue(0), "answers": ["Lyon"]},
        {"dataset": "qasper", "context": cue(0), "answers": ["Nantes"]},
        {"prompt": cue(0), "answer": "Lyon", "max_tokens": 2},
        {"prompt_token_ids": opening, "answer": "Lyon"},
        {"prompt_token_ids": opening, "answer": "Nantes"},
        {"prompt_token_ids": opening, "answer": "Lyon", "max_tokens": 1},
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    _, said = evaluate(scripts, data, *bare_templates(tmp_path), special=special)
    assert [each["score"] for each in said] == [0, 1, 0, 1, 0, 0, 1, 0]
    assert "Lyon" in said[0]["text"] and (said[0]["answer"], said[0]["references"]) == ("Nantes", ["Lyon"])


@pytest.mark.thorough
def test_every_shape_of_row_is_asked_and_scored(evaluate, tmp_path):
    user, reply = {"role": "user", "content": "ultra"}, {"role": "assistant", "content": "yes"}
    rows = [
        {"conversations": [{"from": "human", "value": "share"}, {"from": "gpt", "value": "yes"}]},
        {"prompt": "ultra", "messages": [user, reply]},
        {"instruction": "alpaca", "input": "more", "output": "no"},
        {"question": "where", "context": "the cape", "answers": {"text": ["yes"], "answer_start": [0]}},
        {"question": "short", "answer": "yes", "category": "mine", "max_tokens": 1, "source": "me"},
    ]
    outcome, said = evaluate([[":", "yes", " indeed"]], write_rows(tmp_path / "rows.jsonl", rows), "--json")
    assert [each["prompt"] for each in said[:3]] == ["share", "ultra", "alpaca\n\nmore"]
    assert "the cape" in said[3]["prompt"] and said[4]["text"] == "yes"
    assert [each["score"] for each in said] == [1, 1, 0, 1, 1]
    assert outcome.rows[0]["groups"]["mine"]["requests"] == 1 and "'source' is ignored: 1" in outcome.err


def test_a_misspelt_option_is_refused(cli, tiny_folder, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"question": "q", "max_token": 1}])
    outcome = cli(
        "eval", "--model", tiny_folder(), "--method", "plain", "--data", data, "--out", tmp_path / "out"
    )
    assert outcome.status == 2 and "line 1" in outcome.err and "'max_tokens'" in outcome.err
