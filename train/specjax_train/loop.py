"""The training loop, which every method shares."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from specjax.models.transformer import Model
from specjax.utils.errors import SpecjaxError
from specjax.utils.progress import Bar, say
from specjax_train.batches import held_out_batches, training_batch
from specjax_train.examples import Example
from specjax_train.plot import plot
from specjax_train.steps import EVERYWHERE, Fixed, Learning, Trainer, evaluate, train_step
from specjax_train.store import Best, Store
from specjax_train.task import Sums


@dataclasses.dataclass
class Loop:
    trainer: Trainer
    store: Store
    training: Sequence[Example]
    held_out: Sequence[Example]  # With none, the latest network counts as the best.
    export: Callable[[Any, Best], None]  # It is called with each network that is the best so far.
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def run(self, model: Model, copied: Mapping[str, np.ndarray]) -> None:
        trainer, recipe, done = self.trainer, self.trainer.recipe, self.store.last_step()
        everywhere = jax.NamedSharding(trainer.mesh, EVERYWHERE)
        learning, graph, rest = jax.jit(Trainer.start, out_shardings=everywhere)(trainer, copied)
        fixed, self.rows = Fixed(graph, rest, jax.device_put(model, everywhere)), self.store.rewind_log(done)
        if done:
            say(f"resuming after step {done}")
            learning = jax.tree.map(
                lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=everywhere), learning
            )
            learning = self.store.restore(learning)
        if done == 0:
            self._evaluate(done, learning, fixed)
        elif self.store.best() is None:
            say("the drafter is missing or damaged, so it is exported again from the checkpoint")
            losses = {row["step"]: row["held_out_loss"] for row in self.rows if "held_out_loss" in row}
            self._export(learning, fixed, Best(done, losses.get(done)))

        with Bar("Training", trainer.steps, done) as bar:
            for step in range(done + 1, trainer.steps + 1):
                learning = self._step(step, learning, fixed)
                bar.advance(f"loss {self.rows[-1]['loss']:.3f}")
                if step % recipe.evaluate_every == 0 or step == trainer.steps:
                    self._evaluate(step, learning, fixed)
                    self.store.save(step, learning)

    def _step(self, step: int, learning: Learning, fixed: Fixed) -> Learning:
        trainer, recipe, start = self.trainer, self.trainer.recipe, time.perf_counter()
        batch = training_batch(self.training, trainer.layout, recipe.batch_size, recipe.seed, step - 1)
        learning, *results = train_step(trainer, learning, fixed, batch)
        sums, norm, rate = jax.device_get(results)
        self._record(
            step,
            loss=sums.loss / sums.rows,
            gradient_norm=norm,
            learning_rate=rate,
            seconds=time.perf_counter() - start,
        )
        return learning

    def _evaluate(self, step: int, learning: Learning, fixed: Fixed) -> None:
        loss, length = self._measure(step, learning, fixed) if self.held_out else (None, None)
        new, best = Best(step, loss), self.store.best()
        if is_best := best is None or new.replaces(best):
            self._export(learning, fixed, new)
        with self.store.writing(self.store.plot):
            plot(self.rows, self.store.plot)
        if self.held_out:
            say(f"step {step}: held-out loss {loss:.4f}, accepted length {length:.2f}{' (best)' * is_best}")
        elif step:
            say(f"step {step}: training loss {self.rows[-1]['loss']:.4f}")

    def _measure(self, step: int, learning: Learning, fixed: Fixed) -> tuple[float, float]:
        batches = held_out_batches(self.held_out, self.trainer.layout, self.trainer.recipe.seed)
        each = (evaluate(self.trainer, learning.weights, fixed, batch) for batch in batches)
        sums = jax.device_get(functools.reduce(Sums.plus, each))
        loss, length = float(sums.loss / sums.rows), float(1 + sums.accepted / sums.rounds)
        self._record(step, held_out_loss=loss, held_out_accepted_length=length)
        return loss, length

    def _export(self, learning: Learning, fixed: Fixed, best: Best) -> None:
        self.export(nnx.merge(fixed.graph, learning.weights, fixed.rest), best)

    def _record(self, step: int, **figures: Any) -> None:
        """Logs a step's figures. One that is not finite stops the run, before it can be saved."""
        for name, value in figures.items():
            if not math.isfinite(value):
                raise SpecjaxError(
                    f"the {name.replace('_', ' ')} is {value} at step {step}, and {self.store.what_is_left()}; "
                    "train again with a lower learning_rate or in float32, in a new --out"
                )
        self.rows.append({"step": step} | {name: float(value) for name, value in figures.items()})
        self.store.log(self.rows[-1])
