"""AdamW, or Muon for the matrices and AdamW for the rest, on one schedule."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

from specjax.networks.layers import Matrix
from specjax_train.recipes import Recipe

FINAL_RATE = 0.02  # of the peak
ADAM_SIZE = 0.2  # the usual root mean square of AdamW's updates, which Muon's are scaled to (arXiv:2502.16982)
TABLES = "markov_head"  # Their rows belong to tokens, most of which no batch holds.


def schedule(recipe: Recipe, steps: int, peak: float) -> optax.Schedule:
    warmup = int(recipe.warmup * (steps - 1))
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps, FINAL_RATE * peak)


def by_variable(choose: Callable[[str, nnx.Variable], Any]) -> Callable[[nnx.State], Any]:
    def label(path: Any, variable: nnx.Variable) -> Any:
        return variable.replace(choose(jax.tree_util.keystr(path), variable))

    return lambda weights: jax.tree.map_with_path(label, weights, is_leaf=lambda x: isinstance(x, nnx.Variable))


def make_optimizer(recipe: Recipe, steps: int) -> optax.GradientTransformation:
    matrices = by_variable(lambda _, variable: isinstance(variable, Matrix))
    rate = schedule(recipe, steps, recipe.learning_rate)
    update = optax.adamw(rate, b2=0.95, weight_decay=recipe.weight_decay, mask=matrices)
    if recipe.optimizer == "muon":
        muon = optax.contrib.muon(
            schedule(recipe, steps, recipe.muon_rate or 10 * recipe.learning_rate),
            weight_decay=recipe.muon_decay,
            consistent_rms=ADAM_SIZE,
        )
        labels = by_variable(
            lambda name, variable: "muon" if isinstance(variable, Matrix) and TABLES not in name else "adamw"
        )
        update = optax.partition({"muon": muon, "adamw": update}, labels)
    return optax.chain(optax.clip_by_global_norm(recipe.clip), update)
