"""Drafts with a smaller model that shares the target's tokenizer."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from specjax.decoder import Drafter
from specjax.errors import SpecjaxError
from specjax.kv import paged
from specjax.kv.placement import Capacity
from specjax.models.transformer import Block, Model, unembed
from specjax.sampling import Use, penalize, round_keys, sample
from specjax.state import Params, Proposal, Span, State, read_tokens, write_tokens
from specjax.structs import part, pytree

# After a fully accepted round the model has seen neither its last draft nor the target's token.
PASS_WIDTH = 2


@pytree
class DraftCache:
    kv: paged.Pools
    cached: Int[Array, " batch"]


class Drafting(NamedTuple):
    """Progress within a round. The drafts so far follow each row's tokens in `state`."""

    state: State
    drafted: Int[Array, " batch"]
    probs: Float[Array, "batch width vocabulary"]
    confidence: Float[Array, " batch"]
    tokens_read: Int[Array, " batch"]

    @classmethod
    def after(cls, state: State, drafted: Int[Array, " batch"], probs: Array) -> "Drafting":
        """Forgets whatever the model saw past these drafts: the last round's rejected ones, say."""
        seen = jnp.minimum(state.drafter.cached, (state.lengths + drafted - 1).clip(0))
        cache = DraftCache(state.drafter.kv, seen)
        ones = jnp.ones(len(drafted), jnp.float32)
        return cls(replace(state, drafter=cache), drafted, probs, ones, jnp.zeros_like(drafted))

    def proposal(self, model: Model) -> Proposal:
        drafts = read_tokens(self.state.tokens, self.state.lengths, self.probs.shape[1])
        return Proposal(drafts, self.drafted, self.probs, paged.bytes_read(model, self.tokens_read))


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

    def init(self, params: Params, capacity: Capacity) -> DraftCache:
        if not isinstance(params.drafter, Model):
            raise SpecjaxError("this drafter needs a draft model: pass Params(target, load_model(...))")
        if params.drafter.split.mesh != params.target.split.mesh:
            raise SpecjaxError("load the draft model with the target's tensor_parallel")
        pools = paged.allocate(params.drafter, capacity.drafter_pages, capacity.page_size)
        return DraftCache(pools, jnp.zeros(capacity.batch, jnp.int32))

    def observe(self, params: Params, state: State, span: Span) -> State:
        if not span.is_prompt:  # The model ran the accepted drafts as it made them.
            return state
        model, cache, rows = params.drafter, state.drafter, span.rows
        counts = jnp.where(state.prompt_lengths[rows] < model.config.context_length, span.counts, 0)
        block = Block(span.tokens, span.starts, counts, state.horizons[rows])
        kv, _ = paged.extend(model, cache.kv, state.placement.drafter_table[rows], block)
        return replace(state, drafter=DraftCache(kv, cache.cached.at[rows].set(span.starts + span.counts)))

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        start = Drafting.after(state, jnp.zeros_like(wanted), no_probs(params, len(wanted), width))
        done = self.draft_until(
            params.drafter, start, wanted, lambda index: draft_keys(state, state.lengths, index)
        )
        return done.state, done.proposal(params.drafter)

    def draft_until(
        self,
        model: Model,
        start: Drafting,
        wanted: Int[Array, " batch"],
        keys: Callable[[Int[Array, " batch"]], Key[Array, " batch"]],
    ) -> Drafting:
        """Draws each row's draft `i` with `keys(i)`, until it has as many as are wanted."""
        wanted = jnp.minimum(wanted, model.config.context_length - start.state.lengths + 1)
        rows, (_, width, vocabulary) = jnp.arange(len(wanted)), start.probs.shape

        def unfinished(so_far: Drafting) -> Bool[Array, " batch"]:
            return (so_far.drafted < wanted) & ~(so_far.confidence < self.min_confidence)

        def one_pass(so_far: Drafting) -> Drafting:
            """Feeds each row the tokens that the model has not seen, and drafts where none remain."""
            state, drafted, probs, confidence, tokens_read = so_far
            cache, ends = state.drafter, state.lengths + drafted
            counts = jnp.where(unfinished(so_far), (ends - cache.cached).clip(max=PASS_WIDTH), 0)
            unseen = Block(
                read_tokens(state.tokens, cache.cached, PASS_WIDTH), cache.cached, counts, state.horizons
            )
            kv, hidden = paged.extend(model, cache.kv, state.placement.drafter_table, unseen)
            cache = DraftCache(kv, cache.cached + counts)
            drafting = (counts > 0) & (cache.cached == ends)

            logits = unembed(model, hidden[rows, (counts - 1).clip(0)][:, None], drafting[:, None])
            logits = penalize(fit(logits, vocabulary), state.sampling, state.tokens, ends[:, None])
            token, distribution = sample(logits[:, 0], state.sampling, keys(drafted))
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

        return lax.while_loop(lambda so_far: unfinished(so_far).any(), one_pass, start)


def draft_keys(
    state: State, lengths: Int[Array, " batch"], index: Int[Array, " batch"]
) -> Key[Array, " batch"]:
    """For a draft of the round that starts at `lengths`."""
    return round_keys(state.sampling, lengths, index + Use.DRAFT.value)


def no_probs(params: Params, batch: int, width: int) -> Float[Array, "batch width vocabulary"]:
    return jnp.zeros((batch, width, params.target.config.vocab_size), jnp.float32)


def fit(logits: Float[Array, "batch 1 own"], vocabulary: int) -> Float[Array, "batch 1 vocabulary"]:
    """Models that share a tokenizer may pad their embeddings to different sizes."""
    missing = max(0, vocabulary - logits.shape[-1])
    return jnp.pad(logits[..., :vocabulary], ((0, 0), (0, 0), (0, missing)), constant_values=-jnp.inf)
