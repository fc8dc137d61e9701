"""From rows to token sequences, some of them held out."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from specjax.errors import SpecjaxError
from specjax.text.tokenizer import Tokenizer
from specjax_train.recipes import Recipe
from specjax_train.rows import Row, Tally, Turn, UnusableError, read_file

LEAST_ANSWER = 2  # tokens: an anchor, and one to predict


class Example(NamedTuple):
    tokens: Int[np.ndarray, " length"]
    start: int  # where the answer begins
    group: int  # Turns of one conversation repeat each other, so they are held out together.

    @property
    def is_unanswered(self) -> bool:
        return self.start == len(self.tokens)


def read_examples(paths: Sequence[Path], tokenizer: Tokenizer, recipe: Recipe) -> tuple[list[Example], Tally]:
    """In a seeded order. Those that the target is to answer hold only their prompts."""
    tally, examples = Tally(), list[Example]()
    rows = [row for path in paths for row in read_file(path, tally)]
    refused = {}
    for index in np.random.default_rng(recipe.seed).permutation(len(rows)):
        place, row = rows[index]
        if tally.kept == recipe.max_rows:
            tally.skip("past max_rows")
            continue
        try:
            examples += examples_of(row, len(examples), tokenizer, recipe, tally)
            tally.kept += 1
        except UnusableError as reason:
            refused[index] = str(reason), place
    for index in sorted(refused):
        tally.skip(*refused[index])
    if not examples:
        raise SpecjaxError(
            f"there is nothing to train on in {', '.join(map(str, paths))}: {'; '.join(tally.lines())}"
        )
    return examples, tally


def examples_of(row: Row, group: int, tokenizer: Tokenizer, recipe: Recipe, tally: Tally) -> list[Example]:
    if isinstance(row, str):
        return pieces_of(row, group, tokenizer, recipe.length)
    examples, reasons = [], []
    for turn in row:
        try:
            tokens, start = encode_turn(turn, tokenizer, recipe)
        except UnusableError as reason:
            reasons.append(str(reason))
            continue
        if len(tokens) > recipe.length:
            tally.noted["answers cut at length"] += 1
        examples.append(Example(np.array(tokens[: recipe.length], np.int32), start, group))
    if not examples:
        raise UnusableError(reasons[0])
    tally.noted.update(f"turns left out of kept rows, for {reason}" for reason in reasons)
    return examples


def encode_turn(turn: Turn, tokenizer: Tokenizer, recipe: Recipe) -> tuple[list[int], int]:
    keeps = recipe.responses == "keep" and turn.answer is not None
    try:
        prompt = tokenizer.encode_within(turn.before, recipe.length)
        answer = tokenizer.encode(turn.answer or "", special_tokens=False) if keeps else []
    except SpecjaxError as error:
        raise UnusableError(str(error)) from error
    if prompt is None or len(prompt) > recipe.length - LEAST_ANSWER:
        raise UnusableError("a prompt that leaves no room within length")
    if keeps and len(answer) < LEAST_ANSWER:
        raise UnusableError(f"an answer of under {LEAST_ANSWER} tokens")
    return prompt + answer, len(prompt)


def pieces_of(text: str, group: int, tokenizer: Tokenizer, length: int) -> list[Example]:
    """Each piece starts as the text does, with any BOS."""
    try:
        tokens = tokenizer.encode(text, special_tokens=False)
    except SpecjaxError as error:
        raise UnusableError(str(error)) from error
    opening = tokenizer.encode("")[:1]
    step = length - len(opening)
    pieces = [opening + tokens[first : first + step] for first in range(0, len(tokens), step)]
    if len(pieces[0] if pieces else ()) <= LEAST_ANSWER:
        raise UnusableError(f"a text of under {LEAST_ANSWER + 1} tokens")
    return [
        Example(np.array(piece, np.int32), 1, group + index)
        for index, piece in enumerate(pieces)
        if len(piece) > LEAST_ANSWER
    ]


def hold_out(examples: Sequence[Example], recipe: Recipe) -> tuple[list[Example], list[Example]]:
    """Those to train on, and the others: of `held_out` groups, and at most a fifth of them."""
    groups = np.random.default_rng(recipe.seed).permutation(sorted({each.group for each in examples}))
    held = set(groups[: min(recipe.held_out, len(groups) // 5)].tolist())
    return [each for each in examples if each.group not in held], [
        each for each in examples if each.group in held
    ]


def digest(examples: Sequence[Example]) -> str:
    hashed = hashlib.sha256()
    for tokens, start, _ in examples:
        hashed.update(np.array([len(tokens), start], "<i4").tobytes() + tokens.astype("<i4").tobytes())
    return hashed.hexdigest()[:16]
