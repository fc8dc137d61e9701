"""A data set's rows as problems. A row's own fields say which benchmark it is from."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from specjax.engine import Request
from specjax.engine.request import request_from
from specjax.errors import SpecjaxError
from specjax.evaluation import longbench, scoring
from specjax.fields import check_keys

MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")


@dataclasses.dataclass(frozen=True)
class Problem:
    id: Any
    request: Request
    groups: tuple[str, ...] = ()  # under which it is also reported
    later_turns: tuple[str, ...] = ()
    references: tuple[str, ...] = ()
    scorer: scoring.Scorer = scoring.contains
    is_long: bool = False  # it loses its middle to fit each context
    is_book: bool = False  # each context takes passages of it

    def score(self, output: str) -> float | None:
        return max((self.scorer(output, each) for each in self.references), default=None)


@dataclasses.dataclass(frozen=True)
class Reader:
    defaults: Mapping[str, Any]  # request options, which override a task's own
    templates: Mapping[str, str]  # LongBench's, by task

    def problem(self, row: Any, index: int) -> Problem:
        if isinstance(row, SpecjaxError):
            raise row
        if not isinstance(row, dict):
            raise SpecjaxError('a row must be a JSON object, such as {"prompt": "Hello"}')
        row = {key: value for key, value in row.items() if value is not None}
        name = next((row[key] for key in ("id", "_id", "question_id", "task_id") if key in row), str(index))
        if "turns" in row:
            return self._spec_bench(name, row)
        if "choice_A" in row:
            return self._longbench_v2(name, row)
        if "dataset" in row and "context" in row:
            return self._longbench(name, row)
        if not row.keys().isdisjoint(("prompt", "messages", "prompt_token_ids")):
            return self._own(name, row)
        if "question" in row:
            return self._question(name, row)
        if "text" in row:
            return Problem(name, self._request(text(row, "text"), raw=True), is_long=True, is_book=True)
        raise SpecjaxError("the row has no prompt, messages, turns, question or text, and is not LongBench's")

    def _request(self, prompt: str, **own: Any) -> Request:
        return Request(prompt, **{**own, **self.defaults})

    def _spec_bench(self, name: Any, row: dict[str, Any]) -> Problem:
        (first, *later), category = texts(row, "turns"), str(row.get("category", ""))
        groups = ("mt_bench",) if category in MT_BENCH else (category,) * bool(category)
        return Problem(name, self._request(first), groups, tuple(later))

    def _question(self, name: Any, row: dict[str, Any]) -> Problem:
        answers = references(row)
        scorer = scoring.final_number if any("####" in each for each in answers) else scoring.contains
        return Problem(name, self._request(text(row, "question")), references=answers, scorer=scorer)

    def _longbench(self, name: Any, row: dict[str, Any]) -> Problem:
        kind = text(row, "dataset").removesuffix("_e")
        check_keys([kind], longbench.TASKS, "LongBench task")
        task, fields = (
            longbench.TASKS[kind],
            {"context": text(row, "context"), "input": str(row.get("input", ""))},
        )
        prompt = longbench.fill(self.templates.get(kind, task.template), fields)
        scorer = task.scorer or scoring.first_line(
            functools.partial(scoring.classification, texts(row, "all_classes"))
        )
        by_length = (
            (longbench.length_group(row["length"]),) if isinstance(row.get("length"), int | float) else ()
        )
        request = self._request(prompt, raw=task.raw, max_tokens=task.max_tokens)
        return Problem(
            name, request, (kind, *by_length), (), tuple(texts(row, "answers")), scorer, is_long=True
        )

    def _longbench_v2(self, name: Any, row: dict[str, Any]) -> Problem:
        keys = "context", "question", *(f"choice_{letter}" for letter in "ABCD")
        template = self.templates.get("v2", longbench.MULTIPLE_CHOICE)
        prompt = longbench.fill(template, {key: text(row, key).strip() for key in keys})
        groups = tuple(str(row[key]) for key in ("difficulty", "length") if key in row)
        request = self._request(prompt, max_tokens=longbench.MULTIPLE_CHOICE_TOKENS)
        return Problem(name, request, groups, (), (text(row, "answer"),), scoring.choice_letter, is_long=True)

    def _own(self, name: Any, row: dict[str, Any]) -> Problem:
        groups = (str(row["category"]),) if "category" in row else ()
        return Problem(name, request_from(row, self.defaults), groups, references=references(row))


def text(row: Mapping[str, Any], key: str) -> str:
    if not isinstance(row.get(key), str):
        raise SpecjaxError(f"{key} must be text" if key in row else f"the row lacks {key}")
    return row[key]


def texts(row: Mapping[str, Any], key: str) -> Sequence[str]:
    values = row.get(key)
    if not (values and isinstance(values, list) and all(isinstance(each, str) for each in values)):
        raise SpecjaxError(f"{key} must be a list of texts" if key in row else f"the row lacks {key}")
    return values


def references(row: Mapping[str, Any]) -> tuple[str, ...]:
    given = row.get("answers", row.get("answer", []))
    return tuple(str(each) for each in (given if isinstance(given, list) else [given]) if each != "")
