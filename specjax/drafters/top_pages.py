"""ASPIRE's drafter (arXiv:2609.17943): each request drafts in the passes that verify the others."""

import dataclasses
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.budget import LEAST_TOKENS, best_positions
from specjax.attention.queries import Queries, no_queries, save
from specjax.attention.views import SomePages
from specjax.core.costs import Work
from specjax.core.decoder import Decoder
from specjax.core.part import Needs
from specjax.core.state import Params, PassPlan, Proposal, Span, State
from specjax.drafters.drafts import Drafts, draft_keys, draw_draft
from specjax.drafters.self_drafting import SelfDrafter, draft_once
from specjax.kv.capacity import Capacity
from specjax.kv.paged import PagedKV, Taps
from specjax.kv.scores import Reach
from specjax.models.config import ModelConfig
from specjax.models.parallel import BY_HEAD, REPLICATED
from specjax.models.transformer import Model
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import option
from specjax.utils.structs import part
from specjax_kernels import Backend

PAGE_SIZE = 16  # tokens
RECENT = 128  # tokens
LEAST_PAGES = 3  # The newest two, since the last may be nearly empty, and one by score.


class Progress(NamedTuple):
    """The drafter's state. Drafts outlive a step, since a row may be in mid-draft when another is verified."""

    drafts: Drafts
    queries: Queries  # the refresh layer's last, and before it a verification's first
    unscored: Int[Array, "batch 2"]  # how many tokens each of those saw; 0 once the scores have it
    scores: Float[Array, "batch pages"]
    drafting: Bool[Array, " batch"]  # the rows that draft in the target's next pass


@part
class TopPageDrafter(SelfDrafter):
    """Drafts on one list of pages for all layers and heads: those that the `refresh_layer` attends to most.

    With `refresh`, that layer reads everything while drafting too, and the list follows each draft. Without,
    the list changes only at a verification. If `synchronized`, rows wait to be verified together.

    A pass that verifies any row runs the target's real weights, so only the other passes use a rounded copy.
    """

    tokens: int = option(512, LEAST_TOKENS, 2**24)
    share: float = option(0.07, 0, 1)
    _: dataclasses.KW_ONLY
    refresh: bool = True
    refresh_layer: int | None = None  # by default the last but one; a negative one counts from the end
    synchronized: bool = False

    @property
    def needs(self) -> Needs:
        return super().needs | Needs(page_size=PAGE_SIZE, same_rounds=True, mixed_passes=not self.synchronized)

    @property
    def can_pause(self) -> bool:
        return False

    def check(self, decoder: Decoder) -> None:
        if not (self.synchronized or decoder.lossless):
            raise SpecjaxError(
                "aspire drafts inside the pass that verifies other rows, and that pass cannot select both "
                "pages and tokens; set synchronized=true to verify sparsely"
            )

    def query_layers(self, config: ModelConfig) -> tuple[int, ...]:
        layers = config.num_layers
        layer = max(0, layers - 2) if self.refresh_layer is None else self.refresh_layer
        if not -layers <= layer < layers:
            raise SpecjaxError(f"refresh_layer is {layer}, but the model's layers are 0 to {layers - 1}")
        return (layer % layers,)

    def init(self, params: Params, capacity: Capacity) -> Progress:
        batch, layers = capacity.batch, self.query_layers(params.target.config)
        return Progress(
            Drafts.none(params, batch, capacity.drafts),
            no_queries(params.target, layers, batch, 2),
            jnp.zeros((batch, 2), jnp.int32),
            jnp.zeros((batch, capacity.pages_for(capacity.context)), jnp.float32),
            jnp.zeros(batch, jnp.bool_),
        )

    def observe(self, params: Params, state: State, span: Span) -> State:
        progress, rows, kept = state.drafter, span.rows, span.counts
        two = (kept > 1) & (not span.is_prompt)
        slots = span.last_slots(1).at[:, 0].max(jnp.where(two, 1, -1))
        unscored = jnp.stack([span.starts + kept, jnp.where(two, span.starts + 1, 0)], axis=1)

        def after_a_round(values: Array, new: Array | int) -> Array:
            return values.at[jnp.where(kept > 0, rows, len(values))].set(new, mode="drop")

        drafts = progress.drafts._replace(
            counts=after_a_round(progress.drafts.counts, 0),
            kv_bytes_read=after_a_round(progress.drafts.kv_bytes_read, 0),
        )
        queries, unscored = (
            save(progress.queries, rows, span.queries, slots),
            after_a_round(progress.unscored, unscored),
        )
        state = replace(state, drafter=progress._replace(drafts=drafts, queries=queries, unscored=unscored))
        return state if span.is_prompt or not self._shares_pass(state) else self._draw_from_pass(state, span)

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        def behind(state: State) -> Bool[Array, " batch"]:
            return state.drafter.drafts.counts < wanted

        def none_to_verify(state: State) -> Bool[Array, ""]:
            return behind(state).any() & (self.synchronized | (behind(state) == state.active).all())

        def one_pass(state: State) -> State:
            drafting = behind(state)
            state, view = self._select(params, state, drafting)
            taps = Taps(queries=self.query_layers(params.target.config))
            return self._advance(
                *draft_once(params, state, state.drafter.drafts, drafting, view, taps), drafting
            )

        state = lax.while_loop(none_to_verify, one_pass, state)
        if not self._shares_pass(state):
            return state, state.drafter.drafts.proposal(state)

        drafting = behind(state)
        state, view = self._select(params, state, drafting)
        # A row runs under two tokens a pass on average. One that is ready but finds no room waits.
        ready, drafts, room = state.active & ~drafting, state.drafter.drafts, 2 * len(wanted) + width
        tokens = drafting.sum() + jnp.cumsum(jnp.where(ready, drafts.counts + 1, 0))
        plan = PassPlan(ready & (tokens <= room), drafting, view, room)
        state = replace(state, drafter=state.drafter._replace(drafting=drafting))
        return state, replace(drafts.proposal(state), plan=plan)

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        one_layer = lengths.astype(jnp.float32) / params.target.config.num_layers
        refreshing = Work(keys=1.5 * one_layer, pairs=1.5 * one_layer)  # It attends, and then scores.
        draft = super().drafting_work(params, lengths)[0]
        return draft.plus(refreshing, float(self.refresh)), Work(keys=one_layer, pairs=one_layer)

    def choose_pages(
        self,
        backend: Backend,
        scores: Float[Array, "batch pages"],
        lengths: Int[Array, " batch"],
        page_size: int,
    ) -> Int[Array, "batch selected"]:
        table_width, pages, counts = (
            scores.shape[1],
            -(-lengths // page_size),
            self._pages_read(lengths, page_size),
        )
        recent = (counts // 2).clip(max=RECENT // page_size).clip(LEAST_PAGES - 1)
        pinned = jnp.arange(table_width)[None] >= (pages - recent)[:, None]
        size = min(table_width, max(LEAST_PAGES, -(-self.largest_budget(table_width * page_size) // page_size)))
        return best_positions(backend, scores, pinned, pages, counts, size)

    def _shares_pass(self, state: State) -> bool:
        """Whether some rows can draft in the pass that verifies others."""
        batch, most_drafts = state.drafter.drafts.entropies.shape
        return not self.synchronized and batch > 1 and most_drafts > 0

    def _draw_from_pass(self, state: State, span: Span) -> State:
        """Gives one more draft to each row that drafted in the target's pass."""
        assert span.logits is not None
        drafting, drafts = state.drafter.drafting, state.drafter.drafts
        state = replace(state, drafter=state.drafter._replace(drafting=jnp.zeros_like(drafting)))
        drafts = drafts.charged(jnp.where(drafting, span.kv_bytes_read, 0.0))
        keys, first = (
            draft_keys(state, state.lengths, drafts.counts),
            jax.tree.map(lambda x: x[:, :1], span.queries),
        )
        return self._advance(*draw_draft(state, drafts, span.logits[:, :1], drafting, keys), first, drafting)

    def _pages_read(self, lengths: Int[Array, " batch"], page_size: int) -> Int[Array, " batch"]:
        return (-(-self.budget(lengths) // page_size)).clip(LEAST_PAGES)

    def _advance(self, state: State, drafts: Drafts, queries: Queries, drafted: Bool[Array, " batch"]) -> State:
        progress = state.drafter._replace(drafts=drafts)
        if self.refresh:
            saved = save(
                progress.queries, jnp.arange(len(drafted)), queries, jnp.where(drafted, 0, -1)[:, None]
            )
            seen = jnp.where(drafted, state.cached + drafts.counts, progress.unscored[:, 0])
            progress = progress._replace(queries=saved, unscored=progress.unscored.at[:, 0].set(seen))
        return replace(state, drafter=progress)

    def _select(self, params: Params, state: State, drafting: Bool[Array, " batch"]) -> tuple[State, SomePages]:
        """Selects the pages for each row's next draft."""
        page_size, lengths = state.kv.page_size, state.cached + state.drafter.drafts.counts + 1
        needed = self._pages_read(lengths, page_size) * page_size < lengths
        state = self._rescore(params, state, drafting, needed)
        chosen = self.choose_pages(params.target.backend, state.drafter.scores, lengths, page_size)
        (layer,) = self.query_layers(params.target.config)
        return state, SomePages(chosen, drafting, page_size, layer if self.refresh else None)

    def _rescore(
        self, params: Params, state: State, drafting: Bool[Array, " batch"], needed: Bool[Array, " batch"]
    ) -> State:
        progress, drafts = state.drafter, state.drafter.drafts
        unscored, scores = jnp.where(drafting[:, None], progress.unscored, 0), jnp.zeros_like(progress.scores)
        for slot, seen in enumerate(unscored.T):
            reach = Reach(state.page_tables.target, seen, (needed & (seen > 0)).astype(jnp.int32))
            queries = jax.tree.map(lambda each, slot=slot: each[:, slot, None], progress.queries)
            more, bytes_read = page_scores(params.target, state.kv, queries, reach)
            scores, drafts = scores + more, drafts.charged(bytes_read)
        scores = jnp.where(unscored[:, :1] > 0, scores, progress.scores)
        return replace(
            state,
            drafter=progress._replace(drafts=drafts, unscored=progress.unscored - unscored, scores=scores),
        )


def page_scores(
    model: Model, kv: PagedKV, queries: Queries, reach: Reach
) -> tuple[Float[Array, "batch pages"], Float[Array, " batch"]]:
    """Returns each page's score, and the bytes read.

    A token scores its highest probability in any of a layer's heads, and a page scores the sum over its tokens.
    """
    scores, bytes_read = kv.layer_scores(model, queries, reach, jnp.max)
    parallel = model.parallel
    over_heads = parallel.per_device(lambda own: parallel.largest(own.squeeze(0).max(1)), BY_HEAD, REPLICATED)
    return over_heads(scores).reshape(*reach.table.pages.shape, -1).sum(-1), bytes_read
