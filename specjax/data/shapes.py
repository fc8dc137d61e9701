"""Makes a `Row` of a record. The record's own fields say which shape it has."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from specjax.data import longbench
from specjax.data.answers import answers_of
from specjax.data.chats import message, messages_of, split_reply, text_of
from specjax.data.passages import is_copy, passages_of
from specjax.data.rows import OPTIONS, SYNONYMS, BadRow, Row, RowError
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.fields import check_keys

IDS = ("id", "_id", "question_id", "task_id", "prompt_id")
PROMPTS = (
    "messages",
    "conversations",
    "turns",
    "prompt",
    "prompt_token_ids",
    "instruction",
    "question",
    "text",
)
ANSWERS = ("answers", "answer", "response", "completion")

# What each shape's data sets hold beside the prompt and the answer.
LABELS = {
    "turns": ("reference",),
    "alpaca": ("text",),  # the whole example again, in Alpaca's own template
    "question": ("title", "is_impossible", "plausible_answers"),
    "longbench": ("dataset", "length", "language", "all_classes"),
    "longbench_v2": ("domain", "sub_domain", "difficulty", "length"),
    "text": ("short_book_title", "publication_date", "url"),
}


class Fields(dict[str, Any]):
    """The fields of a record that have not been read yet.

    An empty value counts as missing, since tables export an empty cell as either null or an empty value.
    """

    def has(self, name: str) -> bool:
        return self.get(name) not in (None, "", [])

    def take(self, name: str) -> Any:
        return self.pop(name) if self.has(name) else None

    def text(self, name: str, default: str | None = None) -> str:
        if not isinstance(value := self.pop(name, default), str):
            raise RowError(f"the row lacks {name}" if value is None else f"{name} must be text")
        return value

    def joined(self, *names: str, beside: str = "") -> str:
        """Removes these fields and joins them as paragraphs, omitting any that the prompt `beside` holds."""
        parts = (passages_of(self.pop(name, ""), name) for name in names)
        return paragraphs(*(part for part in parts if not (beside and is_copy(part, beside))))


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def rows_of(records: Iterable[tuple[str, Any]], templates: Mapping[str, str]) -> Iterator[Row | BadRow]:
    for index, (place, record) in enumerate(each for nested in records for each in flattened(*nested)):
        name = id_of(record, index)
        try:
            yield Row(id=name, place=place, **parts_of(record, templates))
        except RowError as error:
            yield BadRow(name, place, error)


def flattened(place: str, record: Any) -> Iterator[tuple[str, Any]]:
    """Yields the record, or each question in it if it is nested as SQuAD's own files are.

    Those files nest questions in paragraphs, paragraphs in articles, and articles in `data`.
    """
    if isinstance(record, dict) and record.keys().isdisjoint(PROMPTS):
        for key in ("data", "paragraphs", "qas"):
            inner = record.get(key)
            if inner and isinstance(inner, list) and all(isinstance(each, dict) for each in inner):
                shared = {name: record[name] for name in ("title", "context") if name in record}
                for index, each in enumerate(inner):
                    yield from flattened(f"{place}, {key}[{index}]", shared | each)
                return
    yield place, record


def id_of(record: Any, index: int) -> Any:
    given = (record.get(key) for key in IDS) if isinstance(record, dict) else ()
    name = next((each for each in given if each is not None), str(index))
    return name if isinstance(name, str | int | float | list | dict) else str(name)  # Parquet has dates too.


def parts_of(record: Any, templates: Mapping[str, str]) -> dict[str, Any]:
    """Returns the keyword arguments for the record's `Row`."""
    if isinstance(record, RowError):
        raise record
    if not isinstance(record, dict):
        raise RowError('a row must be a JSON object, such as {"prompt": "Hello"}')
    fields = Fields({key: value for key, value in record.items() if value is not None})
    for synonym, name in SYNONYMS.items():
        if not fields.has(synonym):
            fields.pop(synonym, None)
        elif not fields.has(name) or fields[name] == fields[synonym]:
            fields[name] = fields.pop(synonym)
    parts = prompt_of(fields, templates)
    if parts["shape"] != "text":
        if fields.has("system") and "prompt_token_ids" not in parts:
            chat = parts.pop("messages", None) or [message("user", parts.pop("prompt"))]
            parts["messages"] = [*messages_of([message("system", fields.pop("system"))]), *chat]
        stored = fields.get("answers")
        parts |= references_of(fields, parts.get("reply"), ("output",) * (parts["shape"] == "alpaca"))
        if parts["shape"] == "longbench" and is_texts(stored):  # The next line of code may be a blank one.
            parts["answers"] = tuple(stored or ())
    known = (*IDS, "category", *OPTIONS, *LABELS.get(parts["shape"], ()))
    empty = [name for name in (*PROMPTS, *ANSWERS, "system", "history") if not fields.has(name)]
    unknown = tuple(name for name in fields if name not in known and name not in empty)
    return parts | {"fields": dict(fields), "unknown": unknown}


def prompt_of(fields: Fields, templates: Mapping[str, str]) -> dict[str, Any]:
    task = str(fields.get("dataset")).removesuffix("_e") if "context" in fields else None
    if "choice_A" in fields:
        return multiple_choice(fields, templates)
    # A mixture of data sets may name a task too, beside a question of its own.
    is_task = task in longbench.TASKS and "input" in fields
    if task and "dataset" in fields and (is_task or not any(map(fields.has, PROMPTS))):
        return longbench_task(task, fields, templates)
    for key in ("messages", "conversations", "prompt"):
        if fields.has(key) and isinstance(fields[key], list):
            return chat(fields.pop(key), fields, is_prompt=key == "prompt")
    if fields.has("turns") and isinstance(fields["turns"], list):
        return turns(fields.pop("turns"))
    if fields.has("prompt"):
        return plain_prompt(fields)
    if fields.has("prompt_token_ids"):
        return {"shape": "prompt", "prompt_token_ids": fields.pop("prompt_token_ids")}
    if fields.has("question"):
        return question(fields)
    if fields.has("instruction"):
        return alpaca(fields)
    if fields.has("text"):
        return {"shape": "text", "text": fields.text("text")}
    if is_texts(fields.get("data")):  # In UltraChat's own files, the user and the assistant take turns.
        return chat(list(map(message, itertools.cycle(("user", "assistant")), fields.pop("data"))), fields)
    raise no_prompt(fields)


def no_prompt(fields: Fields) -> RowError:
    for name in PROMPTS:
        if name in fields:
            return RowError(
                f"{name} must be a list, written as JSON" if fields.has(name) else "the prompt is empty"
            )
    return RowError(
        "the row has no prompt, messages, conversations, turns, instruction, question or text",
        f"its fields are {quoted(list(fields))}",
    )


def is_texts(value: Any) -> bool:
    return bool(value) and isinstance(value, list) and all(isinstance(each, str) for each in value)


def chat(conversation: list[Any], fields: Fields, is_prompt: bool = False) -> dict[str, Any]:
    for key in ("response", "completion", "answer") if is_prompt else ():  # TRL keeps the answer's turns apart.
        if isinstance(fields.get(key), list) and all(isinstance(each, dict) for each in fields[key]):
            conversation = conversation + fields.pop(key)
    messages = messages_of(conversation)
    if isinstance(prompt := fields.get("prompt"), str):  # UltraChat repeats the first turn here.
        asked = (text_of(each).strip() for each in messages if each["role"] == "user")
        if "prompt_id" in fields or prompt.strip() in asked:
            del fields["prompt"]
    if fields.get("continue_final_message") or fields.get("add_generation_prompt") is False:
        return {"shape": "chat", "messages": messages}
    before, reply = split_reply(messages)
    return {"shape": "chat", "messages": before, "reply": reply}


def turns(given: list[Any]) -> dict[str, Any]:
    """Reads a list of the user's turns. Each is a text or, in Arena-Hard, an object with a `content`."""
    texts = [each.get("content") if isinstance(each, dict) and len(each) == 1 else each for each in given]
    if not is_texts(texts):
        raise RowError("turns must be a list of texts")
    return {"shape": "turns", "prompt": texts[0], "later_turns": tuple(texts[1:])}


def plain_prompt(fields: Fields) -> dict[str, Any]:
    prompt = fields.text("prompt")
    before = fields.joined("instruction", "context", "passage", beside=prompt)
    return {
        "shape": "prompt",
        "prompt": paragraphs(before, prompt, fields.joined("question", "input", beside=prompt)),
    }


def question(fields: Fields) -> dict[str, Any]:
    asked = fields.text("question")
    prompt = paragraphs(asked, fields.joined("input", beside=asked))
    if context := fields.joined("context", "passage"):
        prompt = longbench.fill(longbench.QUESTION, {"context": context, "input": prompt})
    return {"shape": "question", "prompt": paragraphs(fields.joined("instruction", beside=asked), prompt)}


def alpaca(fields: Fields) -> dict[str, Any]:
    """Reads the prompt of a row in Alpaca's format.

    Dolly calls the input `context`, and LLaMA-Factory adds earlier pairs of turns as `history`.
    """
    prompt = paragraphs(fields.text("instruction"), fields.joined("input", "context", "passage"))
    if not (history := fields.take("history")):
        return {"shape": "alpaca", "prompt": prompt}
    if not isinstance(history, list) or not all(is_texts(pair) and len(pair) == 2 for pair in history):
        raise RowError("history must be a list of pairs of texts")
    texts = [*itertools.chain(*history), prompt]
    return {"shape": "alpaca", "messages": list(map(message, itertools.cycle(("user", "assistant")), texts))}


def longbench_task(name: Any, fields: Fields, templates: Mapping[str, str]) -> dict[str, Any]:
    try:
        check_keys([name], longbench.TASKS, "LongBench task")
    except SpecjaxError as error:
        raise RowError("not a task of LongBench", str(error)) from error
    task, blanks = (
        longbench.TASKS[name],
        {"context": fields.text("context"), "input": str(fields.pop("input", ""))},
    )
    return {
        "shape": "longbench",
        "prompt": longbench.fill(templates.get(name, task.template), blanks),
        "task": name,
        "task_options": {"raw": task.raw, "max_tokens": task.max_tokens},
    }


def multiple_choice(fields: Fields, templates: Mapping[str, str]) -> dict[str, Any]:
    names = "context", "question", *(f"choice_{letter}" for letter in "ABCD")
    blanks = {name: fields.text(name).strip() for name in names}
    return {
        "shape": "longbench_v2",
        "prompt": longbench.fill(templates.get("v2", longbench.MULTIPLE_CHOICE), blanks),
        "task_options": {"max_tokens": longbench.MULTIPLE_CHOICE_TOKENS},
    }


def references_of(fields: Fields, reply: Mapping[str, Any] | None, more: tuple[str, ...]) -> dict[str, Any]:
    """Takes the row's reference answers and its reply out of `fields`.

    A row may have both a short `answer` to score by and a whole `response` to train on.
    """
    found = {}
    for name in (*ANSWERS, *more):
        if name in fields and (answers := answers_of(fields[name])) is not None:
            found[name] = answers
            del fields[name]
    if reply is None:
        whole = (found.get(name) for name in ("response", "completion", *more, "answer", "answers"))
        reply = next((message("assistant", each[0]) for each in whole if each), None)
    said = answers_of(text_of(reply)) if reply else ()
    return {"answers": found.get("answers") or found.get("answer") or said, "reply": reply}
