"""The output head of a draft."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.models.parallel import REPLICATED, SHARDED
from specjax.models.transformer import Linear, Model, unembed
from specjax_kernels import RmsNorm

RESCORED = 8  # tokens
BLOCK = 128  # tokens


def draft_logits(
    model: Model, hidden: Float[Array, "tokens hidden"], live: Bool[Array, " tokens"]
) -> Float[Array, "tokens vocabulary"]:
    """Returns the logits for the hidden states of `model.for_drafts()`."""
    logits = unembed(model.for_drafts(), hidden, live)
    return logits if model.draft_weights is None else rescored(model, logits, hidden)


def rescored(
    model: Model, logits: Float[Array, "tokens vocabulary"], hidden: Float[Array, "tokens hidden"]
) -> Float[Array, "tokens vocabulary"]:
    """Computes the highest of a rounded head's logits again with the real head.

    Half of a rounded copy's error comes from its head, and nearly all that matters of it is in these few.
    """
    parallel, backend, size = model.parallel, model.backend, model.parallel.vocabulary().size

    def on_device(head: Linear, norm: Array, hidden: Array, ids: Int[Array, "tokens top"]) -> Array:
        own, x = ids - parallel.device() * size, backend.rms_norm(hidden, RmsNorm(norm, model.config.norm_eps))
        # The backend's sums do not depend on the other rows, so a seed's drafts are the same in any batch.
        products = backend.row_sums(backend.take(head.weight, own.clip(0, size - 1)) * x[:, None])[..., 0]
        return parallel.total(jnp.where((own >= 0) & (own < size), products, 0.0))

    ids = top_tokens(logits, min(RESCORED, logits.shape[-1]))
    run = parallel.per_device(on_device, (SHARDED, SHARDED, REPLICATED, REPLICATED), REPLICATED)
    return logits.at[jnp.arange(len(ids))[:, None], ids].set(run(model.output_head, model.norm, hidden, ids))


def top_tokens(logits: Float[Array, "tokens vocabulary"], count: int) -> Int[Array, "tokens count"]:
    """Finds the ids of the highest logits. Only the blocks with the highest maxima can hold them."""
    size = math.gcd(logits.shape[-1], BLOCK)
    blocks = logits.reshape(len(logits), -1, size)
    _, best = lax.top_k(blocks.max(-1), min(count, blocks.shape[1]))
    _, places = lax.top_k(jnp.take_along_axis(blocks, best[..., None], axis=1).reshape(len(logits), -1), count)
    return jnp.take_along_axis(best, places // size, axis=1) * size + places % size
