"""Brings batches to the devices, with the frozen model's states for them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from specjax.models.transformer import Model
from specjax.utils.progress import Bar
from specjax_train.batches import Batch, Drawn, Run, Turn, in_order
from specjax_train.corpus import Examples
from specjax_train.steps import BY_RUN, Trainer, teach


class Feed:
    """The states of the first examples may be kept in host memory, so that later epochs skip the model."""

    def __init__(self, trainer: Trainer, model: Model, examples: Examples) -> None:
        self.examples, self._trainer, self._model, self._layout = examples, trainer, model, trainer.layout
        self._cache: dict[int, Any] = {}

    @property
    def cached(self) -> int:
        return len(self._cache)

    @functools.cached_property
    def token_bytes(self) -> int:
        """The size of one token's states."""
        states = teach.eval_shape(self._trainer, self._model, self._batch([[]] * self._trainer.runs))
        total = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(states))
        return total // (self._trainer.runs * self._layout.tokens)

    def fill_cache(self, room: int) -> int:
        """Keeps as many examples' states as fit in so many bytes, and returns the bytes that they take."""
        ends = np.cumsum(self.examples.lengths, dtype=np.int64) * self.token_bytes
        count = int(np.searchsorted(ends, room, "right")) if self.token_bytes else 0
        with Bar("Caching the model's states", count) as bar:
            for drawn in in_order(self.examples, count, 0, 0):
                for turn in self._layout.turns(drawn, self._trainer.runs):
                    states = jax.device_get(teach(self._trainer, self._model, self._batch(turn)))
                    for at, run in enumerate(turn):
                        for each, place in zip(run, places(run), strict=True):
                            self._cache[each.number] = jax.tree.map(
                                lambda x, at=(at, place): x[at].copy(), states
                            )
                            bar.advance()
        return int(ends[count - 1]) if count else 0

    def turns(self, drawn: Sequence[Drawn]) -> Iterator[tuple[Batch, Any]]:
        for is_cached in (True, False):
            some = [each for each in drawn if (each.number in self._cache) == is_cached]
            for turn in self._layout.turns(some, self._trainer.runs):
                batch = self._batch(turn)
                yield (
                    batch,
                    self._placed(self._cached, turn) if is_cached else teach(self._trainer, self._model, batch),
                )

    def _batch(self, turn: Turn) -> Batch:
        return self._placed(functools.partial(self._layout.fill, self.examples), turn)

    def _cached(self, run: Run) -> Any:
        def packed(like: np.ndarray, *each: np.ndarray) -> np.ndarray:
            padding = np.zeros((self._layout.tokens - sum(map(len, each)), *like.shape[1:]), like.dtype)
            return np.concatenate([*each, padding])

        return jax.tree.map(
            packed, next(iter(self._cache.values())), *(self._cache[each.number] for each in run)
        )

    def _placed(self, make: Callable[[Run], Any], turn: Turn) -> Any:
        """Makes the arrays of this host's runs, and joins them with the other hosts'."""
        sharding = jax.NamedSharding(self._trainer.mesh, BY_RUN)
        indices: Any = sharding.addressable_devices_indices_map((len(turn),)).values()
        made = {at: make(turn[at]) for at in {index[0].start or 0 for index in indices}}

        def joined(*leaves: np.ndarray) -> jax.Array:
            by_run = dict(zip(made, leaves, strict=True))
            shape = len(turn), *leaves[0].shape
            return jax.make_array_from_callback(shape, sharding, lambda at: by_run[at[0].start or 0][None])  # type: ignore[index]

        return jax.tree.map(joined, *made.values())


def places(run: Run) -> Iterator[slice]:
    offset = 0
    for each in run:
        yield slice(offset, offset := offset + each.length)
