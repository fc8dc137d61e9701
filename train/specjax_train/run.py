"""Prepares and starts a training run. Whatever can be refused is checked before the slow parts."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.data import open_data
from specjax.engine.compilation import enable_compilation_cache
from specjax.engine.source import Source
from specjax.models.abstract import abstract_model
from specjax.models.json_files import Json, read_json
from specjax.models.load import parse_backend, parse_dtype, read_model
from specjax.models.parallel import TensorParallel
from specjax.models.sizes import weight_bytes
from specjax.networks.folder import DrafterFolder, open_drafter
from specjax.networks.layers import variables
from specjax.networks.layout import describe_drafter, parse_drafter
from specjax.networks.tensors import count_weights, to_tensors
from specjax.utils import hosts
from specjax.utils.errors import SpecjaxError
from specjax.utils.free_memory import free_bytes, require_memory, reuse_freed_memory
from specjax.utils.progress import say
from specjax_kernels import Backend
from specjax_train import version1
from specjax_train.examples import hold_out
from specjax_train.loop import Loop
from specjax_train.methods import TASKS
from specjax_train.prepare import prepare
from specjax_train.programs import temporary_bytes, trace_step
from specjax_train.recipes import Recipe, settled_keys
from specjax_train.steps import AXES, Trainer
from specjax_train.store import Store

BYTES_A_WEIGHT = 16  # itself, its gradient and Adam's two moments


@dataclasses.dataclass(frozen=True)
class Setup:
    source: Source
    trainer: Trainer  # whose steps are not yet known
    original: Json  # the model's config.json
    first: DrafterFolder | None  # the drafter to start from


def set_up(method: str, recipe: Recipe) -> Setup:
    source, mesh = Source(recipe.model), make_mesh(recipe)
    if recipe.length > source.config.context_length:
        raise SpecjaxError(
            f"length is past the model's context; set it to {source.config.context_length} or less"
        )
    first = open_drafter(recipe.init) if recipe.init else None
    if first and first.config.method != method:
        raise SpecjaxError(
            f"init is a drafter for {first.config.method}, not {method}; train that, or name another"
        )
    task: Any = TASKS[method].of(recipe, source.config, first and first.config)
    backend = task.backend(parse_backend(recipe.backend, [source.config]))
    original = read_json(source.checkpoint.folder / "config.json")
    return Setup(source, Trainer(task, recipe, recipe.steps or 1, mesh, backend), original, first)


def dry_run(method: str, recipe: Recipe) -> None:
    """Compiles a step from shapes alone, and says what it takes of each device's memory."""
    setup = set_up(method, recipe)
    trainer, parallel = setup.trainer, TensorParallel(setup.source.config, setup.trainer.mesh)
    enable_compilation_cache()
    # Only the CPU's kernels pack their matrices, and XLA's need the same memory.
    backend = Backend() if trainer.backend.name == "cpu" else trainer.backend
    *programs, held = trace_step(trainer, abstract_model(parallel, parse_dtype(recipe.dtype), backend))
    running = max(temporary_bytes(each.lower().compile()) for each in programs)
    free = free_bytes(trainer.mesh.size)
    say(f"the drafter has {count_weights(trainer.task.config):,} weights; devices: {dict(trainer.mesh.shape)}")
    say(
        f"each device holds {held / 1e9:.2f} GB, and a step needs {running / 1e9:.2f} GB more: "
        f"{(held + running) / 1e9:.2f} GB of the {free / 1e9:.2f} GB that are free"
    )
    if held + running > free:
        raise SpecjaxError("the step does not fit; lower micro_batch or length, or raise tensor_parallel")


def as_stored(recipe: Recipe, stored: Json, typed: Collection[str]) -> Recipe:
    """Returns the recipe that a run began with, but for the keys that may change and those that were typed."""
    began = {field.name: stored.get(field.name, field.default) for field in dataclasses.fields(recipe)}
    kept = dataclasses.replace(recipe, **{key: began[key] for key in settled_keys(recipe) if key not in typed})
    if changed := [key for key, value in settled_keys(kept).items() if value != getattr(recipe, key)]:
        longer = "; --set steps=N changes its length" * bool({"steps", "epochs"} & set(changed))
        say(f"the run keeps the recipe that it began with, which differs in {', '.join(changed)}{longer}")
    return kept


def run(method: str, recipe: Recipe, names: Sequence[str], out: Path, typed: Collection[str] = ()) -> None:
    """A run in `out` resumes with its own recipe. `typed` names the keys that the command line set."""
    reuse_freed_memory()
    store = Store(out)
    if (stored := store.recipe()).get("method") == method:
        recipe = as_stored(recipe, stored, typed)
    if "epochs" in typed and recipe.steps:
        say(f"epochs is ignored, since steps is {recipe.steps}; add --set steps=null to train by epochs")
    version, setup = store.version(), set_up(method, recipe)
    source, trainer, task = setup.source, setup.trainer, setup.trainer.task
    data = list(map(open_data, names if store.is_written_here else ()))
    require_room(trainer, source)

    checkpoint, weights = source.checkpoint, source.checkpoint.open_weights()
    description = describe_drafter(task.config, recipe.model, checkpoint.fingerprint(), setup.original)
    parse_drafter(description)  # What cannot be loaded is refused before it is trained.
    first = setup.first and first_values(setup.first, source)
    identity = {"method": method, "the model": checkpoint.fingerprint(), **settled_keys(recipe)}
    with store.opened(identity | {"the first drafter": setup.first and setup.first.digest()}):
        enable_compilation_cache()
        split = (version1.hold_out if version == 1 else hold_out)(prepare(data, source, recipe, store), recipe)
        if not split[1] and version == 1:
            say("with none held out, this run's held-out figures are of training sequences")
            split = split[0], split[0].select(np.arange(len(split[0])) < Recipe.held_out)
        training, held_out = (task.sequences(each, recipe.length) for each in split)
        if not training:
            raise SpecjaxError("all of the text fits the sinks and the window, so no slot is needed; give more")
        steps = recipe.steps or math.ceil(recipe.epochs * len(training) / recipe.batch_size)
        if steps < (done := store.last_step()):
            raise SpecjaxError(
                f"the run in {out} has made {done} steps, so it cannot end at {steps}; raise that"
            )
        tokens = training.lengths.sum()
        say(f"{steps} steps on {len(training)} sequences of {tokens:,} tokens; {len(held_out)} held out")
        if not held_out:
            say("with none held out there are no held-out figures, and the last step is kept")

        loop = Loop(
            dataclasses.replace(trainer, steps=steps),
            store,
            training,
            held_out,
            export=lambda network, best: store.export(description, to_tensors(network, weights), best),
        )
        if not hosts.agree(done == steps and store.best() is not None):
            model = read_model(checkpoint, parse_dtype(recipe.dtype), trainer.backend, trainer.mesh)
            loop.run(model, first or task.copied(weights, training))
        if store.is_written_here:
            if (step := store.kept_step()) == 0:
                say("training never lowered the held-out loss, so the drafter is as it began; give more data")
            say(f"done: kept step {step}; use it with --drafter {out}")


def require_room(trainer: Trainer, source: Source) -> None:
    recipe, parallel = trainer.recipe, TensorParallel(source.config, trainer.mesh)
    needed = weight_bytes(parallel, parse_dtype(recipe.dtype))
    needed += BYTES_A_WEIGHT * count_weights(trainer.task.config)
    remedy = "use a smaller model or drafter, or raise tensor_parallel"
    require_memory(needed, trainer.mesh.size, "the model and the optimiser", remedy)


def first_values(folder: DrafterFolder, source: Source) -> dict[str, np.ndarray]:
    with hosts.alone():
        network = folder.read(source.checkpoint, jnp.dtype(jnp.float32), Backend(), 1)
    return {name: np.asarray(each.get_value()) for name, each in variables(network)}


def make_mesh(recipe: Recipe) -> jax.sharding.Mesh:
    """Takes the recipe's number of devices, or by default as many as a batch can keep busy."""
    available, split = jax.devices(), recipe.tensor_parallel
    busy = split * min(max(1, len(available) // split), math.ceil(recipe.batch_size / recipe.micro_batch))
    count = recipe.devices or (busy if jax.process_count() == 1 else len(available))
    if count > len(available):
        key = "devices" if recipe.devices else "tensor_parallel"
        raise SpecjaxError(f"{key} is {count}, but JAX sees {len(available)}; lower it")
    if count % split:
        raise SpecjaxError(f"tensor_parallel is {split}, which does not divide {count} devices; change it")
    if jax.process_count() > 1 and count != len(available):
        raise SpecjaxError("across hosts every device takes part; leave devices out")
    return jax.sharding.Mesh(np.array(available[:count]).reshape(-1, split), AXES)
