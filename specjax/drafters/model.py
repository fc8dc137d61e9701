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
from specjax.kv.ring import RingKV, unstretched
from specjax.kv.scores import Reach
from specjax.kv.sizes import bytes_per_token, bytes_read, keys_read
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Model
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_fields, option
from specjax.utils.structs import part, pytree

# After a fully accepted round the model has seen neither its last draft nor the target's token.
PASS_WIDTH = 2
LAZY_PASS_WIDTH = 4  # A lazy model has also missed the rounds in which another source drafted.
CATCH_UP_PASSES = 4  # in one round, so that a long prompt does not stall the other rows
LONGEST_WINDOW = 2**24


@pytree
class DraftCache:
    kv: Any
    cached: Int[Array, " batch"]  # the tokens in `kv`


def with_cache(state: State, **changes: Any) -> State:
    return replace(state, drafter=replace(state.drafter, **changes))


class Drafting(NamedTuple):
    """The carry of the loop that draws one round's drafts."""

    state: State
    drafts: Drafts
    queries: Queries  # the queries of the pass that each draft was drawn from

    @classmethod
    def after(cls, state: State, drafts: Drafts) -> "Drafting":
        """Starts after these drafts, dropping later tokens from the model's cache, such as rejected drafts."""
        seen = jnp.minimum(state.drafter.cached, (state.lengths + drafts.counts - 1).clip(0))
        return cls(with_cache(state, cached=seen), drafts, {})

    def proposal(self) -> Proposal:
        return self.drafts.proposal(self.state)


@part
class ModelDrafter(Drafter):
    """Samples from the `Model` in `params.drafter`.

    With a `window`, the model sees only the first `sinks` tokens and that many of the newest, and it drafts at
    any length. Without one it sees every token, and stops drafting where its own context ends.

    A row's round ends early once the product of the model's top probabilities falls under `min_confidence`.
    That never drops a draft already drawn, so sampling stays exact. None sets it by what a draft costs.
    With `heads`, it also tells a sparse verifier which tokens those heads attended to. If `lazy`, it reads a
    prompt only once asked to draft.
    """

    min_confidence: float | None = 0.0
    _: KW_ONLY
    heads: HeadIds = ()
    lazy: bool = False
    window: int = option(0, 0, LONGEST_WINDOW)
    sinks: int = option(64, 0, LONGEST_WINDOW)
    description: ClassVar[str] = "the draft model"

    def __post_init__(self) -> None:
        object.__setattr__(self, "heads", as_head_ids(self.heads))
        check_confidence(self.min_confidence)
        check_fields(self, "window", "sinks")
        if self.window and self.heads:
            raise SpecjaxError(
                "heads must score the whole prompt, so they cannot have a window; leave either out"
            )

    @property
    def needs(self) -> Needs:
        return Needs(draft_model=True, own_pages=not (self.lazy or self.window), may_lag=self.lazy)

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

    def extent(self, params: Params) -> tuple[int, int]:
        """Returns the sinks and the window, cut down to what the model's context holds."""
        context = unstretched(self.model(params)).config.context_length
        sinks = min(self.sinks, context // 4)
        return sinks, min(self.window, context - sinks)

    def longest_text(self, params: Params) -> int:
        """Returns the length past which the model cannot draft."""
        return (params.target if self.window else self.model(params)).config.context_length

    def reading_width(self, params: Params, context: int) -> int:
        """Most backlogs are short, so their pass is narrower where compute is scarce and padding takes time."""
        backend = self.model(params).backend
        return min(backend.prefill_chunk // (4 if backend.skips_dead_rows else 1), context)

    # The next four methods manage the draft model's cache, which a subclass may replace.
    def paged_cache(self, params: Params) -> PagedCache | None:
        model = self.model(params)
        return (
            None if self.window else PagedCache(bytes_per_token(model.parallel, model.kv_dtype), weights=model)
        )

    def allocate(self, params: Params, capacity: Capacity) -> Any:
        if not self.window:
            return PagedKV.allocate(self.model(params), capacity.drafter_pages, capacity.page_size)
        # Drafting ahead can take back two rounds at once.
        spare = max(self.reading_width(params, capacity.context), 2 * (capacity.drafts + self.pass_width))
        return RingKV.allocate(self.model(params), capacity, *self.extent(params), spare)

    def extend(
        self,
        params: Params,
        state: State,
        rows: Int[Array, " rows"],
        inputs: TokenBatch,
        query_layers: tuple[int, ...] = (),
    ) -> tuple[Any, Float[Array, "rows hidden"], Queries]:
        """Returns the new cache, the hidden state at each row's last token, and those layers' queries."""
        if self.window:
            ring, hidden = state.drafter.kv.extend(self.model(params), rows, state.tokens[rows], inputs)
            return ring, inputs.last(hidden), {}
        table = state.page_tables.drafter.at(rows)
        kv, outputs = state.drafter.kv.extend(
            self.model(params), table, inputs, taps=Taps(queries=query_layers)
        )
        return kv, inputs.last(outputs.hidden), outputs.queries

    def tokens_read(self, params: Params, lengths: Int[Array, " batch"]) -> Int[Array, " batch"]:
        return lengths.clip(max=sum(self.extent(params))) if self.window else lengths

    def init(self, params: Params, capacity: Capacity) -> DraftCache:
        model = self.model(params)
        if model.parallel.mesh != params.target.parallel.mesh:
            raise SpecjaxError("load the draft model with the target's tensor_parallel or mesh")
        check_heads(self.heads, model.config)
        if self.heads and model.config.window:
            raise SpecjaxError(
                "heads must score the whole prompt, so the draft model cannot have a sliding window"
            )
        return DraftCache(self.allocate(params, capacity), jnp.zeros(capacity.batch, jnp.int32))

    def observe(self, params: Params, state: State, span: Span) -> State:
        cached, rows = state.drafter.cached, span.rows
        if self.window and span.is_prompt:
            return self.start_ring(params, state, span)
        if self.lazy:  # Many rounds may pass before it drafts again, so it forgets rejected drafts now.
            kept = jnp.minimum(cached[rows], span.starts + span.counts)
            valid = state.page_tables.drafter.reused[rows] if span.is_prompt else kept
            return with_cache(state, cached=cached.at[rows].set(valid))
        if not span.is_prompt:  # The model ran the accepted drafts as it made them.
            return state
        counts = jnp.where(
            state.prompt_lengths[rows] < self.model(params).config.context_length, span.counts, 0
        )
        inputs = TokenBatch.of(span.tokens, span.starts, counts, state.prompt_lengths[rows])
        kv, _, _ = self.extend(params, state, rows, replace(inputs, final_lengths=state.limits[rows] - 1))
        return with_cache(state, kv=kv, cached=cached.at[rows].set(span.starts + span.counts))

    def start_ring(self, params: Params, state: State, span: Span) -> State:
        """Empties the rings of rows in prefill. Unless it is lazy, the model reads a prompt's two ends last.

        What it skips depends on the prompt's length alone. So it needs nothing from a cached prefix, and a
        resumed row gets the KV that it had.
        """
        new = jnp.zeros(len(state.tokens), jnp.bool_).at[span.rows].set(span.counts > 0)
        zeros = jnp.zeros_like(state.cached)
        skipped = zeros if self.lazy else (state.prompt_lengths - sum(self.extent(params))).clip(0)
        state = skipping(state, new, skipped, zeros)
        if self.lazy:
            return state
        return self.read_backlogs(params, state, new & (state.unread <= 0), passes=None)

    def skip_ahead(self, params: Params, state: State, rows: Bool[Array, " batch"]) -> State:
        """Lets a lazy model that is far behind in a long text go on from a short stretch at its end.

        The ring then fills as the row decodes.
        """
        if not (self.lazy and self.window):
            return state
        (sinks, window), cache = self.extent(params), state.drafter
        in_one_round = CATCH_UP_PASSES * self.reading_width(params, state.tokens.shape[1])
        skipped = state.cached - sinks - min(window, max(in_one_round - sinks, in_one_round // 2))
        held = (cache.cached - cache.kv.skipped).clip(max=sinks)
        gains = (state.cached > sinks + window) & (skipped + held > cache.cached)
        return skipping(state, rows & gains, skipped, held)

    def forget(self, state: State, positions: Int[Array, " batch"]) -> State:
        return with_cache(state, cached=jnp.minimum(state.drafter.cached, positions))

    def cached(self, params: Params, state: State) -> Int[Array, " batch"]:
        if self.window:  # It has no pages that could fall short of the target's.
            return state.cached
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
        cached = self.skip_ahead(params, state, state.lengths > 0).drafter.cached
        unread = (state.cached - cached).clip(0).astype(jnp.float32)
        return jnp.where(state.lengths <= self.longest_text(params), unread, jnp.inf)

    def catch_up(
        self, params: Params, state: State, wanted: Int[Array, " batch"]
    ) -> tuple[State, Int[Array, " batch"]]:
        """Reads some of the backlogs of rows that want drafts. A row that is still behind makes none yet."""
        state = self.read_backlogs(params, self.skip_ahead(params, state, wanted > 0), wanted > 0)
        return state, jnp.where(self.is_behind(params, state), 0, wanted)

    def is_behind(self, params: Params, state: State) -> Bool[Array, " batch"]:
        """Whether a row's backlog needs wide passes. Drafting's own passes read a shorter one."""
        unread = state.cached - state.drafter.cached
        return (unread >= 2 * self.pass_width) & (state.lengths <= self.longest_text(params))

    def read_backlogs(
        self, params: Params, state: State, rows: Bool[Array, " batch"], passes: int | None = CATCH_UP_PASSES
    ) -> State:
        """Reads in wide passes, a row at a time."""
        width = self.reading_width(params, state.tokens.shape[1])

        def unfinished(carry: tuple[Array, State]) -> Bool[Array, ""]:
            done, state = carry
            return (rows & self.is_behind(params, state)).any() & (passes is None or done < passes)

        def read(carry: tuple[Array, State]) -> tuple[Array, State]:
            done, state = carry
            row, cached = (rows & self.is_behind(params, state)).argmax()[None], state.drafter.cached
            starts, counts = cached[row], (state.cached - cached)[row].clip(max=width)
            kv, _, _ = self.extend(params, state, row, state.inputs(starts, counts, width, row))
            return done + 1, with_cache(state, kv=kv, cached=cached.at[row].add(counts))

        return lax.while_loop(unfinished, read, (jnp.int32(0), state))[1]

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
        wanted = jnp.minimum(wanted, self.longest_text(params) - start.state.lengths + 1)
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
            state = with_cache(state, kv=kv, cached=cache.cached + counts)
            drafting = (counts > 0) & (state.drafter.cached == ends)

            last = drafting[:, None] & (jnp.arange(width)[None] == counts[:, None] - 1)
            saved = save(saved, rows, queries, jnp.where(last, drafts.counts[:, None], -1))
            logits = draft_logits(model, hidden, drafting, state.tokens, ends - 1)[:, None]
            read = self.tokens_read(params, jnp.where(counts > 0, state.drafter.cached, 0))
            logits, drafts = (
                fit(logits, drafts.probs.shape[-1]),
                drafts.charged(bytes_read(model, keys_read(model.config, read))),
            )
            return Drafting(*draw_draft(state, drafts, logits, drafting, keys(drafts.counts)), saved)

        return lax.while_loop(lambda so_far: unfinished(so_far).any(), one_pass, start)


def skipping(
    state: State, rows: Bool[Array, " batch"], skipped: Int[Array, " batch"], held: Int[Array, " batch"]
) -> State:
    """Restarts these rows' rings, keeping `held` of their sinks. Skipped tokens count as cached."""
    ring, cached = state.drafter.kv, state.drafter.cached
    ring = replace(ring, skipped=jnp.where(rows, skipped, ring.skipped))
    return with_cache(state, kv=ring, cached=jnp.where(rows, skipped + held, cached))


def fit(logits: Float[Array, "batch 1 own"], vocabulary: int) -> Float[Array, "batch 1 vocabulary"]:
    """Pads or cuts logits to the target's vocabulary size.

    Models that share a tokenizer may pad their embeddings to different sizes.
    """
    missing = max(0, vocabulary - logits.shape[-1])
    return jnp.pad(logits[..., :vocabulary], ((0, 0), (0, 0), (0, missing)), constant_values=-jnp.inf)
