"""Attention in plain XLA over keys and values that lie in ordinary arrays, under a mask."""

from typing import TypeAlias

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from specjax_kernels.partial import Partial

RowQueries: TypeAlias = Float[Array, "batch width heads dim"]
Tokens: TypeAlias = Float[Array, "batch kv_heads keys key_and_value"]
Visible: TypeAlias = Bool[Array, "batch #kv_heads width keys"]


def contract(subscripts: str, x: Float[Array, "..."], stored: Float[Array, "..."]) -> Float[Array, "..."]:
    """An einsum in the stored operand's precision, accumulated in float32."""
    precision = lax.Precision.HIGHEST if stored.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts, x.astype(stored.dtype), stored, precision=precision, preferred_element_type=jnp.float32
    )


def masked_scores(
    q: RowQueries, tokens: Tokens, visible: Visible
) -> Float[Array, "batch kv_heads width group keys"]:
    batch, width, _, dim = q.shape
    grouped = q.reshape(batch, width, tokens.shape[1], -1, dim)
    scores = contract("bwhgd,bhkd->bhwgk", grouped, tokens[..., :dim]) * dim**-0.5
    return jnp.where(visible[:, :, :, None], scores, -jnp.inf)


def softmax_parts(scores: Float[Array, "..."], axis: int) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """Softmax and logsumexp, giving 0 and -inf where every score is -inf."""
    top = lax.stop_gradient(scores).max(axis, keepdims=True)
    weights = jnp.exp(scores - jnp.where(top == -jnp.inf, 0.0, top))
    total = jnp.where(top == -jnp.inf, 1.0, weights.sum(axis, keepdims=True))
    return weights / total, (top + jnp.log(total)).squeeze(axis)


def attend_block(q: RowQueries, tokens: Tokens, visible: Visible) -> Partial:
    """Attention of rectangular queries over the tokens that the mask lets each of them see."""
    # Zero times a stale NaN is NaN, so unseen tokens are cleared as well as masked.
    tokens = jnp.where(visible.any(2)[..., None], tokens, 0)
    weights, logsumexp = softmax_parts(masked_scores(q, tokens, visible), axis=-1)
    out = contract("bhwgk,bhkd->bhwgd", weights, tokens[..., q.shape[-1] :])
    return Partial(out.swapaxes(1, 2).reshape(q.shape), logsumexp.swapaxes(1, 2).reshape(q.shape[:-1]))
