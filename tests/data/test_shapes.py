"""What a row is asked and what it is scored by, in the forms that data sets and tables store."""

import json

import pytest

from specjax import SpecjaxError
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


def test_an_answers_cell_may_be_a_list_or_missing(read):
    cells = ['"[""Paris"", ""Paris city""]"', "NaN", "nan", "Nan", "[a]", "['Paris']"]
    *rows, bad = read("question,answer\n" + "".join(f"NaN,{cell}\n" for cell in cells), "rows.csv")
    assert [row.answers for row in rows] == [("Paris", "Paris city"), (), (), ("Nan",), ("[a]",)]
    assert rows[0].prompt == "NaN" and "answer is not valid JSON" in str(bad.error)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_cell_keeps_its_line_ends(read, end):
    first, second = read(end.join(["sep=,", "prompt", '"a\r\nb\rc"', "d"]).encode(), "rows.csv")
    assert (first.prompt, second.prompt) == ("a\r\nb\rc", "d") and second.place.endswith("line 6")


def test_only_a_near_miss_is_a_misspelling(read):
    others = "subcategory", "sub_category", "category_id", "categories", "answer_id", "answer_b", "answer2"
    typos = "max_token", "maxTokens", "temprature", "anwser", "repetion_penalty", "max_new_token"
    good, *bad = read(
        lines([{"prompt": "a"} | dict.fromkeys(others, 1), *({"prompt": "a", each: 1} for each in typos)])
    )
    good.refuse_misspelt()
    assert good.unknown == others
    for row in bad:
        with pytest.raises(SpecjaxError, match="did you mean"):
            row.refuse_misspelt()


def test_other_apis_names_for_a_field_are_heeded(read):
    record = {"prompt": "a", "max_completion_tokens": 3, "system_prompt": "b", "stop_sequences": ["c"]}
    table = 'prompt,max_new_tokens,system_message,stop_strings\na,3,b,"[""c""]"'
    for (row,) in read(lines([record])), read(table, "rows.csv"):
        request = row.request({})
        assert (request.max_tokens, request.messages[0]["content"], request.stop) == (3, "b", ["c"])
        assert row.unknown == ()


@pytest.mark.parametrize(
    ("record", "asked"),
    [
        ({"question": "q", "context": ["one", "two"]}, "one\n\ntwo\n\nAnswer from it"),
        ({"question": "q", "context": [["T", ["a", "b"]], ["U", ["c"]]]}, "T\na\nb\n\nU\nc"),
        ({"question": "q", "context": {"title": ["T", "U"], "sentences": [["a"], ["c"]]}}, "T\na\n\nU\nc"),
        ({"question": "q", "passage": "one"}, "one\n\nAnswer from it"),
        ({"question": "q", "instruction": "do"}, "do\n\nq"),
        ({"prompt": "p", "context": "one", "input": "two"}, "one\n\np\n\ntwo"),
        ({"instruction": "double", "input": 18.0}, "double\n\n18"),
        ({"instruction": "double", "input": 0}, "double\n\n0"),
    ],
)
def test_every_part_of_a_prompt_is_asked(read, record, asked):
    (row,) = read(lines([record]))
    assert asked in row.prompt and row.unknown == ()


def test_a_finished_prompt_does_not_repeat_its_parts(read):
    prompt = "Q: Which tree is the tallest? A:"
    assert read(lines([{"prompt": prompt, "question": prompt[3:-3]}]))[0].prompt == prompt
