"""Which drafts the target keeps. Whatever they are, the output is distributed exactly as its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.sampling.filters import Scores, draw, probabilities, top_token, well_defined
from specjax.sampling.keys import Use, round_keys
from specjax.sampling.settings import RowSampling
from specjax.utils.structs import pytree

SUM_TOLERANCE = 1e-3  # for the rounding of a float32 sum over a large vocabulary


@pytree
class Candidates:
    """The drafts to judge: each row's first `count` tokens."""

    tokens: Int[Array, "batch drafts"]
    counts: Int[Array, " batch"]
    # the distributions that they were drawn from, if they were sampled; any past the last draft are ignored
    probs: Float[Array, "batch drafts vocabulary"] | None = None
    drawn: Bool[Array, " batch"] | bool = True  # the rows for which `probs` hold

    @property
    def offered(self) -> Bool[Array, "batch drafts"]:
        return jnp.arange(self.tokens.shape[1])[None] < self.counts[:, None]


class Verdict(NamedTuple):
    kept: Int[Array, " batch"]  # drafts
    following: Int[Array, " batch"]  # the target's own token after them
    failed: Bool[Array, " batch"]  # the target's logits gave no distribution, so `following` is meaningless


def leading_run(flags: Bool[Array, "batch width"]) -> Int[Array, " batch"]:
    """Counts the true flags in each row before the first false one."""
    return jnp.pad(flags, ((0, 0), (0, 1))).argmin(-1).astype(jnp.int32)


def accept(
    logits: Scores,
    proposal: Candidates,
    sampling: RowSampling,
    lengths: Int[Array, " batch"],
    penalized: Callable[[Scores], Scores] = lambda logits: logits,
) -> Verdict:
    """Decides how many drafts each row keeps, and chooses the token that follows them.

    `logits` has one position more than the drafts, for that token.
    """
    batch, drafts = proposal.tokens.shape
    rows = jnp.arange(batch)

    def greedy(logits: Scores) -> Verdict:
        best, defined = top_token(logits), leading_run(well_defined(logits))
        kept = jnp.minimum(leading_run(proposal.offered & (best[:, :-1] == proposal.tokens)), defined)
        return Verdict(kept, best[rows, kept], kept == defined)

    def sampled(logits: Scores) -> Verdict:
        needed = jnp.arange(drafts + 1)[None] <= proposal.counts[:, None]
        p, defined = probabilities(logits, sampling, needed), leading_run(well_defined(logits))
        judged = replace(proposal, counts=jnp.minimum(proposal.counts, defined))
        kept, weights = jnp.zeros_like(lengths), p[:, 0]
        if drafts:
            keys = round_keys(sampling, lengths, Use.ACCEPT)
            uniforms = jax.vmap(lambda key: jax.random.uniform(key, (drafts + 1,), jnp.float32))(keys)
            kept, weights = verify_block(p, judged, uniforms)
            kept = jnp.where(sampling.coupled, agreeing_draws(p, judged, sampling, lengths), kept)
            # Rounding can reject a draft where p equals q, which leaves no residual.
            weights = jnp.where((sampling.coupled | (weights.max(-1) == 0))[:, None], p[rows, kept], weights)
        return Verdict(kept, draw(round_keys(sampling, lengths + kept, Use.NEXT), weights), kept == defined)

    def in_full(logits: Scores) -> Verdict:
        return lax.cond(is_sampled, sampled, greedy, penalized(logits))

    # Even a branch that leaves the logits as they are would copy them.
    is_sampled = (sampling.temperature > 0).any()
    is_penalized = sampling.has_penalties | (sampling.min_tokens > 0).any()
    return lax.cond(is_sampled | is_penalized, in_full, greedy, logits)


def verify_block(
    p: Scores, proposal: Candidates, uniforms: Float[Array, "batch width"]
) -> tuple[Int[Array, " batch"], Float[Array, "batch vocabulary"]]:
    """Returns how many drafts are kept, and the weights from which to draw the next token.

    This is block verification (Sun et al., arXiv:2403.10444): a draft that would be rejected alone is still
    kept if the drafts after it are likely enough under the target.
    """
    offered, (q, q_draft) = proposal.offered, draft_distributions(proposal, p.shape[-1])
    p_draft = chances(p, proposal.tokens)

    # A prefix survives with chance w = min(1, its parent's w times p / q).
    gains = jnp.where(offered, jnp.log(p_draft) - jnp.log(q_draft.clip(1e-30)), -jnp.inf)
    totals = jnp.pad(gains.cumsum(1), ((0, 0), (1, 0)))
    survival = jnp.exp(totals - lax.cummax(totals, axis=1))
    # With nothing drafted after it, the last prefix's residual is all of w p.
    q = jnp.pad(jnp.where(offered[..., None], q, 0.0), ((0, 0), (0, 1), (0, 0)))
    residuals = jnp.maximum(survival[..., None] * p - q, 0.0)
    mass = residuals.sum(-1)
    passed = (survival == 1) | (uniforms * (mass + 1 - survival) < mass)
    kept = jnp.where(passed, jnp.arange(p.shape[1], dtype=jnp.int32)[None], 0).max(1)
    return kept, residuals[jnp.arange(len(p)), kept]


def draft_distributions(proposal: Candidates, vocabulary: int) -> tuple[Scores, Float[Array, "batch drafts"]]:
    """Returns the distribution that each draft was drawn from, and the draft's probability in it.

    Where `probs` are no distribution that could have given the draft, it counts as chosen without randomness,
    which is exact however it was chosen. Each position is judged alone: a later one follows from its draw.
    """
    certain, probs = jax.nn.one_hot(proposal.tokens, vocabulary, dtype=jnp.float32), proposal.probs
    if probs is None:
        return certain, jnp.ones(proposal.tokens.shape, jnp.float32)
    probs = probs[:, : certain.shape[1]]
    total, own = jnp.where(probs >= 0, probs, jnp.inf).sum(-1), chances(probs, proposal.tokens)
    drawn = jnp.reshape(proposal.drawn, (-1, 1)) & (abs(total - 1) < SUM_TOLERANCE) & (own > 0)
    return jnp.where(drawn[..., None], probs, certain), jnp.where(drawn, own, 1.0)


def chances(probs: Scores, tokens: Int[Array, "batch drafts"]) -> Float[Array, "batch drafts"]:
    """Returns each token's probability at its own position. An id outside the vocabulary has probability 0."""
    rows, positions = jnp.indices(tokens.shape)
    return jnp.where(tokens < 0, 0.0, probs.at[rows, positions, tokens].get(mode="fill", fill_value=0))


def agreeing_draws(
    p: Scores, proposal: Candidates, sampling: RowSampling, lengths: Int[Array, " batch"]
) -> Int[Array, " batch"]:
    """Counts the drafts of coupled rows that equal what plain decoding draws (Daliri et al., arXiv:2408.07978).

    Their drafter used the same noise at each position, so the two often agree.
    """
    rows = jnp.arange(len(p))

    def check_next(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        kept, agreeing = carry
        own = draw(round_keys(sampling, lengths + kept, Use.NEXT), p[rows, kept])
        agreeing &= own == jnp.take_along_axis(proposal.tokens, kept[:, None], axis=1, mode="clip")[:, 0]
        kept += agreeing.astype(jnp.int32)
        return kept, agreeing & (kept < proposal.counts)

    start = jnp.zeros_like(lengths), sampling.coupled & (proposal.counts > 0)
    return lax.while_loop(lambda carry: carry[1].any(), check_next, start)[0]
