"""Turns rows of data into token sequences, and holds some of them out."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from specjax.data import BadRow, Data, Row, RowError, Tally
from specjax.data.rows import reason_of
from specjax.data.tally import LATER_TURNS
from specjax.engine.source import Source
from specjax.text.tokenizer import Tokenizer
from specjax.utils.errors import SpecjaxError
from specjax_train.recipes import Recipe
from specjax_train.turns import LEAST_ANSWER, Turn, encode_turn, turns_of


class Example(NamedTuple):
    tokens: Int[np.ndarray, " length"]
    start: int  # where the answer begins
    group: int  # Turns of one conversation repeat each other, so they are held out together.

    @property
    def is_unanswered(self) -> bool:
        return self.start == len(self.tokens)

    @property
    def prompt(self) -> bytes:
        """The tokens by which two examples count as having the same prompt. For plain text, these are all."""
        return (self.tokens[: self.start] if self.start > 1 else self.tokens).tobytes()


def read_examples(data: Sequence[Data], source: Source, recipe: Recipe) -> tuple[list[Example], Tally]:
    """Reads the examples in a seeded order. Those that the target is to answer hold only their prompts."""
    tally, examples, rows = Tally(), list[Example](), list[Row]()
    for each in data:
        each.count_left_out(tally)
        for row in each.rows():
            if isinstance(row, BadRow):
                tally.skip(row.error.reason, row.place)
            else:
                rows.append(row)
    refused = {}
    for index in np.random.default_rng(recipe.seed).permutation(len(rows)):
        if tally.kept == recipe.max_rows:
            tally.skip("past max_rows")
            continue
        try:
            examples += examples_of(rows[index], len(examples), source, recipe, tally)
            tally.kept += 1
        except SpecjaxError as error:
            refused[index] = reason_of(error), rows[index].place
    for index in sorted(refused):
        tally.skip(*refused[index])
    if not examples:
        names = ", ".join(each.name for each in data)
        raise SpecjaxError(f"there is nothing to train on in {names}: {'; '.join(tally.lines())}")
    return examples, tally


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


def held_groups(examples: Sequence[Example], recipe: Recipe) -> set[int]:
    """Picks `held_out` of the groups of examples, but never more than a fifth of them."""
    groups = np.random.default_rng(recipe.seed).permutation(sorted({each.group for each in examples}))
    return set(groups[: min(recipe.held_out, len(groups) // 5)].tolist())


def hold_out(examples: Sequence[Example], recipe: Recipe) -> tuple[list[Example], list[Example]]:
    """Splits the examples into those to train on and those held out. No prompt is in both.

    Rows that end in the same prompt are one group. An opening that other rows share, such as a greeting, is
    trained on.
    """
    lasts = {each.group: each for each in examples}
    firsts: dict[bytes, int] = {}
    merged = {group: firsts.setdefault(last.prompt, group) for group, last in lasts.items()}
    examples = [each._replace(group=merged[each.group]) for each in examples]
    groups = held_groups(examples, recipe)
    prompts = {each.prompt for each in examples if each.group in groups}
    prompts.difference_update(each.prompt for each in examples if each.group not in groups)
    training = [each for each in examples if each.prompt not in prompts]
    return training, [each for each in examples if each.prompt in prompts]


def digest(examples: Sequence[Example]) -> str:
    hashed = hashlib.sha256()
    for tokens, start, _ in examples:
        hashed.update(np.array([len(tokens), start], "<i4").tobytes() + tokens.astype("<i4").tobytes())
    return hashed.hexdigest()[:16]
