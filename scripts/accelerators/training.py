"""Times a step of a paper-scale training recipe, on random tokens."""

import functools
import math
import statistics
import time
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from scripts.accelerators.jobs import DoesNotFit, Job, Measure, Row
from scripts.accelerators.sizes import CONFIGS, Training
from scripts.accelerators.weights import model_shapes, random_like
from specjax.cli.options import gather_values
from specjax.utils.fields import scalar_types
from specjax.utils.free_memory import free_bytes
from specjax_kernels import Backend
from specjax_train.batches import Drawn
from specjax_train.corpus import Example
from specjax_train.methods import TASKS
from specjax_train.programs import temporary_bytes, trace_step
from specjax_train.recipes import RECIPES
from specjax_train.steps import AXES, BY_RUN, EVERYWHERE, Fixed, Trainer, no_totals, shared

RECIPE_FOLDER = Path(__file__).resolve().parents[2] / "configs"
SEQUENCES = 2  # in a timed step. A recipe's own batch is more turns of the same loop, and takes far longer.
STEPS = 3  # of which the first warms up


def training_job(training: Training, backend: Backend) -> Job:
    key = {"method": training.method, "model": training.model}
    return Job("training", key, functools.partial(prepare, training, backend), seconds=15, compile_seconds=120)


def prepare(training: Training, backend: Backend, pool: Executor) -> Measure:
    kind, config = RECIPES[training.method], CONFIGS[training.model]
    values = gather_values(RECIPE_FOLDER / training.recipe, [], {}, scalar_types(kind)) | training.changes
    recipe = replace(kind(**values), batch_size=SEQUENCES, cache_bytes=0)
    task, mesh = TASKS[training.method].of(recipe, config), jax.sharding.Mesh([jax.devices()[:1]], AXES)
    trainer = Trainer(task, recipe, recipe.steps or 10**5, mesh, task.backend(backend))
    layout, random = trainer.layout, np.random.default_rng(0)
    texts: Any = [
        Example(text, 1, 0) for text in random.integers(config.vocab_size, size=(SEQUENCES, recipe.length))
    ]
    drawn = (
        Drawn(at, recipe.length, 1 + random.permutation(recipe.length - 2)[: layout.anchors])
        for at in range(SEQUENCES)
    )
    runs = [shared(layout.fill(texts, run)) for (run,) in layout.turns(list(drawn), 1)]
    batches = jax.device_put(runs, jax.NamedSharding(mesh, BY_RUN))

    model = model_shapes(training.model, trainer.backend)
    *traced, held = trace_step(trainer, model)
    compiling = [pool.submit(each.lower().compile) for each in (jax.jit(trainer.start).trace({}), *traced)]

    def measure() -> Row:
        start, teach, accumulate, update = (each.result() for each in compiling)
        needed, free, times = held + max(map(temporary_bytes, (teach, accumulate, update))), free_bytes(), []
        if needed > free:
            raise DoesNotFit(f"the step takes {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
        learning, graph, rest = start({})
        everywhere = jax.NamedSharding(mesh, EVERYWHERE)
        learning, fixed = jax.device_put((learning, Fixed(graph, rest, random_like(model))), everywhere)
        totals = no_totals(trainer, learning.weights)
        for _ in range(STEPS):
            before = time.perf_counter()
            for batch in batches:
                totals = accumulate(
                    trainer, totals, learning.weights, fixed, batch, teach(trainer, fixed.model, batch)
                )
            learning, totals, outcome = jax.block_until_ready(update(trainer, learning, totals))
            times.append(time.perf_counter() - before)
        if not math.isfinite(outcome.loss):
            raise RuntimeError("the loss was not finite")
        return {
            "sequences": SEQUENCES,
            "length": recipe.length,
            "seconds": statistics.mean(times[1:]),
            "gigabytes": needed / 1e9,
            "recipe_sequences": values["batch_size"],
        }

    return measure
