"""A data set: checked once, and then read again for each context, so that no file is ever held whole."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from specjax.calibration.needles import needles
from specjax.engine import Request
from specjax.engine.request import encode, with_ids
from specjax.engine.source import Source
from specjax.errors import SpecjaxError
from specjax.evaluation.data_files import find_files, rows_of
from specjax.evaluation.problems import Problem, Reader
from specjax.files import Readable

NEEDLE = "needle"
NEEDLES, NEEDLE_ANSWER = 16, 32
MOST_CHARACTERS = 16  # in a token, on average over a long text
TURN_MARKS = 32  # tokens that a chat template may add to a turn


@dataclasses.dataclass(frozen=True)
class Dataset:
    name: str
    files: Sequence[Readable]
    reader: Reader
    target: Source
    limit: int | None
    count: int = 0
    digest: str = ""
    is_long: bool = True  # it runs at each context; otherwise its prompts are as they are
    longest: int = 0  # tokens in a request, less those that the context decides

    @classmethod
    def open(cls, name: str, folder: Path, reader: Reader, target: Source, limit: int | None) -> "Dataset":
        """Reads every row, so that a bad one is found before anything slow."""
        if name == NEEDLE:
            answer = reader.defaults.get("max_tokens", NEEDLE_ANSWER)
            return cls(name, (), reader, target, limit, limit or NEEDLES, longest=answer)
        data, count, hashed = cls(name, find_files(name, folder), reader, target, limit), 0, hashlib.sha256()
        for _, problem in data._all():
            hashed.update(ascii((problem.request, problem.later_turns, problem.references)).encode())
            count += 1
        if not count:
            raise SpecjaxError(f"{name} has no rows; write one JSON object a line")
        data, is_long, longest = replace(data, count=count), False, 0
        for place, problem in data._chosen():
            try:
                is_long, longest = is_long or problem.is_long, max(longest, data._room_for(problem))
            except SpecjaxError as error:
                raise SpecjaxError(f"{place}: {error}") from error
        return replace(data, digest=hashed.hexdigest()[:16], is_long=is_long, longest=longest)

    def problems(self, context: int | None) -> Iterator[Problem]:
        """With prompts of up to `context` tokens, if they are long ones."""
        if not self.files:
            yield from self._needles(context or self.target.config.context_length)
            return
        for _, problem in self._chosen():
            if context is None or not problem.is_long:
                yield problem
                continue
            size = min(context, self.target.config.context_length - problem.request.max_tokens)
            yield from (
                self._passages(problem, size) if problem.is_book else [self._without_middle(problem, size)]
            )

    def _all(self) -> Iterator[tuple[str, Problem]]:
        for index, (place, row) in enumerate(each for file in self.files for each in rows_of(file)):
            try:
                yield place, self.reader.problem(row, index)
            except SpecjaxError as error:
                raise SpecjaxError(f"{place}: {error}") from error

    def _chosen(self) -> Iterator[tuple[str, Problem]]:
        """A `limit` is spread evenly, since benchmarks are sorted by task."""
        wanted = min(self.limit or self.count, self.count)
        return (each for index, each in enumerate(self._all()) if index * wanted % self.count < wanted)

    def _room_for(self, problem: Problem) -> int:
        request, context = problem.request, self.target.config.context_length
        if problem.is_long:
            if request.max_tokens >= context:
                raise SpecjaxError(f"max_tokens leaves no room in the model's context of {context}; lower it")
            self._encode(replace(request, prompt=(request.prompt or "").strip()[:100]))
            return request.max_tokens
        if len(ids := self._encode(request, context)) >= context or not ids:
            raise SpecjaxError(f"the prompt does not fit the model's context of {context} tokens; shorten it")
        later = (
            len(self.target.tokenizer.encode(turn)) + TURN_MARKS + request.max_tokens
            for turn in problem.later_turns
        )
        return len(ids) + request.max_tokens + sum(later)

    def _encode(self, request: Request, most: int = 2**26) -> list[int]:
        return encode(request, self.target.tokenizer, self.target.config.vocab_size, most) or []

    def _without_middle(self, problem: Problem, size: int) -> Problem:
        text, half = problem.request.prompt or "", MOST_CHARACTERS * size // 2
        ids = self._encode(replace(problem.request, prompt=text[:half] + text[max(half, len(text) - half) :]))
        return replace(
            problem,
            request=with_ids(
                problem.request, ids[: size // 2] + ids[max(size // 2, len(ids) - (size + 1) // 2) :]
            ),
        )

    def _passages(self, book: Problem, size: int) -> Iterator[Problem]:
        """One from its start, or as many in a row as it takes to reach the limit."""
        count = math.ceil((self.limit or 1) / self.count)
        ids = self._encode(
            replace(book.request, prompt=(book.request.prompt or "")[: MOST_CHARACTERS * size * count])
        )
        for index in range(max(1, min(count, len(ids) // size))):
            passage = with_ids(book.request, ids[index * size : (index + 1) * size])
            yield replace(book, id=f"{book.id}:{index}", request=passage)

    def _needles(self, context: int) -> Iterator[Problem]:
        size = min(context, self.target.config.context_length - self.longest)
        # Calibration's needles have seed 0.
        for index, (ids, value) in enumerate(needles(self.target.tokenizer, self.count, size, seed=1)):
            request = Request(
                prompt_token_ids=ids[-size:], **{"max_tokens": NEEDLE_ANSWER, **self.reader.defaults}
            )
            yield Problem(str(index), request, references=(value,))
