"""Compiles the paper-scale training steps for one machine. Run it through scripts/compile_check.py."""

import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp

from scripts.common.random_models import model_config
from scripts.compilation.cases import FEW_LAYERS, RECIPE_FILES, TRAINING
from scripts.compilation.results import print_result
from scripts.compilation.virtual_devices import Program, VirtualDevices, virtual_devices
from specjax.cli.options import gather_values
from specjax.models.abstract import abstract_model
from specjax.models.parallel import TensorParallel
from specjax.utils.fields import scalar_types
from specjax_train.methods import TASKS
from specjax_train.programs import trace_step
from specjax_train.recipes import RECIPES
from specjax_train.steps import AXES, Trainer

CONFIGS = Path(__file__).resolve().parents[2] / "configs"


def compile_step(method: str, devices: VirtualDevices, layers: int | None) -> Program:
    """Returns the program that takes the most memory, with all that a device holds meanwhile."""
    values = gather_values(CONFIGS / RECIPE_FILES[method], [], {}, scalar_types(RECIPES[method]))
    if layers:  # The drafter keeps one sub-layer of each kind.
        few = {"fusion_layers": [0, 1], "kv_layers": [1], "pattern": "mamba attention mlp", "depth": 1}
        values |= {key: value for key, value in few.items() if key in values}
    recipe = RECIPES[method](**values)
    config = model_config(recipe.model.partition("/")[2].removesuffix("-Instruct"), layers)
    task = TASKS[method].of(recipe, config)
    mesh = jax.sharding.Mesh(devices.mesh.devices.reshape(-1, recipe.tensor_parallel), AXES)
    trainer = Trainer(task, recipe, recipe.steps or 10**5, mesh, task.backend(devices.backend))
    *programs, held = trace_step(
        trainer, abstract_model(TensorParallel(config, mesh), jnp.dtype(recipe.dtype), trainer.backend)
    )
    compiled = (devices.compile(each) for each in programs if jax.tree.leaves(each.out_info))
    largest = max(compiled, key=lambda each: each.temporary)
    return largest if devices.only_lowers else largest._replace(device=held + largest.temporary)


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
