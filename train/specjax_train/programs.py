"""A step's programs, traced from shapes alone, to measure their memory before anything is read."""

from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.models.transformer import Model
from specjax_train import steps
from specjax_train.batches import Batch
from specjax_train.steps import BY_DEVICE, BY_RUN, EVERYWHERE, Fixed, Trainer


class StepPrograms(NamedTuple):
    teach: jax.stages.Traced
    accumulate: jax.stages.Traced
    update: jax.stages.Traced
    held: int  # the bytes that each device keeps between them


def trace_step(trainer: Trainer, model: Model) -> StepPrograms:
    """The `model` may be mere shapes."""

    def laid_out(tree: Any, spec: jax.P) -> Any:
        sharding = jax.NamedSharding(trainer.mesh, spec)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)

    layout, model = trainer.layout, laid_out(model, model.parallel.spec)
    shapes = (layout.tokens,), (layout.sequences,), (layout.parts, layout.groups, layout.group)
    batch = laid_out(
        Batch._make(jax.ShapeDtypeStruct((trainer.runs, *each), np.int32) for each in shapes), BY_RUN
    )
    learning, graph, rest = laid_out(jax.eval_shape(trainer.start, {}), EVERYWHERE)
    fixed, teaching = Fixed(graph, rest, model), steps.teach.trace(trainer, model, batch)
    states = laid_out(teaching.out_info, BY_RUN)
    totals = laid_out(jax.eval_shape(trainer.no_totals, learning.weights), BY_DEVICE)
    held = jax.tree.leaves((learning, fixed, totals, states))
    return StepPrograms(
        teaching,
        steps.accumulate.trace(trainer, totals, learning.weights, fixed, batch, states),
        steps.update.trace(trainer, learning, totals),
        sum(int(np.prod(leaf.sharding.shard_shape(leaf.shape))) * leaf.dtype.itemsize for leaf in held),
    )


def temporary_bytes(program: jax.stages.Compiled) -> int:
    sizes: Any = program.memory_analysis()
    return int(sizes.temp_size_in_bytes)
