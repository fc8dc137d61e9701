"""Prepares and starts a training run. Whatever can be refused is checked before the slow parts."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specjax.data import Data, open_data
from specjax.engine.compilation import enable_compilation_cache
from specjax.engine.settings import Settings
from specjax.engine.source import Source
from specjax.models.json_files import read_json
from specjax.models.load import parse_backend, parse_dtype, weight_bytes
from specjax.models.parallel import TensorParallel
from specjax.networks.layout import describe_drafter, parse_drafter
from specjax.networks.tensors import count_weights, to_tensors
from specjax.utils.errors import SpecjaxError
from specjax.utils.free_memory import require_memory, reuse_freed_memory
from specjax.utils.progress import say
from specjax_train import version1
from specjax_train.examples import Example, digest, hold_out, read_examples
from specjax_train.loop import Loop
from specjax_train.methods import TASKS
from specjax_train.recipes import FREE_KEYS, Recipe
from specjax_train.responses import answer
from specjax_train.steps import AXIS, Trainer
from specjax_train.store import Store

BYTES_A_WEIGHT = 16  # itself, its gradient and Adam's two moments


def run(method: str, recipe: Recipe, names: Sequence[str], out: Path) -> None:
    reuse_freed_memory()
    store = Store(out)
    version, source, mesh = store.version(), Source(recipe.model), make_mesh(recipe)
    if recipe.length > source.config.context_length:
        raise SpecjaxError(
            f"length is past the model's context; set it to {source.config.context_length} or less"
        )
    task: Any = TASKS[method].of(recipe, source.config)
    backend = task.backend(parse_backend(recipe.backend, [source.config]))
    examples = examples_for(version, list(map(open_data, names)), source, recipe)
    needed = weight_bytes(
        TensorParallel(source.config), parse_dtype(recipe.dtype)
    ) + BYTES_A_WEIGHT * count_weights(task.config)
    require_memory(
        needed, mesh.size, "the model and the optimiser", "use a smaller model, or a smaller drafter"
    )

    checkpoint, weights = source.checkpoint, source.checkpoint.open_weights()
    fingerprint, original = checkpoint.fingerprint(), read_json(checkpoint.folder / "config.json")
    description = describe_drafter(task.config, recipe.model, fingerprint, original)
    # The config is read back from its JSON form, so that training relies on nothing that config.json cannot
    # say.
    task = dataclasses.replace(task, config=parse_drafter(description))
    settled = {key: value for key, value in dataclasses.asdict(recipe).items() if key not in FREE_KEYS}
    identity = {"method": method, "the model": fingerprint, **settled, "the data": digest(examples)}
    with store.opened(identity):
        enable_compilation_cache()
        responses = Path(recipe.responses_file).expanduser() if recipe.responses_file else store.responses
        with store.writing(responses):
            examples = answer(examples, source, recipe, responses)
        store.add_settings({"the answers": digest(examples)})
        split = (version1.hold_out if version == 1 else hold_out)(examples, recipe)
        training, held_out = (task.sequences(each, recipe.length) for each in split)
        if not training:
            raise SpecjaxError("all of the text fits the sinks and the window, so no slot is needed; give more")
        steps = recipe.steps or math.ceil(recipe.epochs * len(training) / recipe.batch_size)
        tokens = sum(len(each.tokens) for each in training)
        say(f"{steps} steps on {len(training)} sequences of {tokens:,} tokens; {len(held_out)} held out")
        if not held_out and version == 1:
            say("with none held out, this run's held-out figures are of training sequences")
            held_out = training[: Recipe.held_out]
        elif not held_out:
            say("with none held out there are no held-out figures, and the last step is kept")

        loop = Loop(
            Trainer(task, recipe, steps, mesh),
            store,
            training,
            held_out,
            export=lambda network, best: store.export(description, to_tensors(network, weights), best),
        )
        if store.last_step() < steps or store.best() is None:
            copied = task.copied(weights, training)
            loop.run(source.load(Settings(dtype=recipe.dtype), backend), copied)
        if (step := store.kept_step()) == 0:
            say("training never lowered the held-out loss, so the drafter is untrained; give more data")
        say(f"done: kept step {step}; use it with --drafter {out}")


def examples_for(version: int, data: Sequence[Data], source: Source, recipe: Recipe) -> list[Example]:
    if version == 1:
        say("this run is of version 1, so its rows are read and held out as they were when it began")
        return version1.read_examples(data, source.tokenizer, recipe)
    examples, tally = read_examples(data, source, recipe)
    for line in tally.lines():
        say(line)
    return examples


def make_mesh(recipe: Recipe) -> jax.sharding.Mesh:
    """Takes the recipe's number of devices, or by default as many as a batch can keep busy."""
    available = jax.local_devices()
    count = recipe.devices or min(len(available), math.ceil(recipe.batch_size / recipe.micro_batch))
    if count > len(available):
        raise SpecjaxError(f"devices is {count}, but JAX sees {len(available)}; lower it")
    return jax.sharding.Mesh(np.array(available[:count]), (AXIS,))
