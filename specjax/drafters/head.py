"""The logits of a draft, from a head that may be rounded, or cover only the likely tokens."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.models.parallel import REPLICATED, SHARDED
from specjax.models.transformer import LikelyHead, Linear, Model, unembed
from specjax_kernels import RmsNorm

RESCORED = 8  # tokens
BLOCK = 128  # tokens
RARE_SHARE = 0.005  # of the probability


def draft_logits(
    model: Model,
    hidden: Float[Array, "tokens hidden"],
    live: Bool[Array, " tokens"],
    text: Int[Array, "batch context"],
    starts: Int[Array, " batch"],
) -> Float[Array, "tokens vocabulary"]:
    """Returns the logits for the hidden states of `model.for_drafts()`.

    Each row has equally many hidden states, which are for the tokens of its `text` from its `start` on.
    """
    fast = model.for_drafts()
    if (head := model.likely_head) is None:
        logits = unembed(fast, hidden, live)
    else:
        positions = starts[:, None] + jnp.arange(len(live) // len(text))[None]
        expects_rare = led_to_rare(head, model.config.vocab_size, text, positions).reshape(-1)
        logits = likely_logits(fast, head, hidden, live, expects_rare)
    return logits if model.draft_weights is None else rescored(model, logits, hidden)


def likely_logits(
    model: Model,
    head: LikelyHead,
    hidden: Float[Array, "tokens hidden"],
    live: Bool[Array, " tokens"],
    expects_rare: Bool[Array, " tokens"],
) -> Float[Array, "tokens vocabulary"]:
    """Gives all but the likely tokens no chance, except where a rare one may be next. There it reads them all.

    Where the rarer half of the likely tokens has some probability, still rarer ones usually have some too.
    """
    own = unembed(replace(model, head=head.linear), hidden, live & ~expects_rare)[:, : head.first + head.last]
    share = jax.nn.softmax(own)[:, head.first // 2 : head.first].sum(-1)
    whole = live & (expects_rare | (share > RARE_SHARE))
    rare = jnp.full((len(own), model.config.vocab_size - own.shape[1]), -jnp.inf, jnp.float32)
    logits = jnp.concatenate([own[:, : head.first], rare, own[:, head.first :]], axis=1)
    return lax.cond(
        whole.any(), lambda: jnp.where(whole[:, None], unembed(model, hidden, whole), logits), lambda: logits
    )


def led_to_rare(
    head: LikelyHead, vocabulary: int, text: Int[Array, "batch context"], positions: Int[Array, "batch width"]
) -> Bool[Array, "batch width"]:
    """Whether a rare token followed an earlier occurrence of the token at each position."""
    is_rare = (text >= head.first) & (text < vocabulary - head.last)
    same = text[:, None, :-1] == jnp.take_along_axis(text, positions, axis=1, mode="clip")[..., None]
    return (
        same & is_rare[:, None, 1:] & (jnp.arange(text.shape[1] - 1)[None, None] < positions[..., None])
    ).any(-1)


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
