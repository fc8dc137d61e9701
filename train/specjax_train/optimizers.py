"""AdamW, or Muon for the hidden matrices and AdamW for the rest, on one schedule."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float

from specjax.networks.layers import Matrix
from specjax_kernels import contract
from specjax_train.precision import turned
from specjax_train.recipes import Recipe

FINAL_RATE = 0.02  # of the peak
ADAM_SIZE = 0.2  # the usual root mean square of AdamW's updates, which Muon's are scaled to (arXiv:2502.16982)
MOMENTUM = 0.95
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 5  # Jordan and others' quintic


def schedule(recipe: Recipe, steps: int, peak: float) -> optax.Schedule:
    warmup = int(recipe.warmup * (steps - 1))
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps, FINAL_RATE * peak)


def by_variable(choose: Callable[[str, nnx.Variable], Any]) -> Callable[[nnx.State], Any]:
    def label(path: Any, variable: nnx.Variable) -> Any:
        return variable.replace(choose(jax.tree_util.keystr(path), variable))

    return lambda weights: jax.tree.map_with_path(label, weights, is_leaf=lambda x: isinstance(x, nnx.Variable))


def orthogonalised(update: Float[Array, "rows columns"], dtype: str) -> Float[Array, "rows columns"]:
    """Brings the singular values near one size. Optax's own is in float32, and slower on a CPU."""
    is_tall, (a, b, c) = update.shape[0] > update.shape[1], NEWTON_SCHULZ
    x = (update / (jnp.linalg.norm(update) + 1e-8)).astype(dtype)
    x = turned(x) if is_tall else x
    for _ in range(ITERATIONS):
        gram = contract("mk,nk->mn", x, x)
        factor = (
            b * gram
            + c * contract("mk,nk->mn", gram, gram.astype(dtype))
            + a * jnp.eye(len(x), dtype=jnp.float32)
        )
        x = contract("mk,kn->mn", factor, x).astype(dtype)
    return (turned(x) if is_tall else x).astype(jnp.float32) * (ADAM_SIZE * max(x.shape) ** 0.5)


def make_optimizer(recipe: Recipe, steps: int) -> optax.GradientTransformation:
    matrices = by_variable(lambda _, variable: isinstance(variable, Matrix))
    rate = schedule(recipe, steps, recipe.learning_rate)
    update = optax.adamw(rate, b2=0.95, weight_decay=recipe.weight_decay, mask=matrices)
    if recipe.optimizer == "muon":
        muon = optax.chain(
            optax.trace(MOMENTUM, nesterov=True),
            optax.stateless_with_tree_map(lambda each, _: orthogonalised(each, recipe.dtype)),
            optax.add_decayed_weights(recipe.muon_decay),
            optax.scale_by_learning_rate(
                schedule(recipe, steps, recipe.muon_rate or 10 * recipe.learning_rate)
            ),
        )
        labels = by_variable(
            lambda name, variable: "muon" if isinstance(variable, Matrix) and "_head" not in name else "adamw"
        )
        update = optax.partition({"muon": muon, "adamw": update}, labels)
    return optax.chain(optax.clip_by_global_norm(recipe.clip), update)
