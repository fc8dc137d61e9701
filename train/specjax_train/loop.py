"""The training loop, which every method shares."""

import contextlib
import dataclasses
import functools
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from specjax.models.transformer import Model
from specjax.utils.errors import SpecjaxError
from specjax.utils.free_memory import host_room
from specjax.utils.hosts import agree
from specjax.utils.progress import Bar, say
from specjax_train.batches import in_order, training_draws
from specjax_train.corpus import Examples
from specjax_train.events import Events
from specjax_train.feed import Feed
from specjax_train.plot import plot
from specjax_train.steps import (
    EVERYWHERE,
    Fixed,
    Learning,
    Totals,
    Trainer,
    accumulate,
    evaluate,
    no_totals,
    update,
)
from specjax_train.store import Best, Store
from specjax_train.task import Sums

CACHE_SHARE = 0.7  # the most that cached states take of the free host memory
MOST_SKIPPED = 5  # steps in a row
STOP, SAVE, GO_ON = range(3)  # in order of urgency


@dataclasses.dataclass
class Loop:
    """Every host runs it in lockstep. Only the first reads and writes the drafter and the log."""

    trainer: Trainer
    store: Store
    training: Examples
    held_out: Examples  # With none, the latest network counts as the best.
    export: Callable[[Any, Best], None]  # It is called with each network that is the best so far.
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    events: Events | None = None  # on the first host

    def run(self, model: Model, copied: Mapping[str, np.ndarray]) -> None:
        self.rows = self.store.rewind_log(done := agree(self.store.last_step()))
        with contextlib.ExitStack() as stack:
            if self.store.is_written_here:
                with self.store.writing(self.store.events / "events"):
                    self.events = stack.enter_context(contextlib.closing(Events(self.store.events)))
                    self.events.add(*self.rows)
            self._train(done, model, copied)

    def _train(self, done: int, model: Model, copied: Mapping[str, np.ndarray]) -> None:
        trainer, recipe = self.trainer, self.trainer.recipe
        everywhere = jax.NamedSharding(trainer.mesh, EVERYWHERE)
        learning, graph, rest = jax.jit(Trainer.start, out_shardings=everywhere)(trainer, copied)
        fixed = Fixed(graph, rest, model)
        training, held_out = (Feed(trainer, model, each) for each in (self.training, self.held_out))
        if done:
            say(f"resuming after step {done}")
            learning = jax.tree.map(
                lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=everywhere), learning
            )
            learning = self.store.restore(learning)
        if recipe.cache_bytes and done < trainer.steps and jax.process_count() == 1:
            room = min(recipe.cache_bytes, int(CACHE_SHARE * host_room()))
            taken = held_out.fill_cache(room)
            taken += training.fill_cache(room - taken)
            say(f"cached the model's states for {training.cached} of the sequences, in {taken / 1e9:.2f} GB")
        if done == 0:
            self._evaluate(done, learning, fixed, held_out)
        elif self.store.is_written_here and self.store.best() is None:
            say("the drafter is missing or damaged, so it is exported again from the checkpoint")
            losses = {row["step"]: row["held_out_loss"] for row in self.rows if "held_out_loss" in row}
            self._export(learning, fixed, Best(done, losses.get(done)))

        totals, saved = no_totals(trainer, learning.weights), time.monotonic()
        with Bar("Training", trainer.steps, done) as bar, caught(signal.SIGTERM) as terminated:
            for step in range(done + 1, trainer.steps + 1):
                learning, totals = self._step(step, learning, totals, fixed, training)
                bar.advance(f"loss {self.rows[-1].get('loss', math.nan):.3f}")
                # After a skipped step the weights may be at fault, so only an evaluation lets them be saved.
                is_due = time.monotonic() - saved >= 60 * recipe.checkpoint_minutes and "loss" in self.rows[-1]
                next_up = agree(STOP if terminated.is_set() else SAVE if is_due else GO_ON)
                if evaluates := step % recipe.evaluate_every == 0 or step == trainer.steps:
                    self._evaluate(step, learning, fixed, held_out)
                if evaluates or (next_up != GO_ON and "loss" in self.rows[-1]):
                    self.store.save(step, learning)
                    saved = time.monotonic()
                if next_up == STOP and step < trainer.steps:
                    say(f"stopped by SIGTERM; {self.store.what_is_left()}. Repeat the command to resume")
                    raise SystemExit(128 + signal.SIGTERM)
        if skipped := sum("skipped" in row for row in self.rows):
            say(f"steps skipped, since they were not finite: {skipped}")

    def _step(
        self, step: int, learning: Learning, totals: Totals, fixed: Fixed, feed: Feed
    ) -> tuple[Learning, Totals]:
        trainer, recipe, start = self.trainer, self.trainer.recipe, time.perf_counter()
        drawn = training_draws(feed.examples, trainer.layout.anchors, recipe.batch_size, recipe.seed, step - 1)
        for batch, states in feed.turns(drawn):
            # Waiting for the last turn keeps the host from queueing many turns' states on the device.
            totals = accumulate(trainer, jax.block_until_ready(totals), learning.weights, fixed, batch, states)
        learning, totals, outcome = update(trainer, learning, totals)
        figures = jax.device_get(outcome)._asdict()
        if all(map(math.isfinite, figures.values())):
            self._record(step, **figures, seconds=time.perf_counter() - start)
            return learning, totals
        steps = (row for row in reversed(self.rows) if "seconds" in row)
        if sum(1 for _ in itertools.takewhile(lambda row: "skipped" in row, steps)) + 1 >= MOST_SKIPPED:
            self._require_finite(f"in {MOST_SKIPPED} steps up to step {step}", figures)
        say(f"step {step} is skipped, since its loss or its gradient is not finite")
        self._record(step, skipped=1, seconds=time.perf_counter() - start)
        return learning, totals

    def _evaluate(self, step: int, learning: Learning, fixed: Fixed, feed: Feed) -> None:
        loss, length = self._measure(step, learning, fixed, feed) if self.held_out else (None, None)
        if not self.store.is_written_here:
            return
        new, best = Best(step, loss), self.store.best()
        if is_best := best is None or new.replaces(best):
            self._export(learning, fixed, new)
        with self.store.writing(self.store.plot):
            plot(self.rows, self.store.plot)
        if self.held_out:
            say(f"step {step}: held-out loss {loss:.4f}, accepted length {length:.2f}{' (best)' * is_best}")
        elif step:
            say(f"step {step}: training loss {self.rows[-1].get('loss', math.nan):.4f}")

    def _measure(self, step: int, learning: Learning, fixed: Fixed, feed: Feed) -> tuple[float, float]:
        trainer = self.trainer
        draws = in_order(feed.examples, len(feed.examples), trainer.layout.anchors, trainer.recipe.seed)
        turns = (turn for drawn in draws for turn in feed.turns(drawn))
        each = (jax.device_get(evaluate(trainer, learning.weights, fixed, *turn)) for turn in turns)
        sums = functools.reduce(Sums.plus, each)
        loss, length = float(sums.loss / sums.rows), float(1 + sums.accepted / sums.rounds)
        self._require_finite(f"at step {step}", {"held_out_loss": loss})
        self._record(step, held_out_loss=loss, held_out_accepted_length=length)
        return loss, length

    def _export(self, learning: Learning, fixed: Fixed, best: Best) -> None:
        self.export(nnx.merge(fixed.graph, learning.weights, fixed.rest), best)

    def _require_finite(self, when: str, figures: Mapping[str, Any]) -> None:
        for name, value in figures.items():
            if not math.isfinite(value):
                raise SpecjaxError(
                    f"the {name.replace('_', ' ')} is {value} {when}, and {self.store.what_is_left()}; "
                    "train again with a lower learning_rate or in float32, in a new --out"
                )

    def _record(self, step: int, **figures: Any) -> None:
        self.rows.append({"step": step} | {name: float(value) for name, value in figures.items()})
        if self.events:
            self.store.log(self.rows[-1])
            with self.store.writing(self.store.events):
                self.events.add(self.rows[-1])


@contextlib.contextmanager
def caught(number: signal.Signals) -> Iterator[threading.Event]:
    """Yields an event that the signal sets, in place of ending the process."""
    event = threading.Event()
    before = signal.signal(number, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(number, before)
