"""Draws each step's sequences and anchors from the step's number, so that a resumed run needs no cursor."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from specjax_train.examples import Example
from specjax_train.task import Batch

ORDER, ANCHORS, HELD_OUT = range(3)  # streams of one seed


class Layout(NamedTuple):
    """The shape of a batch, `[turns, width, ...]`.

    A turn is a micro-batch that the devices share, and gradients add up over the turns.
    """

    turns: int
    width: int
    length: int
    anchors: int

    def fill(self, examples: Sequence[Example], random: np.random.Generator) -> Batch:
        size = self.turns * self.width
        arrays: Any = [np.zeros((size, *rest), np.int32) for rest in ([self.length], [], [self.anchors])]
        tokens, lengths, anchors = arrays
        for row, each in enumerate(examples):
            tokens[row, : len(each.tokens)], lengths[row] = each.tokens, len(each.tokens)
            chosen = random.permutation(np.arange(each.start, len(each.tokens) - 1))[: self.anchors]
            anchors[row, : len(chosen)] = chosen
        return Batch(*(each.reshape(self.turns, self.width, *each.shape[1:]) for each in arrays))


@functools.lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(count)


def training_batch(examples: Sequence[Example], layout: Layout, size: int, seed: int, step: int) -> Batch:
    places = (divmod(number, len(examples)) for number in range(step * size, (step + 1) * size))
    chosen = [examples[epoch_order(seed, epoch, len(examples))[index]] for epoch, index in places]
    return layout.fill(chosen, np.random.default_rng([seed, ANCHORS, step]))


def held_out_batches(examples: Sequence[Example], layout: Layout, seed: int) -> Iterator[Batch]:
    """Yields the held-out sequences in batches of one turn. They are the same at every evaluation."""
    random = np.random.default_rng([seed, HELD_OUT])
    for first in range(0, len(examples), layout.width):
        yield layout._replace(turns=1).fill(examples[first : first + layout.width], random)
