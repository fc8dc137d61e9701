import gzip
import json
import tracemalloc
import zipfile
from dataclasses import replace

import pyarrow
import pyarrow.parquet
import pytest

from specjax import SpecjaxError
from specjax.engine.source import Source
from specjax.evaluation.datasets import Dataset
from specjax.evaluation.problems import Reader
from specjax.utils import files

ROWS = [{"question": f"q{index} é\u2028]", "answer": f"#### {index}"} for index in range(40)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def load(tiny_folder, tmp_path):
    target = Source(tiny_folder(max_position_embeddings=512))

    def call(content=None, name="data.jsonl", limit=None, templates=None):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Dataset.open(name, tmp_path, Reader({"max_tokens": 4}, templates or {}), target, limit)

    return call


def problems(data):
    return [replace(each, place="") for each in data.problems(None)]


@pytest.mark.parametrize("piece", [7, files.PIECE])
@pytest.mark.parametrize(
    "saved",
    [
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.strip().encode("utf-16"),
        json.dumps(ROWS).encode(),
        gzip.compress(json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-8-sig")),
        gzip.compress(LINES.encode()),
    ],
    ids=["bom, crlf and blank lines", "utf-16", "array", "gzipped array", "gzip"],
)
def test_files_as_people_save_them_give_the_same_problems(load, saved, piece, monkeypatch):
    clean = load(LINES, "clean.jsonl")
    monkeypatch.setattr(files, "PIECE", piece)
    assert problems(load(saved)) == problems(clean)
    assert load(saved).digest() == clean.digest()


def test_parquet_a_zip_member_and_a_folder_give_the_same_problems(load, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "LICENSE.txt").write_text("terms")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "set" / "test.parquet")
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("data/a.jsonl", LINES)
    names = "set", "set/test.parquet", "data.zip/data/a.jsonl", "data.zip/data"
    assert {load(name=name).digest() for name in names} == {load(LINES).digest()}


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (LINES + "{oops\n", "data.jsonl, line 41: not valid JSON"),
        ('\n{"turns": "one"}', "line 2: turns must be a list"),
        pytest.param(
            json.dumps({"turns": ["a", "x" * 300, "x" * 300]}), "line 1: turn 3 does not fit", id="turns"
        ),
        pytest.param(json.dumps({"turns": ["a", "x " * 10**5]}), "line 1: turn 2 does not fit", id="huge turn"),
        pytest.param(
            json.dumps({"dataset": "qasper", "context": "c", "answers": ["a"], "system": "x " * 10**5}),
            "line 1: system does not fit",
            id="huge system",
        ),
        ('{"colour": 1}', "line 1: the row has no prompt"),
        ('{"dataset": "qaspar", "context": ""}', "did you mean 'qasper'"),
        (json.dumps({"prompt": "x" * 600}), "line 1: the prompt does not fit"),
        ('[\n{"prompt": "a"},\n{"prompt": "b"}\n{"prompt": "c"}]', "line 4: not valid JSON .expected a comma"),
        ('[\n{"prompt": "a"},\n{"prom', "line 3: not valid JSON"),
        (LINES.encode() + b"\xff", "not UTF-8 text at line 41"),
        (gzip.compress(LINES.encode())[:-9], "damaged archive"),
        ("[]", "has no rows"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(load, saved, cause):
    with pytest.raises(SpecjaxError, match=cause):
        load(saved)


@pytest.mark.parametrize("is_array", [False, True])
def test_ten_times_the_rows_take_no_more_memory(load, tmp_path, is_array):
    def peak(count):
        rows = [json.dumps({"text": f"{index} " + "word " * 2000}) for index in range(count)]
        (tmp_path / "data.jsonl").write_text(f"[{','.join(rows)}]" if is_array else "\n".join(rows))
        tracemalloc.start()
        assert sum(1 for _ in load(limit=3).problems(16)) == 3
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(2000) < 1.3 * peak(200)


def test_a_limit_is_spread_over_the_file(load):
    assert [each.id for each in load(LINES, limit=4).problems(None)] == ["0", "10", "20", "30"]


def test_long_prompts_lose_their_middle_and_books_give_passages(load):
    row = {"dataset": "lcc", "context": "a" * 5 + "b" * 900 + "c" * 6, "answers": ["x"]}
    data, book = load(json.dumps(row)), load("abcdefghijklmn", "book.txt", limit=9)
    texts = [
        [data.target.tokenizer.decode(each.request.prompt_token_ids) for each in problems]
        for problems in (data.problems(11), book.problems(4))
    ]
    assert texts == [["aaaaacccccc"], ["abcd", "efgh", "ijkl"]]


@pytest.mark.parametrize("context", [130, 200, 450])
def test_a_needle_is_whole_and_fits_the_context(load, context):
    data = load(name="needle", limit=8)
    for problem in data.problems(context):
        ids = problem.request.prompt_token_ids
        assert len(ids) <= context and ids[0] == data.target.tokenizer.encode("<s>")[0]
        assert problem.grading.references[0] in data.target.tokenizer.decode(ids)


def test_a_long_prompt_may_have_a_system_message(load):
    row = {"dataset": "qasper", "system": "be brief", "context": "b" * 9000, "input": "q", "answers": ["x"]}
    data = load(json.dumps(row))
    (ids,) = (each.request.prompt_token_ids for each in data.problems(40))
    assert len(ids) == 40 and data.target.tokenizer.decode(ids).startswith("s:be brief")


def test_a_rows_own_braces_stay_text_in_a_given_template(load):
    row = {"dataset": "lcc", "context": "f({input})", "input": "{context}", "answers": ["x"]}
    (problem,) = load(json.dumps(row), templates={"lcc": "<{context}|{input}>"}).problems(None)
    request = problem.request
    assert (request.prompt, request.raw, request.max_tokens) == ("<f({input})|{context}>", True, 4)
