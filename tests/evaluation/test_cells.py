"""A cell runs the batch and the context that it is labelled with, and its report shows what happened."""

import html
import re
from xml.etree import ElementTree

import pytest

from tests.evaluation.scripted import requests, results, write_rows

pytestmark = pytest.mark.thorough

BOOK = "".join(f"chapter {number} of a long book. " for number in range(20))  # 530 tokens


@pytest.fixture
def evaluate(cli, tiny_folder, tmp_path):
    def call(*more, book=BOOK, context=128):
        (tmp_path / "book.txt").write_text(book)
        return cli(
            *("eval", "--model", tiny_folder(max_position_embeddings=256), "--method", "plain"),
            *("--data", tmp_path / "book.txt", "--context", context, "--max-tokens", 4),
            *("--set", "prefill_chunk=16", "--set", "max_context=256", "--out", tmp_path / "out", *more),
        )

    return call


@pytest.mark.parametrize("passages", [4, 1])
def test_every_round_decodes_the_whole_batch(evaluate, tmp_path, passages):
    (row,) = evaluate("--batch-size", 4, "--limit", passages, "--json").rows
    ((trial,),) = (record["trials"] for record in results(tmp_path / "out"))
    # No row's clock for decoding runs while another's prompt is read.
    prefill = sum(each["prefill_seconds"] for each in trial["requests"])
    assert prefill + max(each["decode_seconds"] for each in trial["requests"]) <= trial["seconds"]
    assert trial["requests"][-1]["ttft_seconds"] == pytest.approx(prefill)
    assert (row["mean_rows_decoding"], trial["rounds"]) == (4, 3)
    assert (row["requests"], row["copies"], row["cut_answers"]) == (passages, 4 - passages, passages)


def test_waves_ask_for_steady_load(evaluate):
    (row,) = evaluate("--batch-size", 4, "--limit", 4, "--set", "waves=2", "--json").rows
    assert row["timing"] == "steady load" and 1 <= row["mean_rows_decoding"] < 4


@pytest.mark.parametrize("kv_tokens", [512, 128], ids=["rows would queue", "answers would be cut"])
def test_a_batch_that_does_not_fit_is_reported(evaluate, kv_tokens):
    outcome = evaluate(
        "--batch-size", 4, "--limit", 4, "--set", f"kv_tokens={kv_tokens}", "--json", context=126
    )
    (row,) = outcome.rows
    assert outcome.status == 1 and "does not fit" in row["error"] and "speedup" not in row


@pytest.mark.parametrize(("book", "real"), [(BOOK[:50], 50), (BOOK, 252)], ids=["short book", "model's limit"])
def test_a_cell_has_the_context_that_its_prompts_had(evaluate, tmp_path, book, real):
    title = evaluate("--batch-size", 4, book=book, context=256).out.splitlines()[0]
    (row,) = evaluate("--batch-size", 4, "--json", book=book, context=256).rows
    assert row["context"] == real and row["asked_context"] == 256
    assert title.endswith(f", {real} tokens, batch 4") and title in (tmp_path / "out/report.html").read_text()


def test_a_context_too_short_for_a_needle_is_refused(evaluate, tmp_path):
    outcome = evaluate("--data", "needle", context=40)
    assert (outcome.status, (tmp_path / "out").exists()) == (2, False) and "a needle" in outcome.err


def test_an_answer_that_is_cut_short_does_not_agree(cli, tiny_folder, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "hello", "answer": "a <b>", "max_tokens": 16}])
    method, out = "plain max_context=24", tmp_path / "out"
    outcome = cli("eval", "--model", tiny_folder(), "--data", data, "--method", method, "--out", out, "--json")
    assert [row["agreement"] for row in outcome.rows] == [1, 0]
    assert [row["cut_answers"] for row in outcome.rows] == [1, 1]
    (request,) = requests(out, method)
    assert request["difference"]["position"] == 24 - request["prompt_tokens"]
    page = (out / "report.html").read_text()
    assert html.escape("a <b>") in page and page.count("Score 0.") == page.count("Cut at a limit.") == 2


def test_plots_are_files_that_keep_long_names_apart(evaluate, tmp_path):
    long_names = [
        f"plain prefill_chunk=16 prefix_cache=false int8=none {end}"
        for end in ("offload=never", "page_size=128")
    ]
    row = {"dataset": "qasper", "context": BOOK, "answers": ["a"]}
    data = write_rows(tmp_path / "rows.jsonl", [row])
    methods = (word for name in long_names for word in ("--method", name))
    assert evaluate("--batch-size", 4, "--data", data, "--context", 64, *methods).status == 0

    def words(pattern):
        (path,) = (tmp_path / "out" / "plots").glob(pattern)
        return re.sub(r"\s+", " ", " ".join(ElementTree.parse(path).getroot().itertext()))

    sweep, cell = words("rows-*-by-context.svg"), words("rows-*-64-batch-4.svg")
    assert all(name in sweep and name in cell for name in long_names)
    assert all(each in sweep for each in ("decode speed-up", "accepted length", "score", "prefill included"))
