"""Turns a data set's rows into problems, which say what to ask and how to score the answer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from specjax.data import Row
from specjax.engine import Request
from specjax.evaluation import longbench, longbench_metrics, scoring
from specjax.evaluation.reasoning import without_reasoning
from specjax.utils.errors import SpecjaxError

MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")


@dataclasses.dataclass(frozen=True)
class Grading:
    references: tuple[str, ...] = ()
    scorer: scoring.Scorer = scoring.own_row
    groups: tuple[str, ...] = ()  # the groups under which the score is also reported
    task: str | None = None  # the LongBench task
    own_prompt: bool = False  # whether a benchmark's row is asked with our template instead of its own

    def grade(self, text: str, answer: str) -> dict[str, Any]:
        """Scores an output and returns the fields of its result. `answer` is `text` without any reasoning."""
        score = max((self.scorer(answer, each) for each in self.references), default=None)
        optional = {"task": self.task, "own_prompt": self.own_prompt}
        return (
            {"groups": self.groups, "references": self.references, "score": score}
            | ({} if answer == text else {"answer": answer})
            | {key: value for key, value in optional.items() if value}
        )


@dataclasses.dataclass(frozen=True)
class Problem:
    id: Any
    request: Request
    grading: Grading = Grading()
    later_turns: tuple[str, ...] = ()
    place: str = ""  # its file and line
    is_long: bool = False  # whether the prompt is fitted to each context, by default by cutting its middle
    is_book: bool = False  # whether passages of the text are taken instead

    def grading_at(self, turn: int) -> Grading:
        """Returns the grading of a turn. Only the last turn has references."""
        return (
            self.grading if turn == len(self.later_turns) else dataclasses.replace(self.grading, references=())
        )


@dataclasses.dataclass(frozen=True)
class Reader:
    defaults: Mapping[str, Any]  # request options, which override a task's own
    templates: Mapping[str, str]  # LongBench's prompt templates, by task

    def problem(self, row: Row) -> Problem:
        row.refuse_misspelt()
        is_book, is_longbench = row.shape == "text", row.shape in ("longbench", "longbench_v2")
        grading = self._longbench(row) if is_longbench else own_grading(row)
        request = row.request(self.defaults)
        return Problem(row.id, request, grading, row.later_turns, row.place, is_book or is_longbench, is_book)

    def _longbench(self, row: Row) -> Grading:
        if not row.answers:
            raise SpecjaxError("the row lacks answers")
        own_prompt = (row.task or "v2") not in self.templates
        if row.task is None:
            groups = tuple(str(row.fields[key]) for key in ("difficulty", "length") if key in row.fields)
            return Grading(row.answers, longbench_metrics.choice_letter, groups, own_prompt=own_prompt)
        even = row.task + longbench.EVEN
        task = even if row.fields["dataset"] == even or f"{even}." in row.place else row.task
        scorer = classifier(row) if row.task in longbench.CLASSIFYING else longbench.SCORERS[row.task]
        return Grading(row.answers, scorer, longbench.groups(task, row.fields.get("length")), task, own_prompt)


def own_grading(row: Row) -> Grading:
    category = str(row.fields.get("category", ""))
    category = "mt_bench" if row.shape == "turns" and category in MT_BENCH else category
    references = tuple(filter(str.strip, map(without_reasoning, row.answers)))
    return Grading(references, groups=(category,) * bool(category))


def classifier(row: Row) -> scoring.Scorer:
    classes = row.fields.get("all_classes")
    if not (classes and isinstance(classes, list) and all(isinstance(each, str) for each in classes)):
        raise SpecjaxError("all_classes must be a list of texts")
    return longbench_metrics.first_line(functools.partial(longbench_metrics.classification, classes))
