import pytest

from specjax.evaluation.problems import Reader

READER = Reader({}, {})
CHOICES = {"context": "c", "question": "q", **{f"choice_{letter}": letter for letter in "ABCD"}, "answer": "B"}


@pytest.mark.parametrize(
    ("task", "answers", "output", "score"),
    [
        ("qasper", ["cat", "red dog"], "The red fox!", 0.5),
        ("hotpotqa_e", ["x"], "", 0),
        ("triviaqa", ["Paris"], "\nParis\nQuestion: what else?", 1),
        ("multifieldqa_zh", ["北京大学"], "北京大学。很好", 0.5),
        ("gov_report", ["a b c d"], "a c", 2 / 3),
        ("gov_report", ["a b c d"], "", 0),
        ("vcsum", ["今天天气很好"], "今天天气很好", 1),
        ("trec", ["Other location"], "Other location or City\nCountry", 0.5),
        ("trec", ["City"], "Country", 0),
        ("passage_retrieval_en", ["Paragraph 7"], "7 or 8", 0.5),
        ("passage_count", ["12"], "1 2", 0),
        ("lcc", ["return x + 1"], "```\n# add\nreturn x + 2\nmore", 0.92),
    ],
)
def test_longbench_tasks_score_as_defined(task, answers, output, score):
    row = {"dataset": task, "context": "c", "input": "i", "answers": answers}
    row["all_classes"] = ["City", "Country", "location", "Other location"] if task == "trec" else None
    assert READER.problem(row, 0).score(output) == pytest.approx(score, abs=1e-6)


@pytest.mark.parametrize(
    ("row", "output", "score"),
    [
        (CHOICES, "The correct answer is **(B)**.", 1),
        (CHOICES, "The correct answer is B", 1),
        (CHOICES, "B", 0),
        ({"question": "q", "answer": "2 + 2\n#### 1,250"}, "First 3, so it is $1,250.00.", 1),
        ({"question": "q", "answer": "#### 5"}, "#### 5\nand then 6", 1),
        ({"question": "q", "answer": "#### 5"}, "-5", 0),
        ({"question": "q", "answer": "#### 5"}, "no idea", 0),
        ({"prompt": "p", "answer": 42, "source": "mine"}, "It is 42.", 1),
        ({"turns": ["a", "b"], "reference": [["x"]]}, "x", None),
    ],
)
def test_other_tasks_score_as_defined(row, output, score):
    assert READER.problem(row, 0).score(output) == score


def test_a_rows_own_braces_stay_text_in_a_given_template():
    row = {"dataset": "lcc", "context": "f({input})", "input": "{context}", "answers": ["x"]}
    request = Reader({"max_tokens": 5}, {"lcc": "<{context}|{input}>"}).problem(row, 0).request
    assert (request.prompt, request.raw, request.max_tokens) == ("<f({input})|{context}>", True, 5)
