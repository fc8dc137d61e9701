"""Drafts with a smaller model that shares the target's tokenizer."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.decoder import Drafter
from specjax.errors import SpecjaxError
from specjax.kv import paged
from specjax.models.transformer import Model, unembed
from specjax.sampling import Use, penalize, round_keys, sample
from specjax.state import Params, Proposal, Span, State, read_tokens, write_tokens
from specjax.structs import part, pytree

# After a fully accepted round the model has seen neither its last draft nor the target's token.
PASS_WIDTH = 2


@pytree
class DraftCache:
    kv: paged.Pools  # addressed through the target's page table
    cached: Int[Array, " batch"]


class Drafting(NamedTuple):
    """Progress within a round."""

    state: State
    drafted: Int[Array, " batch"]
    probs: Float[Array, "batch width vocabulary"]
    confidence: Float[Array, " batch"]
    tokens_read: Int[Array, " batch"]


@part
class ModelDrafter(Drafter):
    """Samples from the `Model` in `params.drafter`. It stops drafting where that model's context ends.

    A row's round ends early once the product of the model's top probabilities falls under `min_confidence`.
    That never drops a draft already drawn, so sampling stays exact.
    """

    min_confidence: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.min_confidence <= 1:
            raise SpecjaxError(f"min_confidence must be from 0 to 1, not {self.min_confidence}")

    def init(self, params: Params, capacity: paged.Capacity) -> DraftCache:
        if not isinstance(params.drafter, Model):
            raise SpecjaxError("ModelDrafter needs a draft model: pass Params(target, load_model(...))")
        if params.drafter.split.mesh != params.target.split.mesh:
            raise SpecjaxError("load the draft model with the target's tensor_parallel")
        return DraftCache(paged.allocate(params.drafter, capacity), jnp.zeros(capacity.batch, jnp.int32))

    def observe(self, params: Params, state: State, span: Span) -> State:
        if not span.is_prompt:  # The model ran the accepted drafts as it made them.
            return state
        model, cache = params.drafter, state.drafter
        counts = jnp.where(state.prompt_lengths[span.rows] < model.config.context_length, span.counts, 0)
        kv, _ = paged.extend(model, cache.kv, state.table[span.rows], span.tokens, span.starts, counts)
        cached = cache.cached.at[span.rows].set(span.starts + span.counts)
        return replace(state, drafter=DraftCache(kv, cached))

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        model, vocabulary = params.drafter, params.target.config.vocab_size
        wanted = jnp.minimum(wanted, model.config.context_length - state.lengths + 1)
        rows = jnp.arange(len(wanted))
        without_rejected = jnp.minimum(state.drafter.cached, state.cached)
        state = replace(state, drafter=DraftCache(state.drafter.kv, without_rejected))

        def unfinished(so_far: Drafting) -> Bool[Array, " batch"]:
            return (so_far.drafted < wanted) & ~(so_far.confidence < self.min_confidence)

        def one_pass(so_far: Drafting) -> Drafting:
            """Feeds each row the tokens that the model has not seen, and drafts where none remain."""
            state, drafted, probs, confidence, tokens_read = so_far
            cache, ends = state.drafter, state.lengths + drafted
            counts = jnp.where(unfinished(so_far), (ends - cache.cached).clip(max=PASS_WIDTH), 0)
            unseen = read_tokens(state.tokens, cache.cached, PASS_WIDTH)
            kv, hidden = paged.extend(model, cache.kv, state.table, unseen, cache.cached, counts)
            cache = DraftCache(kv, cache.cached + counts)
            drafting = (counts > 0) & (cache.cached == ends)

            logits = unembed(model, hidden[rows, (counts - 1).clip(0)][:, None], drafting[:, None])
            logits = penalize(fit(logits, vocabulary), state.sampling, state.tokens, ends[:, None])
            keys = round_keys(state.sampling, state.lengths, drafted + Use.DRAFT.value)
            token, distribution = sample(logits[:, 0], state.sampling, keys)
            made = drafting.astype(jnp.int32)
            if self.min_confidence:
                confidence *= jnp.where(drafting, jax.nn.softmax(logits[:, 0]).max(-1), 1.0)
            return Drafting(
                replace(state, tokens=write_tokens(state.tokens, ends, token[:, None], made), drafter=cache),
                drafted + made,
                probs.at[rows, jnp.where(drafting, drafted, width)].set(distribution, mode="drop"),
                confidence,
                tokens_read + jnp.where(counts > 0, cache.cached, 0),
            )

        zeros = jnp.zeros_like(wanted)
        probs = jnp.zeros((len(wanted), width, vocabulary), jnp.float32)
        start = Drafting(state, zeros, probs, jnp.ones(len(wanted), jnp.float32), zeros)
        state, drafted, probs, _, tokens_read = lax.while_loop(lambda c: unfinished(c).any(), one_pass, start)
        read = paged.bytes_read(model, tokens_read)
        return state, Proposal(read_tokens(state.tokens, state.lengths, width), drafted, probs, read)


def fit(logits: Float[Array, "batch 1 own"], vocabulary: int) -> Float[Array, "batch 1 vocabulary"]:
    """Models that share a tokenizer may pad their embeddings to different sizes."""
    missing = max(0, vocabulary - logits.shape[-1])
    return jnp.pad(logits[..., :vocabulary], ((0, 0), (0, 0), (0, missing)), constant_values=-jnp.inf)
