"""Drafts with a smaller model that shares the target's tokenizer."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key

from specjax.attention.heads import HeadIds, as_head_ids, check_heads, layers_of
from specjax.attention.queries import Queries, no_queries, save
from specjax.core.costs import Work
from specjax.core.drafter import Drafter, PagedCache
from specjax.core.part import Needs
from specjax.core.state import Params, Proposal, Span, State
from specjax.drafters.drafts import Drafts, check_confidence, draft_keys, draw_draft
from specjax.drafters.head import draft_logits
from specjax.drafters.work import draft_work, paying_confidence
from specjax.kv.capacity import Capacity
from specjax.kv.paged import PagedKV, Taps
from specjax.kv.scores import Reach
from specjax.kv.sizes import bytes_per_token, bytes_read
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Model
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import part, pytree

# After a fully accepted round the model has seen neither its last draft nor the target's token.
PASS_WIDTH = 2
LAZY_PASS_WIDTH = 4  # A lazy model has also missed the rounds in which another source drafted.
CATCH_UP_PASSES = 4  # in one round, so that a long prompt does not stall the other rows


@pytree
class DraftCache:
    kv: Any
    cached: Int[Array, " batch"]  # the tokens in `kv`


class Drafting(NamedTuple):
    """The carry of the loop that draws one round's drafts."""

    state: State
    drafts: Drafts
    queries: Queries  # the queries of the pass that each draft was drawn from

    @classmethod
    def after(cls, state: State, drafts: Drafts) -> "Drafting":
        """Starts after these drafts, dropping later tokens from the model's cache, such as rejected drafts."""
        seen = jnp.minimum(state.drafter.cached, (state.lengths + drafts.counts - 1).clip(0))
        return cls(replace(state, drafter=DraftCache(state.drafter.kv, seen)), drafts, {})

    def proposal(self) -> Proposal:
        return self.drafts.proposal(self.state)


@part
class ModelDrafter(Drafter):
    """Samples from the `Model` in `params.drafter`. It stops drafting where that model's context ends.

    A row's round ends early once the product of the model's top probabilities falls under `min_confidence`.
    That never drops a draft already drawn, so sampling stays exact. None sets it by what a draft costs.
    With `heads`, it also tells a sparse verifier which tokens those heads attended to. If `lazy`, it reads a
    prompt only once asked to draft.
    """

    min_confidence: float | None = 0.0
    _: KW_ONLY
    heads: HeadIds = ()
    lazy: bool = False
    description: ClassVar[str] = "the draft model"

    def __post_init__(self) -> None:
        object.__setattr__(self, "heads", as_head_ids(self.heads))
        check_confidence(self.min_confidence)

    @property
    def needs(self) -> Needs:
        return Needs(draft_model=True, own_pages=not self.lazy)

    @property
    def can_pause(self) -> bool:
        return self.lazy

    @property
    def pass_width(self) -> int:
        return LAZY_PASS_WIDTH if self.lazy else PASS_WIDTH

    def model(self, params: Params) -> Model:
        if (model := params.find(lambda each: isinstance(each, Model))) is None:
            raise SpecjaxError("this drafter needs a draft model: pass Params(target, load_model(...))")
        return model.for_drafts()

    # The next four methods manage the draft model's cache, which a subclass may replace.
    def paged_cache(self, params: Params) -> PagedCache:
        model = self.model(params)
        return PagedCache(bytes_per_token(model.parallel, model.kv_dtype), weights=model)

    def allocate(self, params: Params, capacity: Capacity) -> Any:
        return PagedKV.allocate(self.model(params), capacity.drafter_pages, capacity.page_size)

    def extend(
        self,
        params: Params,
        state: State,
        rows: Int[Array, " rows"],
        inputs: TokenBatch,
        query_layers: tuple[int, ...] = (),
    ) -> tuple[Any, Float[Array, "rows hidden"], Queries]:
        """Returns the new cache, the hidden state at each row's last token, and those layers' queries."""
        table = state.page_tables.drafter.at(rows)
        kv, outputs = state.drafter.kv.extend(
            self.model(params), table, inputs, taps=Taps(queries=query_layers)
        )
        return kv, inputs.last(outputs.hidden), outputs.queries

    def tokens_read(self, params: Params, lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
        return lengths

    def init(self, params: Params, capacity: Capacity) -> DraftCache:
        model = self.model(params)
        if model.parallel.mesh != params.target.parallel.mesh:
            raise SpecjaxError("load the draft model with the target's tensor_parallel or mesh")
        check_heads(self.heads, model.config)
        return DraftCache(self.allocate(params, capacity), jnp.zeros(capacity.batch, jnp.int32))

    def observe(self, params: Params, state: State, span: Span) -> State:
        cached, rows = state.drafter.cached, span.rows
        if self.lazy:  # Many rounds may pass before it drafts again, so it forgets rejected drafts now.
            kept = jnp.minimum(cached[rows], span.starts + span.counts)
            valid = state.page_tables.drafter.reused[rows] if span.is_prompt else kept
            return replace(state, drafter=DraftCache(state.drafter.kv, cached.at[rows].set(valid)))
        if not span.is_prompt:  # The model ran the accepted drafts as it made them.
            return state
        counts = jnp.where(
            state.prompt_lengths[rows] < self.model(params).config.context_length, span.counts, 0
        )
        inputs = TokenBatch.of(span.tokens, span.starts, counts, state.prompt_lengths[rows])
        kv, _, _ = self.extend(params, state, rows, inputs)
        return replace(state, drafter=DraftCache(kv, cached.at[rows].set(span.starts + span.counts)))

    def forget(self, state: State, positions: Int[Array, " batch"]) -> State:
        return replace(
            state, drafter=replace(state.drafter, cached=jnp.minimum(state.drafter.cached, positions))
        )

    def cached(self, params: Params, state: State) -> Int[Array, " batch"]:
        was_read = state.prompt_lengths < self.model(params).config.context_length
        return jnp.where(was_read, jnp.minimum(state.drafter.cached, state.cached), 0)

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        model, batch = self.model(params), len(wanted)
        if self.lazy:
            state, wanted = self.catch_up(params, state, wanted)
        start = Drafting.after(state, Drafts.for_round(params, state, wanted, width))
        start = start._replace(queries=no_queries(model, layers_of(self.heads), batch, width))
        done = self.draft_until(params, start, wanted, lambda index: draft_keys(state, state.lengths, index))
        proposal = done.proposal()
        if self.heads:
            reach = Reach(state.page_tables.drafter, state.cached, proposal.counts)
            importance, read = done.state.drafter.kv.head_scores(model, done.queries, reach, self.heads)
            proposal = replace(proposal, importance=importance, kv_bytes_read=proposal.kv_bytes_read + read)
        return done.state, proposal

    def backlog(self, params: Params, state: State) -> Float[Array, " batch"]:
        unread = (state.cached - state.drafter.cached).clip(0).astype(jnp.float32)
        return jnp.where(state.lengths <= self.model(params).config.context_length, unread, jnp.inf)

    def catch_up(
        self, params: Params, state: State, wanted: Int[Array, " batch"]
    ) -> tuple[State, Int[Array, " batch"]]:
        """Reads backlogs in wide passes, a row at a time. A row that is still behind makes no drafts yet."""
        backend = self.model(params).backend
        # Most backlogs are short, so the pass is narrower on a backend where compute is scarce and even padding
        # takes time.
        width = min(backend.prefill_chunk // (4 if backend.skips_dead_rows else 1), state.tokens.shape[1])

        def behind(state: State) -> Bool[Array, " batch"]:
            backlog = self.backlog(params, state)
            return (wanted > 0) & (backlog >= 2 * self.pass_width) & jnp.isfinite(backlog)

        def read(carry: tuple[Array, State]) -> tuple[Array, State]:
            passes, state = carry
            row, cached = behind(state).argmax()[None], state.drafter.cached
            starts, counts = cached[row], (state.cached - cached)[row].clip(max=width)
            kv, _, _ = self.extend(params, state, row, state.inputs(starts, counts, width, row))
            return passes + 1, replace(state, drafter=DraftCache(kv, cached.at[row].add(counts)))

        _, state = lax.while_loop(
            lambda carry: (carry[0] < CATCH_UP_PASSES) & behind(carry[1]).any(), read, (jnp.int32(0), state)
        )
        return state, jnp.where(behind(state), 0, wanted)

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        return draft_work(self.model(params), params.target, self.tokens_read(params, lengths)), Work()

    def catching_up_work(self, params: Params, backlog: Float[Array, " batch"]) -> Work:
        each = self.drafting_work(params, backlog.astype(jnp.int32))[0]
        return Work(jnp.where(backlog >= self.pass_width, jnp.float32(each.passes), 0.0), each.tokens * backlog)

    def draft_until(
        self,
        params: Params,
        start: Drafting,
        wanted: Int[Array, " batch"],
        keys: Callable[[Int[Array, " batch"]], Key[Array, " batch"]],
    ) -> Drafting:
        """Draws each row's draft `i` with `keys(i)`, until it has as many as are wanted."""
        model, rows, width = self.model(params), jnp.arange(len(wanted)), self.pass_width
        wanted = jnp.minimum(wanted, model.config.context_length - start.state.lengths + 1)
        if (threshold := self.min_confidence) is None:
            threshold = paying_confidence(model, params.target)

        def unfinished(so_far: Drafting) -> Bool[Array, " batch"]:
            more = so_far.drafts.counts < wanted
            return more & ~(so_far.drafts.confidence < threshold) if threshold else more

        def one_pass(so_far: Drafting) -> Drafting:
            """Feeds each row the tokens that the model has not seen, and drafts where none remain."""
            state, drafts, saved = so_far
            cache, ends = state.drafter, state.lengths + drafts.counts
            counts = jnp.where(unfinished(so_far), (ends - cache.cached).clip(max=width), 0)
            unseen = state.inputs(cache.cached, counts, width)
            kv, hidden, queries = self.extend(params, state, rows, unseen, tuple(saved))
            state = replace(state, drafter=DraftCache(kv, cache.cached + counts))
            drafting = (counts > 0) & (state.drafter.cached == ends)

            last = drafting[:, None] & (jnp.arange(width)[None] == counts[:, None] - 1)
            saved = save(saved, rows, queries, jnp.where(last, drafts.counts[:, None], -1))
            logits = draft_logits(model, hidden, drafting, state.tokens, ends - 1)[:, None]
            read = self.tokens_read(params, jnp.where(counts > 0, state.drafter.cached, 0))
            logits, drafts = fit(logits, drafts.probs.shape[-1]), drafts.charged(bytes_read(model, read))
            return Drafting(*draw_draft(state, drafts, logits, drafting, keys(drafts.counts)), saved)

        return lax.while_loop(lambda so_far: unfinished(so_far).any(), one_pass, start)


def fit(logits: Float[Array, "batch 1 own"], vocabulary: int) -> Float[Array, "batch 1 vocabulary"]:
    """Pads or cuts logits to the target's vocabulary size.

    Models that share a tokenizer may pad their embeddings to different sizes.
    """
    missing = max(0, vocabulary - logits.shape[-1])
    return jnp.pad(logits[..., :vocabulary], ((0, 0), (0, 0), (0, missing)), constant_values=-jnp.inf)
