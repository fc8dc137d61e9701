"""Draws each step's sequences and anchors from the step's number, so that a resumed run needs no cursor.

Every host makes the same plan from the lengths alone, and reads only the tokens of its own devices.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax_train.corpus import Examples

ORDER, ANCHORS, HELD_OUT = range(3)  # streams of one seed


class Batch(NamedTuple):
    """One device's sequences, packed into a flat run of tokens, and the anchors drawn from them.

    An anchor is a place in the run. A group of them ascends within one sequence, and a part is as many groups
    as are computed at once. Lengths and anchors of 0 are padding, which comes last.
    """

    tokens: Int[Array, " tokens"]
    lengths: Int[Array, " sequences"]
    anchors: Int[Array, "parts groups anchors"]

    @property
    def offsets(self) -> Int[Array, " sequences"]:
        return jnp.cumsum(self.lengths, dtype=jnp.int32) - self.lengths


class Drawn(NamedTuple):
    number: int  # of the example
    length: int
    anchors: Int[np.ndarray, " anchors"]  # places in the example


Run: TypeAlias = list[Drawn]  # what goes into one `Batch`
Turn: TypeAlias = list[Run]  # what the devices take at once; gradients add up over a step's turns


class Layout(NamedTuple):
    """The sizes of a `Batch`."""

    tokens: int
    sequences: int
    anchors: int  # drawn from each sequence
    group: int  # anchors in a group
    groups: int  # in a part
    spread: int  # A group's anchors lie fewer than this many tokens apart.

    @property
    def parts(self) -> int:
        """Enough for any run. A group ends with its sequence, when it is full, or at its spread."""
        full = min(self.tokens, self.sequences * self.anchors) // self.group
        return -(-(self.sequences + full + self.tokens // self.spread) // self.groups)

    def turns(self, drawn: Sequence[Drawn], devices: int) -> list[Turn]:
        """Packs sequences into few turns. The longest go first, each to the emptiest run with room for it."""
        least = max(-(-sum(each.length for each in drawn) // self.tokens), -(-len(drawn) // self.sequences))
        runs: list[Run] = [[] for _ in range(least + -least % devices)]
        sizes = [0] * len(runs)
        for each in sorted(drawn, key=lambda each: -each.length):
            roomy = (at for at, run in enumerate(runs) if len(run) < self.sequences)
            at = min(roomy, key=sizes.__getitem__, default=None)
            if at is None or sizes[at] + each.length > self.tokens:
                at = len(runs)
                runs += [[] for _ in range(devices)]
                sizes += [0] * devices
            runs[at].append(each)
            sizes[at] += each.length
        return [runs[first : first + devices] for first in range(0, len(runs), devices)]

    def fill(self, examples: Examples, run: Run) -> Batch:
        tokens, lengths = np.zeros(self.tokens, np.int32), np.zeros(self.sequences, np.int32)
        anchors = np.zeros((self.parts * self.groups, self.group), np.int32)
        offset, rows = 0, iter(anchors)
        for at, (number, length, own) in enumerate(run):
            tokens[offset : offset + length], lengths[at] = examples[number].tokens, length
            left = offset + np.sort(own)
            while len(left):
                size = min(self.group, int(np.searchsorted(left, left[0] + self.spread)))
                next(rows)[:size], left = left[:size], left[size:]
            offset += length
        return Batch(tokens, lengths, anchors.reshape(self.parts, self.groups, -1))  # type: ignore[arg-type]


def draw(examples: Examples, numbers: Iterable[int], anchors: int, random: np.random.Generator) -> list[Drawn]:
    sizes = ((int(at), int(examples.starts[at]), int(examples.lengths[at])) for at in numbers)
    return [Drawn(at, end, random.permutation(np.arange(start, end - 1))[:anchors]) for at, start, end in sizes]


@functools.lru_cache(maxsize=2)
def epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, ORDER, epoch]).permutation(count)


def training_draws(examples: Examples, anchors: int, size: int, seed: int, step: int) -> list[Drawn]:
    places = (divmod(number, len(examples)) for number in range(step * size, (step + 1) * size))
    numbers = (epoch_order(seed, epoch, len(examples))[index] for epoch, index in places)
    return draw(examples, numbers, anchors, np.random.default_rng([seed, ANCHORS, step]))


def in_order(examples: Examples, count: int, anchors: int, seed: int) -> Iterator[list[Drawn]]:
    """Yields the first `count` examples, some at a time. Their anchors are the same in every call."""
    random, numbers = np.random.default_rng([seed, HELD_OUT]), iter(range(count))
    while some := list(itertools.islice(numbers, 512)):
        yield draw(examples, some, anchors, random)
