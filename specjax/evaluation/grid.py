"""Every data set, at every context and batch size, cut into batches of requests."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from specjax.engine.sizing import rounded_context
from specjax.engine.source import Source
from specjax.evaluation.comparison import Comparison, batched
from specjax.evaluation.datasets import Dataset
from specjax.evaluation.machine import describe_machine
from specjax.evaluation.methods import Variant
from specjax.evaluation.problems import Problem
from specjax.evaluation.records import PREFILL_FIRST, STEADY_LOAD, VERSION, Key, Record


class EvalBatch(NamedTuple):
    """The requests that every method runs in turn, and that are stored together."""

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
    waves: int  # requests for each row in an `EvalBatch`
    repeats: int
    is_steady: bool  # each finished request is replaced at once; otherwise all rows start together

    @property
    def timing(self) -> str:
        return STEADY_LOAD if self.is_steady else PREFILL_FIRST

    def batches(self) -> Iterator[EvalBatch]:
        """Yields every batch to run, in an order that compiles each engine only once."""
        whole, long = self.target.config.context_length, [each for each in self.datasets if each.is_long]
        short = [each for each in self.datasets if not each.is_long]
        for context, datasets in [(None, short), *((each, long) for each in self.contexts or [whole])]:
            room = rounded_context((context or 0) + max((each.longest for each in datasets), default=2), whole)
            for batch, data, repeat in itertools.product(self.batch_sizes, datasets, range(self.repeats)):
                for index, some in enumerate(batched(data.problems(context), batch * self.waves)):
                    yield EvalBatch(Key(data.name, context, batch, repeat, index), room, some)

    def run(self, wanted: Callable[[Key], bool]) -> Iterator[Record]:
        """Runs each batch that is `wanted`, and yields its record."""
        batches = (batch for batch in self.batches() if wanted(batch.key))
        setup = {"machine": describe_machine(), "timing": self.timing}
        for shape, alike in itertools.groupby(batches, lambda batch: (batch.key.batch_size, batch.max_context)):
            makers = {name: each.maker(self.target, *shape) for name, each in self.methods.items()}
            comparison = Comparison(makers, self.target.tokenizer, shape[0], self.is_steady)
            for key, _, problems in alike:
                yield {"version": VERSION, **key._asdict(), **setup, "trials": comparison.run(problems)}
