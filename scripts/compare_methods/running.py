"""Runs a heat's methods as engines, which take short turns at the same requests from a stored prefill."""

import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from scripts.common.decoding import Rounds
from scripts.common.documents import Document, chat, document
from scripts.common.timing import interleave
from scripts.compare_methods.heats import START, Heat, method
from specjax import Engine
from specjax.engine.core_request import CoreRequest
from specjax.engine.source import Source
from specjax.evaluation.records import Record
from specjax.utils.files import read_text

TOKENS, TURN = 96, 16  # for each row
ROOM = 256  # tokens after a document, for the question and the answer


class Bench:
    """Makes the engines and the prompts for one target. The engines share its weights."""

    def __init__(self, model: str, data: Path, out: Path) -> None:
        self.source, self._data, self._out = functools.cache(Source), data, out
        self.target = self.source(model)

    def engine(self, context: int, batch: int = 1, **settings: Any) -> Engine:
        if small := settings.get("draft_model"):
            settings["draft_model"] = self.source(small)
        if trained := settings.get("drafter"):
            settings["drafter"] = self._out / trained
        settings |= {"max_context": context + ROOM, "batch_size": batch, "kv_tokens": batch * (context + ROOM)}
        engine = Engine(self.target, prompt_cache=self._out / "prompts", **settings)
        engine.warm_up()
        return engine

    def document(self, book: str, context: int) -> Document:
        return document(self.target.tokenizer, read_text(self._data / f"books/{book}.txt"), START, context)

    def prompt(self, book: str, context: int, question: str) -> list[int]:
        return chat(self.target.tokenizer, self.document(book, context).text, question)


class Answering:
    """One engine at work on one batch. It counts rounds only while every row still runs."""

    def __init__(self, engine: Engine, prompts: Sequence[list[int]]) -> None:
        self._core, self._emitted = engine.core, 0
        # An earlier answer must not give `auto` its drafts.
        self.requests = [CoreRequest(each, len(each) + 2 * TOKENS, share_output=False) for each in prompts]
        self._core.prefill_first = True
        for request in self.requests:
            self._core.add(request)
        while not all(request.output for request in self.requests):
            self._core.step()
        assert self._core.prompt_cache is not None
        self._core.prompt_cache.folder.flush()  # Its writes would take a core from the timed rounds.

    def run_until(self, tokens: int) -> Rounds:
        infos, start = {}, time.perf_counter()
        while self._emitted < tokens * len(self.requests) and len(self._core.running) == len(self.requests):
            for output in self._core.step():
                infos[id(output.info)] = output.info
                self._emitted += len(output.tokens)
        return Rounds(tuple(infos.values()), time.perf_counter() - start)

    def close(self) -> None:
        for request in self.requests:
            self._core.abort(request)


def race(engines: Mapping[str, Engine], prompts: Sequence[list[int]]) -> dict[str, Record]:
    """Returns each method's counts and seconds for one batch."""
    sides = {name: Answering(engine, prompts) for name, engine in engines.items()}
    turns = interleave({name: each.run_until for name, each in sides.items()}, range(TURN, TOKENS + 1, TURN))
    records = {}
    for name, side in sides.items():
        side.close()
        rounds, pairs = Rounds.joined(turns[name]), zip(side.requests, sides["plain"].requests, strict=True)
        rejections = sum(
            np.count_nonzero((info.emitted > 0) & (info.emitted <= info.drafted)) for info in rounds.infos
        )
        records[name] = {
            **{key: rounds.total(key) for key in ("emitted", "accepted", "kv_bytes_read", "host_bytes_read")},
            "seconds": rounds.seconds,
            "rounds": rounds.verifications,
            "rejections": int(rejections),
            "same": all(a == b for own, plain in pairs for a, b in zip(own.output, plain.output, strict=False)),
        }
    return records


def run_heat(bench: Bench, heat: Heat, missing: Sequence[tuple[int, int]]) -> Iterator[Record]:
    """Yields a record for each of these contexts and turns."""
    methods = {"plain": method("plain"), **heat.methods}
    engines = {
        name: bench.engine(max(heat.contexts), heat.batch, **each.settings) for name, each in methods.items()
    }
    for context, turn in missing:
        prompts = [bench.prompt(book, context, question) for book, question in heat.prompts(turn)]
        yield {"context": context, "turn": turn, "methods": race(engines, prompts)}
