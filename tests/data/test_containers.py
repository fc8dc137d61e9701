import gzip
import io
import json
import lzma
import os
import random
import sys
import threading
import tracemalloc

import pyarrow
import pytest

from specjax import SpecjaxError
from specjax.data import BadRow, Tally, json_values, open_data
from specjax.models import hub
from specjax.utils import files
from tests.data.saving import CONTAINERS, lines, parquet, save, table, write, zipped

RECORDS = [{"id": f"{n:03}", "question": f'q{n} é\u2028], "x";\n\t{{', "answer": "NA"} for n in range(40)]
READ = [(each["id"], each["question"], ("NA",)) for each in RECORDS]
LINES = lines(RECORDS)


def read(name):
    return [
        str(row.error) if isinstance(row, BadRow) else (row.id, row.prompt, row.answers)
        for row in open_data(str(name)).rows()
    ]


@pytest.fixture(params=[5, files.PIECE])
def piece(request, monkeypatch):
    monkeypatch.setattr(files, "PIECE", request.param)
    monkeypatch.setattr(json_values, "PIECE", request.param)


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_rows(tmp_path, name, piece):
    assert read(save(tmp_path, name, RECORDS)) == READ


SAVED = {
    "bom.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16.jsonl": LINES.strip().encode("utf-16"),
    "joined.jsonl": lines(RECORDS[:5]).strip().encode("utf-8-sig") + lines(RECORDS[5:]).encode("utf-8-sig"),
    "arrays.json": json.dumps(RECORDS[:5]) + "\n" + json.dumps(RECORDS[5:]),
    "gzip-unnamed": gzip.compress(json.dumps(RECORDS, indent=2).encode("utf-16")),
    "lines.JSONL.xz": lzma.compress(LINES.encode()),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "nan.json": json.dumps([each | {"seed": float("nan")} for each in RECORDS]),
    "excel.csv": ("\r\n" + table(RECORDS, ";") + ";;\r\n").encode("utf-8-sig"),
    "pandas.csv": table([{"": str(index)} | each for index, each in enumerate(RECORDS)]),
    "titles.csv": "sep=;\n" + table(RECORDS, ";").replace("id;question;answer", "ID;Question;ANSWER"),
    "[a]*::b?.jsonl": LINES,
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_as_clean_ones(tmp_path, name, piece):
    path = write(tmp_path / name, SAVED[name])
    assert read(path) == READ
    assert not any(row.unknown for row in open_data(str(path)).rows())


def test_standard_input_and_a_pipe_can_be_read_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(LINES.encode()))))
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[LINES.encode()], daemon=True).start()
    for data in open_data("-"), open_data(str(pipe)):
        assert [row.prompt for _ in range(2) for row in data.rows()] == [each[1] for each in READ] * 2


def test_a_hub_file_is_fetched_by_name(tmp_path, monkeypatch):
    stored = {"me/set/a.parquet": parquet(RECORDS), "me/set/data.zip": zipped({"x/a.jsonl": LINES})}
    monkeypatch.setattr(hub, "fetch_data_file", lambda name: write(tmp_path / name, stored[name]))
    assert read("hf://datasets/me/set/a.parquet") == read("hf://datasets/me/set/data.zip/x/a.jsonl") == READ


@pytest.mark.parametrize(
    "bad",
    [
        "{oops",
        '{"prompt": "cut',
        '{"prompt":',
        '{"prompt": "a"} and more',
        '{"prompt": "a", "seed": Infinity}',
        "1,2,3",
        "{",
        '{\n  "messages": [\n    {"prompt": "inner"}\n    oops\n  ]\n}',
        '{"a":' + "[" * 5000,
    ],
    ids=range(9),
)
@pytest.mark.parametrize("at", [0, 2, 4])
def test_a_bad_line_spoils_only_itself(tmp_path, bad, at, piece):
    path = write(tmp_path / "rows.jsonl", lines(RECORDS[:at]) + bad + "\n" + lines(RECORDS[at:4]))
    rows = read(path)
    assert rows.pop(at).startswith("not valid JSON") and rows == READ[:4]
    assert list(open_data(str(path)).rows())[at].place == f"{path}, line {at + 1}"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '[\n{"prompt": "a"}\n{"prompt": "c"}]', "line 3: not valid JSON .expected a comma"),
        ("a.json", '[\n{"prompt": "a"},\n{"prom', "line 3: not valid JSON"),
        ("a.json", '[{"prompt": "a"},', "not closed"),
        ("a.jsonl", LINES.encode() * 9 + b"\xff", "not UTF-8 text at line 361"),
        ("a.jsonl", gzip.compress(LINES.encode())[:-9], "damaged archive"),
        ("a.parquet", parquet(RECORDS)[:-9], "as Parquet"),
        ("a.zip", "PK", "as a zip archive"),
        ("a.csv", 'prompt\nfine\n"open\nand on', "line 3: not valid CSV"),
        ("a.csv", "prompt,prompt\na,b", "2 columns named 'prompt'"),
        ("set", {"README.md": "Notes", "inner/a.jsonl": LINES}, "no data file.*set/inner"),
    ],
    ids=range(10),
)
def test_a_damaged_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(SpecjaxError, match=cause):
        read(write(tmp_path / name, content))


def test_a_file_or_a_row_past_the_limit_is_refused(tmp_path, monkeypatch):
    for name in "lines.jsonl", "lines.jsonl.gz", "table.parquet.gz":
        with pytest.raises(SpecjaxError, match="over the limit"):
            list(open_data(save(tmp_path, name, RECORDS), most=1000).rows())
    monkeypatch.setattr(json_values, "MAX_ROW", 1000)
    with pytest.raises(SpecjaxError, match="line 1: a row is over the limit"):
        read(write(tmp_path / "long.jsonl", lines([{"prompt": "x" * 300_000}])))


def test_csv_cells_stay_text_but_for_options_and_lists(tmp_path):
    text = 'prompt,answers,max_tokens,raw,stop\n007,"[1, ""b""]",8.0,TRUE,1\nnull,1e3,,,\na,b\nc,[\'d\'],,,\n'
    first, second, short, python = open_data(str(write(tmp_path / "a.csv", text))).rows()
    request = first.request({})
    assert (request.prompt, request.max_tokens, request.raw, request.stop) == ("007", 8, True, "1")
    assert (first.answers, second.prompt, second.answers, second.fields) == (("1", "b"), "null", ("1e3",), {})
    assert (
        "do not match the header" in short.error.reason and "answers is not valid JSON" in python.error.reason
    )


def test_csv_as_people_type_it(tmp_path):
    def rows(text):
        return list(open_data(str(write(tmp_path / "a.csv", text))).rows())

    (row,) = rows('\nPrompt, Max Tokens, seed\n"a, b", 8, nan\n')
    assert (row.prompt, row.fields, row.place[-6:]) == ("a, b", {"max_tokens": 8}, "line 3")
    assert rows("answer, prompt\na, b")[0].prompt == "b"
    assert [each.prompt for each in rows('prompt\nOne, two; three\n"a, b"\n')] == ["One, two; three", "a, b"]
    decimal, thousand = rows("prompt;temperature;max_tokens\na;0,7;\nb;;1.000\n")
    assert decimal.request({}).temperature == 0.7
    with pytest.raises(SpecjaxError, match=r"max_tokens must be a whole number, not '1\.000'"):
        thousand.request({})
    header = "context,question,choice_A,choice_B,choice_C,choice_D\n"
    assert "(D) f" in rows(header + "a,b,c,d,e,f")[0].prompt
    assert rows("") == rows("\n\n") == []


def test_a_folders_other_files_are_left_out_and_counted(tmp_path):
    others = {
        "._a.txt": b"\0\5\26\7\xff",
        "README.md": "Notes",
        "metadata.csv": "id\n1",
        "a.pdf": "",
        "b/c": "",
    }
    data = open_data(str(write(tmp_path, {"a.txt.gz": gzip.compress(b"Once\r\n"), **others})))
    assert [(row.id, row.text) for row in data.rows()] == [("a.txt.gz", "Once\n")]
    counted = {
        what.removeprefix("files left out as "): n for what, n in data.count_left_out(Tally()).noted.items()
    }
    assert counted == {"hidden": 1, "notes": 2, "of an unknown kind": 1, "folders": 1}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["lines.jsonl.gz", "array.json", "objects.json", "table.csv", "table.parquet"])
def test_ten_times_the_rows_take_no_more_memory(tmp_path, name):
    def peak(count):
        draw = random.Random(0)
        # Parquet holds a page of up to 1,024 rows at once.
        data = open_data(save(tmp_path, name, [{"text": draw.randbytes(500).hex()} for _ in range(count)]))
        tracemalloc.start()
        arrow = max(pyarrow.total_allocated_bytes() for _ in data.records())
        python = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return arrow + python

    peak(1)  # It imports what the container needs.
    assert peak(21_000) < 1.5 * peak(2_100)
