"""The tables by task and method, from made-up records whose figures are known."""

import csv
import io

import pytest

from specjax import SpecjaxError
from specjax.cli.evaluate import choose_baseline
from specjax.evaluation.summary import summarize
from specjax.evaluation.table_files import latex_text, to_csv, to_latex
from specjax.evaluation.tables import tabulate


def request(task, seconds, score=None, accepted=0, **more):
    """Twelve decoded tokens."""
    counts = {"prompt_tokens": 9, "rounds": 12 - accepted, "drafted": 12, "accepted": accepted}
    counts |= {"kv_bytes_read": 0, "host_bytes_read": 0, "acceptance_histogram": [], "finish_reason": "stop"}
    times = {"prefill_seconds": 1, "ttft_seconds": 1, "decode_seconds": seconds}
    return counts | times | {"groups": [task], "score": score} | more


def trial(*requests, **more):
    seconds = 1 + max(each["decode_seconds"] for each in requests)
    held = {"kv_bytes_held": 0, "host_bytes_held": 0}
    return {"requests": requests, "seconds": seconds, "tokens": 24, "lossless": True} | held | more


def record(trials, data="rows", machine="one"):
    place = {"data": data, "context": None, "batch_size": 2, "machine": machine, "timing": "prefill first"}
    return place | {"trials": [{"method": method} | each for method, each in trials.items()]}


def tables(*records, baseline="plain"):
    return {each.name: each for each in tabulate(summarize(records), lambda: records, baseline)}


def figures(table):
    return {(line.data, line.task): pytest.approx(line.figures) for line in table.lines}


FAILED = {"error": "does not fit"}
SLOW = trial(request("math", 4, 1), request("code", 8, 1))
FAST = trial(request("math", 1, 1, accepted=9), request("code", 4, 0, accepted=6), lossless=False)


def test_each_task_has_its_own_speedup_score_and_accepted_length():
    made = tables(record({"plain": SLOW, "dustin": FAST}))
    assert made["speedup"].cells() == (
        ["data", "batch", "task", "plain", "dustin (lossy)"],
        [
            ["rows", "2", "code", "1.00x", "2.00x"],
            ["rows", "2", "math", "1.00x", "4.00x"],
            ["rows", "2", "(all)", "1.00x", "2.40x"],
        ],
    )
    assert [line.figures for line in made["score"].lines] == [[100, 0], [100, 100], [100, 50]]
    assert [line.figures[1] for line in made["accepted_length"].lines] == pytest.approx([2, 4, 24 / 9])
    assert figures(made["throughput_over_baseline"]) == {("rows", ""): [1, 9 / 5]}
    assert "speedup_over_baseline" not in made


def test_ratios_to_a_baseline_need_no_plain_and_use_only_batches_that_both_ran():
    crawling = trial(request("math", 100), request("code", 100))
    made = tables(
        record({"plain": FAILED, "restore": SLOW, "stream": FAST}),
        record({"plain": FAILED, "restore": FAILED, "stream": crawling}),
        baseline="restore",
    )
    assert "speedup" not in made
    assert [line.figures for line in made["speedup_over_baseline"].lines][:2] == [[None, 1, 2], [None, 1, 4]]
    assert made["score"].cells()[1][0][-3:] == ["\N{EN DASH}", "\N{EN DASH}", "0.00"]
    assert "plain; restore" in made["score"].notes[0]


def test_a_ratio_is_the_median_over_the_batches_of_the_machine_that_the_summary_shows():
    def batch(speedup, machine):
        return record({"plain": SLOW | {"speedup": 1}, "draft": FAST | {"speedup": speedup}}, machine=machine)

    records = batch(2, "one"), batch(3, "one"), batch(7, "one"), batch(50, "two"), batch(50, "two")
    assert tables(*records)["speedup"].lines[-1].figures[1] == summarize(records)[1]["speedup"] == 3


def test_data_sets_have_a_mean_where_a_method_ran_them_all():
    def batch(data, seconds, other):
        own = {"plain": 8, "draft": seconds}
        trials = {name: trial(request(data, each, accepted=12 - each)) for name, each in own.items()}
        return record(trials | {"other": other or trials["plain"]}, data)

    made = tables(batch("a", 4, None), batch("b", 2, FAILED), baseline="draft")
    expected = {("a", ""): [1, 2, 1], ("b", ""): [1, 4, None], ("(mean)", ""): [1, 3, None]}
    assert figures(made["speedup"]) == expected
    assert made["accepted_length_over_baseline"].lines[0].figures == [0.5, 1, 0.5]


def test_longbench_is_split_by_task_and_not_by_length_and_says_whose_prompts_it_had():
    rows = [request(task, 1, 1, groups=[task, "0-4k"], own_prompt=True) | {"task": task} for task in "ab"]
    score = tables(record({"plain": trial(*rows)}))["score"]
    assert [line.task for line in score.lines] == ["a", "b", ""]
    assert "differ from published ones" in to_latex(score)


def test_throughput_is_not_compared_with_a_method_that_filled_the_prompt_cache():
    first, second = trial(request("", 1), total_speedup=1), trial(request("", 1, cached_tokens=8))
    made = tables(record({"plain": first, "draft": second}))
    assert made["throughput_over_baseline"].lines[0].figures == [1, None]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " \t=1", "\n=1", '=a",b\nc'])
def test_no_name_is_a_formula_in_csv(name):
    rows = trial(request(name, 1), request("~", 1))
    text = to_csv(tables(record({"plain": rows, name: rows}, data=name))["speedup"])
    headings, first, *_ = csv.reader(io.StringIO(text))
    assert headings[-1] == first[2] == first[5] == f"'{name}" and float(first[-1]) == 1


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("a_b & 5% #1 $x", r"a\_b \& 5\% \#1 \$x"),
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("^^5c~", r"\textasciicircum{}\textasciicircum{}5c\textasciitilde{}"),
        ("[1]*", "{[}1]{*}"),
        ("a\n\nb---c", "a b-{}-{}-c"),
        ("\ud800\x00", r"\textbackslash{}ud800\textbackslash{}x00"),
    ],
    ids=ascii,
)
def test_every_name_is_text_in_latex(name, written):
    rows = trial(request(name, 1), request("z", 1))
    made = tables(record({"plain": rows, name: rows}, data=name), baseline=name)
    text = to_latex(made["speedup_over_baseline"])
    assert latex_text(name) == written and name not in text
    assert f"over {written}.}}" in text and f"\n{written} & 2 & {written} & 1.00x & 1.00x \\\\\n" in text


def test_a_baseline_is_a_label_or_the_name_of_one_method():
    labels = ["plain", "plain int4=all", "dflash drafter=x", "window kv_budget=8", "window kv_budget=16"]
    assert [choose_baseline(name, labels, False) for name in ("plain", "dflash")] == ["plain", labels[2]]
    for name, cause in {"window": "several", "dflsh": "not among"}.items():
        with pytest.raises(SpecjaxError, match=cause):
            choose_baseline(name, labels, False)
