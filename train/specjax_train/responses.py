"""The target writes its own answers. Each goes to disk as it ends, so a killed run loses only those in hand."""

import contextlib
import glob
import hashlib
import itertools
import json
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specjax.engine import Request
from specjax.engine.source import Source
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import parse, write_text
from specjax.utils.progress import Bar
from specjax_train.corpus import Corpus, Example
from specjax_train.recipes import Recipe
from specjax_train.turns import LEAST_ANSWER
from specjax_train.writers import write_answers

HEADER = {"format": "specjax responses", "version": 1}


class Responses:
    """Finds stored answers by their keys. The answers themselves stay on disk.

    The first host writes to the file that is named, and host N to one with `.N` after that name. Where
    two `paths` have an answer, the later one's counts.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files = [each for path in paths for each in of_all_hosts(path)]
        self._places: dict[str, tuple[int, int]] = {}
        self.notes: list[str] = []  # one for each file with lines that hold no answer
        for number, file in enumerate(self._files):
            damaged = []
            for line, key, offset in keys_in(file):
                if key is None:
                    damaged.append(line)
                else:
                    self._places[key] = number, offset
            if damaged:
                self.notes.append(
                    f"lines that hold no answer: {len(damaged)} (first: {file}, line {damaged[0]})"
                )

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def __getitem__(self, key: str) -> np.ndarray:
        number, offset = self._places[key]
        with self._files[number].open("rb") as file:
            file.seek(offset)
            return np.array(json.loads(file.readline())["token_ids"], np.int32)


def of_all_hosts(path: Path) -> list[Path]:
    if path.is_dir():
        raise SpecjaxError(f"{path} is a folder; set responses_file to a file")
    others = sorted(path.parent.glob(f"{glob.escape(path.name)}.*"))
    return [path] * path.exists() + [each for each in others if each.suffix[1:].isdecimal()]


def keys_in(path: Path) -> Iterator[tuple[int, str | None, int]]:
    """Yields each line's number, its key if it holds a whole answer, and where it begins."""
    with path.open("rb") as file:
        if (first := file.readline(1000)) and parse(first.decode("utf-8-sig", "replace")) != HEADER:
            raise SpecjaxError(
                f"{path} is not a file of responses, whose first line is {json.dumps(HEADER)}; "
                "change responses_file"
            )
        offset = len(first)
        for number, line in enumerate(file, 2):
            if isinstance(row := parse(line.decode("utf-8", "replace")), dict) and is_response(row):
                yield number, row["key"], offset
            elif line.strip():
                yield number, None, offset
            offset += len(line)


def is_response(row: dict) -> bool:
    tokens = row.get("token_ids")
    are_ids = isinstance(tokens, list) and all(type(token) is int and 0 <= token < 2**31 for token in tokens)
    return are_ids and isinstance(row.get("key"), str)


@contextlib.contextmanager
def appending(path: Path) -> Iterator[Any]:
    """Opens a file of responses. It creates a missing one, and ends a line that a kill cut short."""
    if not path.exists() or path.stat().st_size == 0:
        write_text(path, json.dumps(HEADER) + "\n")
    with path.open("ab+") as file:
        file.seek(-1, 2)
        file.write(b"" if file.read() == b"\n" else b"\n")
        yield file


def key_of(example: Example, model: str, recipe: Recipe) -> str:
    """Hashes everything that decides the answer, so that runs can share a file."""
    settings = [
        model,
        most_tokens(example, recipe),
        float(recipe.temperature),
        recipe.seed if recipe.temperature else None,
    ]
    return hashlib.sha256(json.dumps(settings).encode() + example.tokens.astype("<i4").tobytes()).hexdigest()[
        :24
    ]


def most_tokens(example: Example, recipe: Recipe) -> int:
    return min(recipe.response_tokens, recipe.length - example.start)


def missing(prompts: Corpus, source: Source, recipe: Recipe, known: Responses) -> dict[str, int]:
    """Returns the number of an example for each answer that has yet to be written."""
    model, unanswered = source.checkpoint.fingerprint(), np.flatnonzero(prompts.starts == prompts.lengths)
    keys = ((key_of(prompts[at], model, recipe), at) for at in map(int, unanswered))
    return {key: at for key, at in keys if key not in known}


def write(
    wanted: dict[str, int], prompts: Corpus, source: Source, recipe: Recipe, path: Path, host: tuple[int, int]
) -> None:
    """Writes the share of the `wanted` answers that falls to one `host`, given as its index and their count."""
    index, count = host
    # A model that is split runs on all hosts at once, and then only the first has to keep what it writes.
    share = (
        list(wanted.items())
        if recipe.tensor_parallel > 1
        else list(itertools.islice(wanted.items(), index, None, count))
    )

    def request(key: str, at: int) -> tuple[str, Request]:
        ids, most = (example := prompts[at]).tokens.tolist(), most_tokens(example, recipe)
        return key, Request(
            prompt_token_ids=ids, max_tokens=most, temperature=recipe.temperature, seed=int(key[:8], 16)
        )

    if not share:
        return
    own, lock = path.with_name(f"{path.name}.{index}") if index else path, threading.Lock()
    with appending(own) as file, Bar("Writing responses", len(share)) as bar:

        def keep(key: str, tokens: list[int]) -> None:
            with lock:
                if recipe.tensor_parallel == 1 or index == 0:
                    file.write(json.dumps({"key": key, "token_ids": tokens}).encode() + b"\n")
                    file.flush()
                bar.advance()

        write_answers(itertools.starmap(request, share), len(share), source, recipe, keep)


def answered(
    prompts: Corpus, source: Source, recipe: Recipe, known: Responses, notes: list[str]
) -> Iterator[Example]:
    """Yields the examples with their answers, but for those too short to learn from."""
    model, usable = source.checkpoint.fingerprint(), 0
    for each in prompts:
        if each.is_unanswered:
            if (key := key_of(each, model, recipe)) not in known:
                raise SpecjaxError("an answer that was written is missing; every host must see the same files")
            if (highest := (answer := known[key]).max(initial=0)) >= source.config.vocab_size:
                raise SpecjaxError(
                    f"the stored answer {key} holds the token {highest}, which the model lacks; "
                    "delete its line from the file of responses"
                )
            each = each._replace(tokens=np.append(each.tokens, answer)[: recipe.length])
        if len(each.tokens) - each.start >= LEAST_ANSWER:
            usable += 1
            yield each
    if not usable:
        raise SpecjaxError(
            "there is nothing to train on: the model ended every answer at once; use other prompts"
        )
    if usable < len(prompts):
        notes.append(f"turns left out, since the model ended its answer at once: {len(prompts) - usable}")
