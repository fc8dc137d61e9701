"""Opens an evaluation of format version 1. Its results stay as they are on disk, and are upgraded when read."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from specjax.data import Row
from specjax.data.rows import SYNONYMS
from specjax.data.shapes import parts_of
from specjax.engine.request import Request, request_from
from specjax.evaluation.agreement import cut_at
from specjax.evaluation.datasets import Dataset
from specjax.evaluation.grid import Grid
from specjax.evaluation.problems import Grading, Problem
from specjax.evaluation.reasoning import PROMPT_END, answer_in
from specjax.evaluation.records import OLD_TIMING, VERSION, Key, Record
from specjax.evaluation.turns import excerpt
from specjax.models.json_files import Json

DEFAULTS = {"dtype": "bfloat16", "temperature": 0.0}  # version 1's defaults, where they differ from today's
REQUEST_FIELDS = (
    *("prompt", "messages", "prompt_token_ids", "raw", "max_tokens", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop"),
    *("ignore_eos", "logprobs", "speculation"),
)


def defaults_of(description: Json | None) -> dict[str, Any]:
    """Returns the defaults that a stored run began with, which it keeps to its end."""
    return DEFAULTS if description and "about" in description else {}


def upgrade_description(stored: Json, current: Json, datasets: Sequence[Dataset]) -> Json:
    """Converts the description of a version 1 run to the current format.

    Version 1 did not identify the models or the templates, so the current ones are taken on trust.

    `about` names the run's machine, and marks the run as one that version 1 began.
    """
    run = DEFAULTS | stored["run"] | {key: current[key] for key in ("models", "prompts")}
    if run.get("rows") == [old_digest(each) for each in datasets]:
        run["rows"] = current["rows"]
    return {"version": VERSION, "run": run, "about": stored.get("about", {})}


class OldRow(NamedTuple):
    """What version 1 made of a row."""

    request: Request
    later_turns: tuple[str, ...]
    references: tuple[str, ...]


def old_rows(dataset: Dataset) -> Iterator[tuple[OldRow, Problem]]:
    for (_, record), (_, problem) in zip(
        dataset.data.records() if dataset.data else (), dataset.rows(), strict=False
    ):
        given = {key: value for key, value in record.items() if value is not None and key not in SYNONYMS}
        row = Row(**parts_of(given, dataset.reader.templates))
        yield old_row(given, row, dataset.reader.defaults), problem


def old_row(record: Mapping[str, Any], row: Row, defaults: Mapping[str, Any]) -> OldRow:
    """Reads a record as version 1 did.

    In that version only a row with a prompt field had options of its own, and a question had no context.
    """
    answers = record.get("answers", record.get("answer", []))
    listed = answers if isinstance(answers, list) else [answers]
    references = tuple(str(each) for each in listed if each != "" or row.shape == "longbench")
    if row.shape in ("prompt", "chat"):
        given = {key: record[key] for key in REQUEST_FIELDS if key in record}
        is_request = not given.keys().isdisjoint(REQUEST_FIELDS[:3])
        return OldRow(request_from(given, defaults) if is_request else row.request(defaults), (), references)
    if row.shape == "text":
        return OldRow(Request(row.text, **{"raw": True, **defaults}), (), ())
    if row.shape == "turns":
        return OldRow(Request(str(record["turns"][0]), **defaults), row.later_turns, ())
    prompt = record["question"] if row.shape == "question" else row.prompt
    return OldRow(Request(prompt or "", **{**row.task_options, **defaults}), (), references)


def old_digest(dataset: Dataset) -> str:
    """Returns the digest that version 1 gave the data set, by rebuilding the row reprs that it hashed."""
    hashed = hashlib.sha256()
    for old, _ in old_rows(dataset):
        fields = ", ".join(f"{name}={getattr(old.request, name)!a}" for name in REQUEST_FIELDS)
        hashed.update(f"(Request({fields}), {old.later_turns!a}, {old.references!a})".encode())
    return hashed.hexdigest()[:16] if dataset.data else ""


class Asked(NamedTuple):
    """What is needed to score a stored output again."""

    grading: Grading
    prompt_end: Sequence[int]
    excerpt: str | None  # of a prompt that was fitted to a context


@dataclasses.dataclass(frozen=True)
class Upgrade:
    """Scores version 1 records by today's rules.

    A record whose requests differ from today's is left out, so that its batch runs again.
    """

    batches: Mapping[Key, Sequence[Asked]]
    grid: Grid
    machine: str

    @classmethod
    def of(cls, description: Json, records: Iterable[Record], grid: Grid) -> "Upgrade":
        machine = ", ".join(map(str, description.get("about", {}).values()))
        batches: dict[Key, list[Asked]] = {}
        if old := {Key.of(record) for record in records if record["version"] == 1}:
            rows = (pair for each in grid.datasets for pair in old_rows(each))
            changed = {problem.place for row, problem in rows if row.request != problem.request}
            datasets = {each.name: each for each in grid.datasets}
            for key, _, problems in grid.batches():
                if key in old and changed.isdisjoint(each.place for each in problems):
                    batches[key] = asked_in(problems, datasets[key.data])
        return cls(batches, grid, machine)

    def records(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            if record["version"] != 1:
                yield record
            elif (asked := self.batches.get(Key.of(record))) and all(
                ran(each, asked) for each in record["trials"]
            ):
                trials = [self._trial(each, record["trials"][0], asked) for each in record["trials"]]
                timing = self.grid.timing if record["batch_size"] == 1 or self.grid.is_steady else OLD_TIMING
                yield record | {"machine": self.machine, "timing": timing, "trials": trials}

    def _trial(self, trial: Record, plain: Record, asked: Sequence[Asked]) -> Record:
        if "error" in trial:
            return trial
        requests = []
        for at, (request, (grading, prompt_end, _)) in enumerate(zip(trial["requests"], asked, strict=True)):
            own = request | grading.grade(
                request["text"], answer_in(request["text"], self.grid.target.tokenizer, prompt_end)
            )
            if own.get("agrees") and length(own) != (plains := length(plain["requests"][at])):
                own |= {"agrees": False, "difference": cut_at(min(length(own), plains))}
            requests.append(own)
        return trial | {"tokens": sum(map(length, requests)), "requests": requests}


def asked_in(problems: Sequence[Problem], dataset: Dataset) -> list[Asked]:
    """Returns an `Asked` for each request in a trial's order: all first turns, then all second ones, etc."""
    tokenizer = dataset.target.tokenizer
    return [
        Asked(
            each.grading_at(turn),
            dataset.encode(each.request)[-PROMPT_END:],
            excerpt(each.request, tokenizer) if each.is_long else None,
        )
        for turn in range(1 + max(len(each.later_turns) for each in problems))
        for each in problems
        if turn <= len(each.later_turns)
    ]


def ran(trial: Record, asked: Sequence[Asked]) -> bool:
    """Whether a stored trial failed or ran today's prompts. Version 1 could cut the start off a needle's."""
    return "error" in trial or (
        len(trial["requests"]) == len(asked)
        and all(
            each.excerpt in (None, request["prompt"])
            for request, each in zip(trial["requests"], asked, strict=True)
        )
    )


def length(request: Record) -> int:
    return 1 + request["rounds"] + request["accepted"]
