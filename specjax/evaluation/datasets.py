"""Loads a data set. It is checked once and read again for each context, so that no file is held whole."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from specjax.calibration.needles import needles
from specjax.data import BadRow, Data, Row, Tally, open_data
from specjax.engine import Request
from specjax.engine.request import encode, with_ids
from specjax.engine.source import Source
from specjax.evaluation.problems import Grading, Problem, Reader
from specjax.evaluation.turns import Turn
from specjax.utils.errors import SpecjaxError, quoted

NEEDLE = "needle"
NEEDLES, NEEDLE_ANSWER = 16, 32
NEEDLE_SEED = 1  # Calibration uses seed 0.
MOST_BYTES = 1 << 36  # in a file
MOST_TOKENS = 1 << 26  # in a prompt that has been checked already
MOST_CHARACTERS = 16  # in a token, on average over a long text
TURN_MARKS = 32  # tokens that a chat template may add to a turn


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except SpecjaxError as error:
        raise SpecjaxError(f"{place}: {error}") from error


@dataclasses.dataclass(frozen=True)
class Dataset:
    name: str
    data: Data | None  # None for needles
    reader: Reader
    target: Source
    limit: int | None
    count: int = 0
    notes: tuple[str, ...] = ()  # the files and fields that are left out
    is_long: bool = True  # whether its prompts are fitted to each context, rather than run as they are
    longest: int = 0  # tokens in a request, less those that the context decides

    @classmethod
    def open(cls, name: str, folder: Path, reader: Reader, target: Source, limit: int | None) -> "Dataset":
        """Opens a data set and checks every row, so that a bad one is found before any slow work."""
        if name == NEEDLE:
            answer = reader.defaults.get("max_tokens", NEEDLE_ANSWER)
            return cls(name, None, reader, target, limit, limit or NEEDLES, longest=answer)
        data = open_data(name, folder, MOST_BYTES)
        dataset, tally = cls(name, data, reader, target, limit), data.count_left_out(Tally())
        for row, _ in dataset.rows():
            tally.kept += 1
            for field in row.unknown:
                tally.note(f"rows whose field {quoted(field)} is ignored", row.place)
        if not tally.kept:
            raise SpecjaxError(f"{name} has no rows; write one JSON object a line")
        dataset, is_long, longest = replace(dataset, count=tally.kept, notes=tuple(tally.notes())), False, 0
        for problem in dataset._chosen():
            with naming(problem.place):
                is_long, longest = is_long or problem.is_long, max(longest, dataset._room_for(problem))
        return replace(dataset, is_long=is_long, longest=longest)

    def digest(self) -> str:
        """Hashes the records as they are stored, so that the digest outlasts changes in how they are read."""
        hashed = hashlib.sha256()
        for _, record in self.data.records() if self.data else ():
            given = {key: value for key, value in record.items() if value is not None}
            hashed.update(json.dumps(given, sort_keys=True, default=str).encode())
        return hashed.hexdigest()[:16]

    def rows(self) -> Iterator[tuple[Row, Problem]]:
        """Yields every row with its problem, whatever the limit."""
        for row in self.data.rows(self.reader.templates) if self.data else ():
            with naming(row.place):
                if isinstance(row, BadRow):
                    raise row.error
                problem = self.reader.problem(row)
            yield row, problem

    def problems(self, context: int | None) -> Iterator[Problem]:
        """Yields the problems to run, with long prompts fitted to at most `context` tokens."""
        if self.data is None:
            yield from self._needles(context or self.target.config.context_length)
            return
        for problem in self._chosen():
            if context is None or not problem.is_long:
                yield problem
                continue
            size = min(context, self.target.config.context_length - problem.request.max_tokens)
            yield from (
                self._passages(problem, size) if problem.is_book else [self._without_middle(problem, size)]
            )

    def _chosen(self) -> Iterator[Problem]:
        """Yields up to `limit` problems, spread evenly over the rows since benchmarks are sorted by task."""
        wanted = min(self.limit or self.count, self.count)
        return (each for index, (_, each) in enumerate(self.rows()) if index * wanted % self.count < wanted)

    def _room_for(self, problem: Problem) -> int:
        request, context = problem.request, self.target.config.context_length
        if problem.is_long:
            if request.max_tokens >= context:
                raise SpecjaxError(f"max_tokens leaves no room in the model's context of {context}; lower it")
            if not self._encode_part(request, lambda text: text.strip()[:100], context):
                raise SpecjaxError(f"system does not fit the model's context of {context} tokens; shorten it")
            return request.max_tokens
        if len(ids := self.encode(request, context)) >= context or not ids:
            raise SpecjaxError(f"the prompt does not fit the model's context of {context} tokens; shorten it")
        turn = Turn(problem, 0, request)
        while not turn.is_last:  # Answers may be of any length, so they are taken to be the shortest.
            turn = turn.after(".")
            if not 0 < len(self.encode(turn.request, context)) < context:
                raise SpecjaxError(
                    f"turn {turn.number + 1} does not fit the model's context of {context} tokens; shorten it"
                )
        later = (
            len(self.target.tokenizer.encode(turn)) + TURN_MARKS + request.max_tokens
            for turn in problem.later_turns
        )
        return len(ids) + request.max_tokens + sum(later)

    def encode(self, request: Request, most: int = MOST_TOKENS) -> list[int]:
        return encode(request, self.target.tokenizer, self.target.config.vocab_size, most) or []

    def _encode_part(self, request: Request, part: Callable[[str], str], most: int = MOST_TOKENS) -> list[int]:
        """Encodes a request with only a `part` of its long text, since the whole would be slow to tokenize."""
        if request.messages is None:
            return self.encode(replace(request, prompt=part(request.prompt or "")), most)
        *before, last = request.messages
        return self.encode(
            replace(request, messages=[*before, {**last, "content": part(last["content"])}]), most
        )

    def _without_middle(self, problem: Problem, size: int) -> Problem:
        half = MOST_CHARACTERS * size // 2
        ids = self._encode_part(problem.request, lambda text: text[:half] + text[max(half, len(text) - half) :])
        return replace(
            problem,
            request=with_ids(
                problem.request, ids[: size // 2] + ids[max(size // 2, len(ids) - (size + 1) // 2) :]
            ),
        )

    def _passages(self, book: Problem, size: int) -> Iterator[Problem]:
        """Yields a book's opening passage, or as many consecutive passages as it takes to reach the limit."""
        count = math.ceil((self.limit or 1) / self.count)
        tokenizer, text = self.target.tokenizer, (book.request.prompt or "")[: MOST_CHARACTERS * size * count]
        ids = [*tokenizer.encode(""), *itertools.islice(tokenizer.encode_lazily(text), size * count)]
        for index in range(max(1, min(count, len(ids) // size))):
            passage = with_ids(book.request, ids[index * size : (index + 1) * size])
            yield replace(book, id=f"{book.id}:{index}", request=passage)

    def _needles(self, context: int) -> Iterator[Problem]:
        """Yields needle problems that fit `context` without being cut.

        If the question and the chat template make one too long, all of them get less filler.
        """

        def made(filler: int) -> Iterator[tuple[list[int], str]]:
            return needles(self.target.tokenizer, self.count, filler, NEEDLE_SEED)

        filler = size = min(context, self.target.config.context_length - self.longest)
        while (over := max(len(ids) for ids, _ in made(filler)) - size) > 0:
            if filler <= 0:
                raise SpecjaxError(
                    f"a needle and its question take {size + over} tokens, but only {max(size, 0)} fit; "
                    "raise --context, or lower --max-tokens"
                )
            filler = max(0, filler - over)
        for index, (ids, value) in enumerate(made(filler)):
            request = Request(prompt_token_ids=ids, **{"max_tokens": NEEDLE_ANSWER, **self.reader.defaults})
            yield Problem(str(index), request, Grading((value,)), is_long=True)
