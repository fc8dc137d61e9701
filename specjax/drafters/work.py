"""What one draft of a transformer costs, in units of the target's pass."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.costs import Work, pair_operations
from specjax.kv.sizes import bytes_per_token, keys_read
from specjax.models.sizes import active_bytes, active_weights
from specjax.models.transformer import Model

INTEGER_PRODUCTS = {"int4": 0.4, "int8": 0.6}  # their time in the CPU kernels, as a share of float products'
# A draft pays if its chance of being kept exceeds the tokens that its time would otherwise give.
TOKENS_A_PASS, HIGHEST_THRESHOLD = 2.5, 0.4
VERIFYING_COST = 0.07  # the share of a pass that verifying one more draft takes on a CPU


def draft_work(model: Model, target: Model, keys: Int[Array, " batch"]) -> Work:
    """Returns the work of running `model`, as `for_drafts` gives it, on one token that reads `keys` keys."""
    weights = active_weights(model.parallel) / active_weights(target.parallel)
    read_bytes = active_bytes(model.parallel, model.weight_dtype) / active_bytes(
        target.parallel, target.weight_dtype
    )
    faster = INTEGER_PRODUCTS.get(model.weight_dtype.name, 1.0) if model.backend.name == "cpu" else 1.0
    key = bytes_per_token(model.parallel, model.kv_dtype) / bytes_per_token(target.parallel, target.kv_dtype)
    pair = pair_operations(model.parallel) / pair_operations(target.parallel)
    read = keys_read(model.config, keys)
    return Work(read_bytes, weights * faster, key * read, pair * read)


def paying_confidence(model: Model, target: Model) -> float:
    """Returns the product of `model`'s top probabilities under which another draft would probably be wasted."""
    reading = float(draft_work(model, target, jnp.zeros(1, jnp.int32)).passes)
    return min(HIGHEST_THRESHOLD, TOKENS_A_PASS * (reading + VERIFYING_COST * target.backend.skips_dead_rows))
