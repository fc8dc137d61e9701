"""Times a step of a paper-scale training recipe, on random tokens."""

import functools
import math
import statistics
import time
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from scripts.accelerators.jobs import DoesNotFit, Job, Measure, Row
from scripts.accelerators.sizes import CONFIGS, Training
from scripts.accelerators.weights import model_shapes, random_like
from scripts.common.random_models import with_sharding
from specjax.cli.options import gather_values
from specjax.utils.fields import scalar_types
from specjax.utils.free_memory import free_bytes
from specjax_kernels import Backend
from specjax_train.examples import Example
from specjax_train.methods import TASKS
from specjax_train.recipes import RECIPES
from specjax_train.steps import AXIS, BY_SEQUENCE, EVERYWHERE, Fixed, Trainer, train_step

RECIPE_FOLDER = Path(__file__).resolve().parents[2] / "configs"
SEQUENCES = 2  # in a timed step. A recipe's own batch is more turns of the same loop, and takes far longer.
STEPS = 3  # of which the first warms up


def training_job(training: Training, backend: Backend) -> Job:
    key = {"method": training.method, "model": training.model}
    return Job("training", key, functools.partial(prepare, training, backend), seconds=15, compile_seconds=120)


def prepare(training: Training, backend: Backend, pool: Executor) -> Measure:
    kind, config = RECIPES[training.method], CONFIGS[training.model]
    values = gather_values(RECIPE_FOLDER / training.recipe, [], {}, scalar_types(kind)) | training.changes
    recipe, mesh = replace(kind(**values), batch_size=SEQUENCES), jax.sharding.Mesh(jax.devices()[:1], (AXIS,))
    trainer = Trainer(TASKS[training.method].of(recipe, config), recipe, recipe.steps or 10**5, mesh)
    everywhere, random = jax.NamedSharding(mesh, EVERYWHERE), np.random.default_rng(0)
    texts = random.integers(config.vocab_size, size=(SEQUENCES, recipe.length))
    batch = trainer.layout.fill([Example(text, 1, group) for group, text in enumerate(texts)], random)
    batch = jax.device_put(batch, jax.NamedSharding(mesh, BY_SEQUENCE))

    model = model_shapes(training.model, trainer.task.backend(backend))
    starting = jax.jit(trainer.start).lower({})
    learning, graph, rest = starting.out_info
    stepping = train_step.lower(
        trainer, *with_sharding((learning, Fixed(graph, rest, model)), everywhere), batch
    )
    start, step = pool.submit(starting.compile), pool.submit(stepping.compile)

    def measure() -> Row:
        needed, free, times = program_bytes(step.result()), free_bytes(), []
        if needed > free:
            raise DoesNotFit(f"the step takes {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
        learning, graph, rest = start.result()({})
        learning, fixed = jax.device_put((learning, Fixed(graph, rest, random_like(model))), everywhere)
        for _ in range(STEPS):
            before = time.perf_counter()
            learning, sums, _, _ = jax.block_until_ready(step.result()(trainer, learning, fixed, batch))
            times.append(time.perf_counter() - before)
        if not math.isfinite(sums.loss):
            raise RuntimeError("the loss was not finite")
        return {
            "sequences": SEQUENCES,
            "length": recipe.length,
            "seconds": statistics.mean(times[1:]),
            "gigabytes": needed / 1e9,
            "recipe_sequences": values["batch_size"],
        }

    return measure


def program_bytes(program: jax.stages.Compiled) -> int:
    if (sizes := program.memory_analysis()) is None:
        return 0
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return int(sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + results)
