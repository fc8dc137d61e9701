"""Compiles the paper-scale training steps for one machine. Run it through scripts/compile_check.py."""

import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from scripts.common.random_models import abstract_on_mesh, model_config
from scripts.compilation.cases import FEW_LAYERS, RECIPE_FILES, TRAINING
from scripts.compilation.results import print_result
from scripts.compilation.virtual_devices import Program, VirtualDevices, virtual_devices
from specjax.cli.options import gather_values
from specjax.models.parallel import TensorParallel
from specjax.utils.fields import scalar_types
from specjax_train.methods import TASKS
from specjax_train.recipes import RECIPES
from specjax_train.steps import AXIS, BY_SEQUENCE, EVERYWHERE, Fixed, Trainer, train_step

CONFIGS = Path(__file__).resolve().parents[2] / "configs"


def compile_step(method: str, devices: VirtualDevices, layers: int | None) -> Program:
    values = gather_values(CONFIGS / RECIPE_FILES[method], [], {}, scalar_types(RECIPES[method]))
    if layers:  # The drafter keeps one sub-layer of each kind.
        few = {"fusion_layers": [0, 1], "kv_layers": [1], "pattern": "mamba attention mlp", "depth": 1}
        values |= {key: value for key, value in few.items() if key in values}
    recipe, mesh = RECIPES[method](**values), jax.sharding.Mesh(devices.mesh.devices, (AXIS,))
    config = model_config(recipe.model.partition("/")[2].removesuffix("-Instruct"), layers)
    task = TASKS[method].of(recipe, config)
    trainer = Trainer(task, recipe, recipe.steps or 10**5, mesh)
    model = abstract_on_mesh(TensorParallel(config), task.backend(devices.backend), devices.mesh)
    learning, graph, rest = jax.eval_shape(trainer.start, {})

    def laid_out(tree: Any, spec: jax.P) -> Any:
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)

    batch = laid_out(trainer.layout.fill([], np.random.default_rng(0)), BY_SEQUENCE)
    return devices.compile(
        train_step.trace(trainer, *laid_out((learning, Fixed(graph, rest, model)), EVERYWHERE), batch)
    )


def check_training(name: str, layers: int | None) -> bool:
    (topology, memory), fits = TRAINING[name], []
    devices = virtual_devices(topology)
    for method in RECIPE_FILES:
        start, program = time.perf_counter(), compile_step(method, devices, layers)
        fits.append(program.device <= memory)
        figures = devices.figures(program) | {"Seconds": f"{time.perf_counter() - start:.0f}"}
        print_result(name, method, figures, devices.verdict if fits[-1] else "does not fit")
    return all(fits)


if __name__ == "__main__":
    sys.exit(not check_training(sys.argv[1], None if "--full" in sys.argv else FEW_LAYERS))
