"""Every data set, at every context and batch size, cut into heats."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from specjax.engine.sizing import rounded_context
from specjax.engine.source import Source
from specjax.evaluation.datasets import Dataset
from specjax.evaluation.heats import VERSION, Field, Record
from specjax.evaluation.methods import Variant
from specjax.evaluation.problems import Problem


class Key(NamedTuple):
    data: str
    context: int | None
    batch_size: int
    repeat: int
    heat: int

    @classmethod
    def of(cls, record: Record) -> "Key":
        return cls(*(record[name] for name in cls._fields))


class Heat(NamedTuple):
    key: Key
    max_context: int
    problems: Sequence[Problem]


@dataclasses.dataclass(frozen=True)
class Grid:
    target: Source
    methods: Mapping[str, Variant]
    datasets: Sequence[Dataset]
    batch_sizes: Sequence[int]
    contexts: Sequence[int]
    waves: int  # requests for each row in a heat
    repeats: int

    def heats(self) -> Iterator[Heat]:
        """In an order that compiles each engine once."""
        whole, long = self.target.config.context_length, [each for each in self.datasets if each.is_long]
        short = [each for each in self.datasets if not each.is_long]
        for context, datasets in [(None, short), *((each, long) for each in self.contexts or [whole])]:
            room = rounded_context((context or 0) + max((each.longest for each in datasets), default=2), whole)
            for batch, data, repeat in itertools.product(self.batch_sizes, datasets, range(self.repeats)):
                for index, some in enumerate(batched(data.problems(context), batch * self.waves)):
                    yield Heat(Key(data.name, context, batch, repeat, index), room, some)

    def run(self, wanted: Callable[[int, Key], bool]) -> Iterator[Record]:
        """The record of each heat that is `wanted`, by its number and its key."""
        heats = (heat for number, heat in enumerate(self.heats()) if wanted(number, heat.key))
        for shape, alike in itertools.groupby(heats, lambda heat: (heat.key.batch_size, heat.max_context)):
            makers = {name: each.maker(self.target, *shape) for name, each in self.methods.items()}
            field = Field(makers, self.target.tokenizer.decode)
            for key, _, problems in alike:
                yield {"version": VERSION, **key._asdict(), "trials": field.heat(problems)}


def batched(problems: Iterator[Problem], size: int) -> Iterator[list[Problem]]:
    return iter(lambda: list(itertools.islice(problems, size)), [])
