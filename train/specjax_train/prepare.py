"""Turns a run's data into sequences on disk, once. A restart finds them by the files' sizes and times."""

import dataclasses
import hashlib
import json
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from specjax.data import Data, Tally
from specjax.engine.source import Source
from specjax.utils.errors import SpecjaxError
from specjax.utils.hosts import agree, first_hosts
from specjax.utils.progress import say
from specjax_train import responses, version1
from specjax_train.corpus import Corpus, open_corpus, write_corpus
from specjax_train.examples import read_examples
from specjax_train.recipes import Recipe
from specjax_train.responses import Responses
from specjax_train.store import Store, wait_for_all

# The keys of a recipe on which the sequences depend.
DATA_KEYS = "seed", "max_rows", "length", "responses", "response_tokens", "temperature"


def prepare(data: Sequence[Data], source: Source, recipe: Recipe, store: Store) -> Corpus:
    """Only the first host reads the data. Every host writes answers."""
    version = store.version()
    name = first_hosts(stamp(data, source, recipe, version) if store.is_written_here else "")
    path = store.sequences / f"prompts-{name}.tokens"
    if store.is_written_here:
        if (prompts := open_corpus(path)) is None:
            with store.writing(path):
                prompts = tokenise(path, data, source, recipe, version)
        for line in prompts.notes:
            say(line)
        store.add_settings({"the data": prompts.digest})
    corpus = answer(from_first_host(path), source, recipe, store)
    if store.is_written_here:
        store.add_settings({"the answers": corpus.digest})
        store.drop_sequences(but=name)
    return corpus


def stamp(data: Sequence[Data], source: Source, recipe: Recipe, version: int) -> str:
    """Hashes all that the sequences depend on. The model's small files hold its tokenizer and its template."""

    def of_file(path: Any) -> list[Any]:
        if isinstance(path, zipfile.Path):
            return [path.at, *of_file(Path(str(path.root.filename)))]
        return [os.fspath(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns]

    files = [file.path for each in data for file in each.files]
    files += sorted(
        each for each in source.checkpoint.folder.iterdir() if each.suffix != ".safetensors" and each.is_file()
    )
    settings = [version, source.checkpoint.fingerprint(), *map(dataclasses.asdict(recipe).get, DATA_KEYS)]
    return hashlib.sha256(json.dumps([settings, *map(of_file, files)]).encode()).hexdigest()[:16]


def tokenise(path: Path, data: Sequence[Data], source: Source, recipe: Recipe, version: int) -> Corpus:
    if version == 1:
        note = "this run is of version 1, so its rows are read and held out as they were when it began"
        return write_corpus(path, version1.read_examples(data, source.tokenizer, recipe), [note])
    tally = Tally()
    return write_corpus(path, read_examples(data, source, recipe, tally, path.parent), tally.lines())


def answer(prompts: Corpus, source: Source, recipe: Recipe, store: Store) -> Corpus:
    """Has the target answer each example that needs it."""
    if (prompts.starts < prompts.lengths).all():
        return prompts
    path = prompts.path.with_name(prompts.path.name.replace("prompts", "answered"))
    if not agree(open_corpus(path) is not None):
        file = Path(recipe.responses_file).expanduser() if recipe.responses_file else store.responses
        files = list(dict.fromkeys([file, store.responses]))  # The run's own answers come last, and so win.
        wanted = responses.missing(prompts, source, recipe, known := Responses(files))
        for line in known.notes if wanted and store.is_written_here else ():
            say(line)
        del known  # Its keys are read again below, with the new ones.
        wait_for_all("reading the responses")
        with store.writing(file):
            responses.write(wanted, prompts, source, recipe, file, (jax.process_index(), jax.process_count()))
        wait_for_all("writing the responses")
        if store.is_written_here:
            notes = list[str]()
            examples = responses.answered(prompts, source, recipe, Responses(files), notes)
            with store.writing(path):
                write_corpus(path, examples, notes)
    for line in (corpus := from_first_host(path)).notes:
        say(line)
    return corpus


def from_first_host(path: Path) -> Corpus:
    wait_for_all(path.name)
    if (corpus := open_corpus(path)) is None:
        raise SpecjaxError(
            f"cannot read {path}, which the first host wrote; every host must see the same --out"
        )
    return corpus
