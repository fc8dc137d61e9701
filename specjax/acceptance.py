"""Exact rejection sampling (Leviathan et al., arXiv:2211.17192; Chen et al., arXiv:2302.01318)."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.sampling import RowSampling, Scores, Use, draw, probabilities, round_keys, top_token
from specjax.state import Proposal


def leading_run(flags: Bool[Array, "batch width"]) -> Int[Array, " batch"]:
    """How many flags are set before the first that is not."""
    return jnp.pad(flags, ((0, 0), (0, 1))).argmin(-1).astype(jnp.int32)


def accept(
    logits: Scores, proposal: Proposal, sampling: RowSampling, lengths: Int[Array, " batch"]
) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """How many drafts each row keeps, and the token that follows them.

    `logits` has one position more than there are drafts. Kept drafts and the following token are
    distributed exactly as if the target had sampled them one by one.
    """
    batch, drafts = proposal.tokens.shape
    rows = jnp.arange(batch)
    offered = jnp.arange(drafts)[None] < proposal.counts[:, None]

    def greedy() -> tuple[Array, Array]:
        best = top_token(logits)
        kept = leading_run(offered & (best[:, :-1] == proposal.tokens))
        return kept, best[rows, kept]

    def sampled() -> tuple[Array, Array]:
        p = probabilities(logits, sampling)
        is_draft = jax.nn.one_hot(proposal.tokens, p.shape[-1], dtype=jnp.bool_)
        q = is_draft.astype(jnp.float32) if proposal.probs is None else proposal.probs
        p_draft, q_draft = (jnp.where(is_draft, each, 0.0).sum(-1) for each in (p[:, :-1], q))
        keys = round_keys(sampling, lengths, Use.ACCEPT)
        uniforms = jax.vmap(lambda key: jax.random.uniform(key, (drafts,), jnp.float32))(keys)
        kept = leading_run(offered & (uniforms * q_draft < p_draft))

        weights = p[rows, kept]
        if drafts:
            residual = jnp.maximum(weights - q[rows, kept.clip(max=drafts - 1)], 0.0)
            # Rounding can reject a draft where p equals q, which leaves no residual.
            rejected = (kept < proposal.counts) & (residual.max(-1) > 0)
            weights = jnp.where(rejected[:, None], residual, weights)
        return kept, draw(round_keys(sampling, lengths, Use.NEXT), weights)

    return lax.cond((sampling.temperature > 0).any(), sampled, greedy)
