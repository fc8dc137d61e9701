"""Turns rows of data into token sequences, and holds some of them out."""

import collections
import heapq
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int

from specjax.data import BadRow, Data, Row, RowError, Tally
from specjax.data.rows import reason_of
from specjax.data.tally import LATER_TURNS
from specjax.engine.source import Source
from specjax.text.tokenizer import Tokenizer
from specjax.utils.errors import SpecjaxError
from specjax_train.corpus import Corpus, Example, write_corpus
from specjax_train.recipes import Recipe
from specjax_train.turns import LEAST_ANSWER, Turn, encode_turn, turns_of

PAST_MAX_ROWS = "past max_rows"


def read_examples(
    data: Sequence[Data], source: Source, recipe: Recipe, tally: Tally, scratch: Path
) -> Iterator[Example]:
    """Yields the examples in the data's order, from one pass over it. Those to be answered hold only prompts.

    Each row draws a seeded lot, and the `max_rows` highest are kept. A row is tokenised only if it would be
    kept so far, and waits on disk in `scratch`.
    """
    random, count = np.random.default_rng(recipe.seed), 0
    best: list[tuple[float, int, int, collections.Counter[str]]] = []  # lot, examples' range, notes

    def candidates() -> Iterator[Example]:
        nonlocal count
        for row in rows_of(data, tally):
            lot, own = random.random(), Tally()
            if (is_full := len(best) == recipe.max_rows) and lot < best[0][0]:
                tally.skip(PAST_MAX_ROWS)
                continue
            try:
                new = examples_of(row, count, source, recipe, own)
            except SpecjaxError as error:
                tally.skip(reason_of(error), row.place)
                continue
            if is_full:
                heapq.heappop(best)
                tally.skip(PAST_MAX_ROWS)
            else:
                tally.kept += 1
            if recipe.max_rows:
                heapq.heappush(best, (lot, count, count + len(new), own.noted))
            else:
                tally.noted += own.noted
            count += len(new)
            yield from new

    if recipe.max_rows:
        with tempfile.TemporaryDirectory(dir=scratch, prefix="rows-") as folder:
            waiting = write_corpus(Path(folder, "rows.tokens"), candidates())
            for _, first, end, notes in sorted(best, key=lambda each: each[1]):
                tally.noted += notes
                yield from map(waiting.__getitem__, range(first, end))
    else:
        yield from candidates()
    if not count:
        names = ", ".join(each.name for each in data)
        raise SpecjaxError(f"there is nothing to train on in {names}: {'; '.join(tally.lines())}")


def rows_of(data: Sequence[Data], tally: Tally) -> Iterator[Row]:
    for each in data:
        each.count_left_out(tally)
        for row in each.rows():
            if isinstance(row, BadRow):
                tally.skip(row.error.reason, row.place)
            else:
                yield row


def examples_of(row: Row, group: int, source: Source, recipe: Recipe, tally: Tally) -> list[Example]:
    if row.text is not None:
        return pieces_of(list(source.tokenizer.encode_lazily(row.text)), group, source.tokenizer, recipe.length)
    examples, errors, keeps = [], [], recipe.responses == "keep"
    for request, reply in turns_of(row):
        try:
            tokens, start = encode_turn(Turn(request, reply if keeps else None), source, recipe.length)
        except SpecjaxError as error:
            errors.append(error)
            continue
        if len(tokens) > recipe.length:
            tally.note("answers cut at length")
        if keeps and reply is None:
            tally.note("answers that the data lacks, which the model writes")
        examples.append(Example(np.array(tokens[: recipe.length], np.int32), start, group))
    if not examples:
        raise errors[0]
    tally.noted.update(f"turns left out of kept rows, for {reason_of(error)}" for error in errors)
    tally.noted.update([LATER_TURNS] * len(row.later_turns))
    return examples


def pieces_of(tokens: list[int], group: int, tokenizer: Tokenizer, length: int) -> list[Example]:
    """Cuts a plain text into examples of up to `length` tokens. Each starts with BOS, if the model has one."""
    opening = tokenizer.encode("")[:1]
    step = length - len(opening)
    pieces = [opening + tokens[first : first + step] for first in range(0, len(tokens), step)]
    if len(pieces[0] if pieces else ()) <= LEAST_ANSWER:
        raise RowError(f"a text of under {LEAST_ANSWER + 1} tokens")
    return [
        Example(np.array(piece, np.int32), 1, group + index)
        for index, piece in enumerate(pieces)
        if len(piece) > LEAST_ANSWER
    ]


def in_held_groups(groups: Int[np.ndarray, " examples"], recipe: Recipe) -> np.ndarray:
    """Picks `held_out` of the groups, but never more than a fifth of them. Returns a mask of their examples."""
    shuffled = np.random.default_rng(recipe.seed).permutation(np.unique(groups))
    return np.isin(groups, shuffled[: min(recipe.held_out, len(shuffled) // 5)])


def hold_out(examples: Corpus, recipe: Recipe) -> tuple[Corpus, Corpus]:
    """Splits the examples into those to train on and those held out. No prompt is in both.

    Rows that end in the same prompt are one group. An opening that other rows share, such as a greeting, is
    trained on.
    """
    groups, prompts = examples.index["group"], examples.index["prompt"]
    lasts = np.searchsorted(groups, groups, "right") - 1  # Groups ascend.
    chosen = in_held_groups(prompts[lasts], recipe)
    held = chosen & ~np.isin(prompts, prompts[~chosen])
    return examples.select(~held), examples.select(held)
