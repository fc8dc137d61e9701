"""Makes examples as format version 1 did, so that such a run resumes on the very tokens that it began with.

Version 1 knew fewer row shapes, took only an answer's text, and held rows out even if their prompts repeated.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from specjax.data import Data
from specjax.text.chat import Message, Messages, clean_message
from specjax.text.tokenizer import Tokenizer
from specjax.utils.errors import SpecjaxError
from specjax_train.corpus import Corpus, Example
from specjax_train.examples import in_held_groups, pieces_of
from specjax_train.recipes import Recipe
from specjax_train.turns import LEAST_ANSWER

ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
Turns = list[tuple[Messages, str | None]]  # what came before each answer, and its text


def read_examples(data: Sequence[Data], tokenizer: Tokenizer, recipe: Recipe) -> list[Example]:
    rows, examples, kept = list(usable_rows(data)), list[Example](), 0
    for index in np.random.default_rng(recipe.seed).permutation(len(rows)):
        if kept == recipe.max_rows:
            break
        with contextlib.suppress(SpecjaxError):
            if isinstance(row := rows[index], str):
                tokens = tokenizer.encode(row, special_tokens=False)
                new = pieces_of(tokens, len(examples), tokenizer, recipe.length)
            else:
                new = list(examples_of(row, len(examples), tokenizer, recipe))
            examples += new
            kept += bool(new)
    return examples


def hold_out(examples: Corpus, recipe: Recipe) -> tuple[Corpus, Corpus]:
    held = in_held_groups(examples.index["group"], recipe)
    return examples.select(~held), examples.select(held)


def usable_rows(data: Sequence[Data]) -> Iterator[Turns | str]:
    for file in (file for each in data for file in each.files):
        is_text = PurePath(file.name).suffix.lower() in (".txt", ".text", ".md")
        for _, record in dataclasses.replace(file, kind="text" if is_text else "json").records():
            with contextlib.suppress(SpecjaxError):
                if isinstance(record, dict) and (row := parse_row(record)):
                    yield row


def parse_row(record: dict[str, Any]) -> Turns | str:
    given = {key: value for key, value in record.items() if value not in (None, "", [])}
    answer: Any = next((given[name] for name in ("response", "completion", "answer") if name in given), [])
    is_chat = isinstance(answer, list) and all(isinstance(each, dict) for each in answer)
    reply = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer if is_chat else []
    system = [{"role": "system", "content": given["system"]}] if given.get("system") else []
    for key in ("messages", "conversations", "prompt"):
        if isinstance(given.get(key), list):
            return turns_of(system + given[key] + (reply if key == "prompt" else []))
    for key in ("prompt", "question"):
        if key in given:
            return turns_of([*system, {"role": "user", "content": given[key]}, *reply])
    return text if isinstance(text := given.get("text"), str) and text.strip() else ""


def turns_of(conversation: list[Any]) -> Turns:
    messages = list(map(as_message, conversation))
    return [
        (messages[:count], reply["content"] if reply else None)
        for count, (asked, reply) in enumerate(zip(messages, [*messages[1:], None], strict=False), 1)
        if asked["role"] in ("user", "tool") and asked["content"].strip()
        if reply is None or reply["role"] == "assistant"
    ]


def as_message(turn: Any) -> Message:
    """Cleans only the role and the content, since version 1 gave the template all else as it was stored."""
    if isinstance(turn, dict) and isinstance(speaker := turn.get("from"), str):
        turn = {"role": ROLES.get(speaker, speaker), "content": turn.get("value")}
    cleaned = clean_message(turn, "a turn")
    return turn | {"role": cleaned["role"], "content": cleaned["content"]}


def examples_of(turns: Turns, group: int, tokenizer: Tokenizer, recipe: Recipe) -> Iterator[Example]:
    template = tokenizer.chat_template
    render = template.compiled.render
    variables = {**template.special_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
    for before, text in turns:
        keeps = recipe.responses == "keep" and text is not None
        with contextlib.suppress(Exception):  # A template may fail in any way, and that turn was left out.
            prompt = tokenizer.encode(render(variables, messages=before), special_tokens=False)
            answer = tokenizer.encode(text or "", special_tokens=False) if keeps else []
            if len(prompt) <= recipe.length - LEAST_ANSWER and (not keeps or len(answer) >= LEAST_ANSWER):
                yield Example(np.array((prompt + answer)[: recipe.length], np.int32), len(prompt), group)
