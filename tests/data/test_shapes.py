"""What a row is asked and what it is scored by, in the forms that data sets and tables store."""

import json

import pytest

from specjax.data import open_data
from tests.data.saving import lines, parquet, write


@pytest.fixture
def read(tmp_path):
    return lambda content, name="rows.json": list(open_data(str(write(tmp_path / name, content))).rows())


def test_a_column_of_answers_with_a_gap_keeps_its_whole_numbers(read):
    records = [{"question": "q", "answer": answer} for answer in (18.0, float("nan"), 0.5, 1e21)]
    for rows in read(lines(records)), read(parquet(records), "rows.parquet"):
        assert [row.answers for row in rows] == [("18",), (), ("0.5",), ("1" + "0" * 21,)]


def test_squads_own_file_gives_each_question_its_context_and_its_answers(read):
    answers = [{"text": "he", "answer_start": 0}, {"text": "he did", "answer_start": 0}]
    qas = [{"id": "a", "question": "who", "answers": answers}, {"id": "b", "question": "why", "answers": []}]
    first, second = read(
        json.dumps({"data": [{"title": "t", "paragraphs": [{"context": "he did", "qas": qas}]}]})
    )
    assert [(row.id, row.answers, row.unknown) for row in (first, second)] == [
        ("a", ("he", "he did"), ()),
        ("b", (), ()),
    ]
    assert "he did" in first.prompt and "Question: why" in second.prompt


def test_a_question_keeps_its_category_and_its_options(read):
    (row,) = read(lines([{"question": "q", "category": "maths", "max_tokens": 3}]))
    assert (row.fields["category"], row.request({"max_tokens": 9}).max_tokens) == ("maths", 3)


def test_a_mixtures_label_does_not_make_a_row_longbenchs(read):
    (row,) = read(lines([{"dataset": "hotpotqa", "context": "he did", "question": "who"}]))
    assert row.task is None and "Question: who" in row.prompt


def test_a_blank_line_of_code_is_an_answer_in_longbench(read):
    (row,) = read(lines([{"dataset": "lcc", "context": "pass", "input": "", "answers": [""]}]))
    assert row.answers == ("",)
