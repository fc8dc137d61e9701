"""The target writes its own answers. Each goes to disk as it ends, so a killed run loses only those in hand."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from specjax.engine import Engine, Request
from specjax.engine.source import Source
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import parse, write_text
from specjax.utils.progress import Bar, say
from specjax_train.examples import Example
from specjax_train.recipes import Recipe
from specjax_train.turns import LEAST_ANSWER

HEADER = {"format": "specjax responses", "version": 1}


class Question(NamedTuple):
    key: str  # of everything that decides the answer, so that runs can share a file
    request: Request


def answer(examples: Sequence[Example], source: Source, recipe: Recipe, path: Path) -> list[Example]:
    """Has the target answer each example that needs it, and drops answers too short to learn from."""
    if not any(each.is_unanswered for each in examples):
        return list(examples)
    model, known = source.checkpoint.fingerprint(), read_responses(path)
    questions = {index: ask(each, model, recipe) for index, each in enumerate(examples) if each.is_unanswered}
    missing = {key: request for key, request in questions.values() if key not in known}
    with path.open("a", encoding="utf-8") as file:
        for key, tokens in write(missing, source, recipe):
            print(json.dumps({"key": key, "token_ids": tokens}), file=file, flush=True)
            known[key] = np.array(tokens, np.int32)

    whole = [
        each._replace(tokens=np.append(each.tokens, known[questions[index].key]))
        if index in questions
        else each
        for index, each in enumerate(examples)
    ]
    usable = [each for each in whole if len(each.tokens) - each.start >= LEAST_ANSWER]
    if not usable:
        raise SpecjaxError(
            "there is nothing to train on: the model ended every answer at once; use other prompts"
        )
    if len(usable) < len(whole):
        say(f"turns left out, since the model ended its answer at once: {len(whole) - len(usable)}")
    return usable


def ask(example: Example, model: str, recipe: Recipe) -> Question:
    most = min(recipe.response_tokens, recipe.length - example.start)
    settings = [model, most, float(recipe.temperature), recipe.seed if recipe.temperature else None]
    key = hashlib.sha256(json.dumps(settings).encode() + example.tokens.astype("<i4").tobytes()).hexdigest()[
        :24
    ]
    request = Request(
        prompt_token_ids=example.tokens.tolist(),
        max_tokens=most,
        temperature=recipe.temperature,
        seed=int(key[:8], 16),
    )
    return Question(key, request)


def write(requests: dict[str, Request], source: Source, recipe: Recipe) -> Iterator[tuple[str, list[int]]]:
    if not requests:
        return
    keys, batch = list(requests), min(recipe.writing_batch, len(requests))
    engine = Engine(
        source,
        method="plain",
        batch_size=batch,
        max_context=recipe.length,
        dtype=recipe.dtype,
        backend=recipe.backend,
    )
    with Bar("Writing responses", len(keys)) as bar:
        for update in engine.stream(requests.values()):
            if update.completion:
                yield keys[update.index], update.completion.token_ids
                bar.advance()


def read_responses(path: Path) -> dict[str, np.ndarray]:
    """Reads the stored answers. It creates a missing file, and ends a line that a kill cut short."""
    if not path.exists() or path.stat().st_size == 0:
        write_text(path, json.dumps(HEADER) + "\n")
    known, line = {}, "\n"
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        if parse(file.readline(1000)) != HEADER:
            raise SpecjaxError(
                f"{path} is not a file of responses in version {HEADER['version']}; change responses_file"
            )
        for line in file:
            if isinstance(row := parse(line), dict) and is_response(row):
                known[row["key"]] = np.array(row["token_ids"], np.int32)
    if not line.endswith("\n"):
        with path.open("a", encoding="utf-8") as file:
            file.write("\n")
    return known


def is_response(row: dict) -> bool:
    tokens = row.get("token_ids")
    are_ids = isinstance(tokens, list) and all(type(token) is int and 0 <= token < 2**31 for token in tokens)
    return are_ids and isinstance(row.get("key"), str)
