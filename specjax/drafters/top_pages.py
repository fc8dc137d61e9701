"""ASPIRE's drafter (arXiv:2609.17943): each request drafts in the passes that verify the others."""

import dataclasses
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.budget import LEAST_TOKENS, best_positions
from specjax.attention.views import SomePages
from specjax.core.costs import Work, scattered
from specjax.core.decoder import Decoder
from specjax.core.part import Needs
from specjax.core.state import Params, PassPlan, Proposal, Span, State
from specjax.drafters.drafts import Drafts, draft_keys, draw_draft
from specjax.drafters.self_drafting import SparseDrafter, draft_once
from specjax.kv.capacity import Capacity
from specjax.kv.paged import LayerScores, Taps
from specjax.models.config import ModelConfig
from specjax.models.parallel import BY_KV_HEAD, REPLICATED
from specjax.models.transformer import Model
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import option
from specjax.utils.structs import part
from specjax_kernels import Backend, Scoring

PAGE_SIZE = 16  # tokens
RECENT = 128  # tokens
LEAST_PAGES = 3  # The newest two, since the last may be nearly empty, and one by score.


class Progress(NamedTuple):
    """The drafter's state. Drafts outlive a step, since a row may be in mid-draft when another is verified."""

    drafts: Drafts
    scores: Float[Array, "batch pages"]
    drafting: Bool[Array, " batch"]  # the rows that draft in the target's next pass


@part
class TopPageDrafter(SparseDrafter):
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lookup is not None or self.min_confidence != 0:
            raise SpecjaxError("TopPageDrafter takes no lookup or min_confidence, since its rows share passes")

    @property
    def needs(self) -> Needs:
        reason = "it drafts on pages from anywhere in the target's cache"
        own = Needs(
            resident_kv=reason, page_size=PAGE_SIZE, same_rounds=True, mixed_passes=not self.synchronized
        )
        return super().needs | own

    @property
    def can_pause(self) -> bool:
        return False

    def check(self, decoder: Decoder) -> None:
        if not (self.synchronized or decoder.lossless):
            raise SpecjaxError(
                "aspire drafts inside the pass that verifies other rows, and that pass cannot select both "
                "pages and tokens; set synchronized=true to verify sparsely"
            )

    def scoring(self, config: ModelConfig) -> dict[int, Scoring]:
        layers = config.num_layers
        layer = max(0, layers - 2) if self.refresh_layer is None else self.refresh_layer
        if not -layers <= layer < layers:
            raise SpecjaxError(f"refresh_layer is {layer}, but the model's layers are 0 to {layers - 1}")
        return {layer % layers: Scoring(jnp.max)}

    def init(self, params: Params, capacity: Capacity) -> Progress:
        batch, pages = capacity.batch, capacity.pages_for(capacity.context)
        drafts = Drafts.none(params, batch, capacity.drafts)
        return Progress(drafts, jnp.zeros((batch, pages), jnp.float32), jnp.zeros(batch, jnp.bool_))

    def observe(self, params: Params, state: State, span: Span) -> State:
        progress, kept = state.drafter, span.counts > 0

        def anew(values: Array, new: Array | int) -> Array:
            return values.at[jnp.where(kept, span.rows, len(values))].set(new, mode="drop")

        drafts = progress.drafts._replace(
            counts=anew(progress.drafts.counts, 0), kv_bytes_read=anew(progress.drafts.kv_bytes_read, 0)
        )
        if span.is_prompt:  # Until a pass has scored them, the sinks' page and the newest ones count most.
            by_age = jnp.arange(progress.scores.shape[1], dtype=jnp.float32).at[0].set(jnp.inf)[None]
            return replace(
                state, drafter=progress._replace(drafts=drafts, scores=anew(progress.scores, by_age))
            )
        state = replace(state, drafter=progress._replace(drafts=drafts))
        state = self._rescored(params, state, span.scores, kept | (progress.drafting & self.refresh))
        return self._draw_from_pass(state, span) if self._shares_pass(state) else state

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        def behind(state: State) -> Bool[Array, " batch"]:
            return state.drafter.drafts.counts < wanted

        def none_to_verify(state: State) -> Bool[Array, ""]:
            return behind(state).any() & (self.synchronized | (behind(state) == state.active).all())

        def one_pass(state: State) -> State:
            drafting = behind(state)
            view = self._select(params, state, drafting)
            taps = Taps(scores=tuple(self.scoring(params.target.config).items()) if self.refresh else ())
            state, drafts, scores = draft_once(params, state, state.drafter.drafts, drafting, view, taps)
            state = replace(state, drafter=state.drafter._replace(drafts=drafts))
            return self._rescored(params, state, scores, drafting)

        state = lax.while_loop(none_to_verify, one_pass, state)
        if not self._shares_pass(state):
            return state, state.drafter.drafts.proposal(state)

        drafting = behind(state)
        view = self._select(params, state, drafting)
        # A row runs under two tokens a pass on average. One that is ready but finds no room waits.
        ready, drafts, room = state.active & ~drafting, state.drafter.drafts, 2 * len(wanted) + width
        tokens = drafting.sum() + jnp.cumsum(jnp.where(ready, drafts.counts + 1, 0))
        plan = PassPlan(ready & (tokens <= room), drafting, view, room)
        state = replace(state, drafter=state.drafter._replace(drafting=drafting))
        return state, replace(drafts.proposal(state), plan=plan)

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        one_layer = lengths.astype(jnp.float32) / params.target.config.num_layers
        refreshing = Work(keys=one_layer, pairs=one_layer)
        draft = scattered(super().drafting_work(params, lengths)[0])
        return draft.plus(refreshing, float(self.refresh)), Work()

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
        drafts = drafts.charged(jnp.where(drafting, span.kv_bytes_read, 0.0))
        keys = draft_keys(state, state.lengths, drafts.counts)
        state, drafts = draw_draft(state, drafts, span.logits[:, :1], drafting, keys)
        return replace(state, drafter=state.drafter._replace(drafts=drafts, drafting=jnp.zeros_like(drafting)))

    def _pages_read(self, lengths: Int[Array, " batch"], page_size: int) -> Int[Array, " batch"]:
        return (-(-self.budget(lengths) // page_size)).clip(LEAST_PAGES)

    def _select(self, params: Params, state: State, drafting: Bool[Array, " batch"]) -> SomePages:
        """Selects the pages for each row's next draft."""
        page_size, lengths = state.kv.page_size, state.cached + state.drafter.drafts.counts + 1
        chosen = self.choose_pages(params.target.backend, state.drafter.scores, lengths, page_size)
        (layer,) = self.scoring(params.target.config)
        return SomePages(chosen, drafting, page_size, layer if self.refresh else None)

    def _rescored(
        self, params: Params, state: State, scores: LayerScores, rows: Bool[Array, " batch"]
    ) -> State:
        (layer,) = self.scoring(params.target.config)
        if layer not in scores:
            return state
        new = page_scores(params.target, scores[layer], state.kv.page_size)
        kept = jnp.where(rows[:, None], new, state.drafter.scores)
        return replace(state, drafter=state.drafter._replace(scores=kept))


def page_scores(
    model: Model, scores: Float[Array, "batch kv_heads context"], page_size: int
) -> Float[Array, "batch pages"]:
    """A token scores its highest probability in any of a layer's heads, and a page the sum over its tokens."""
    parallel = model.parallel
    over_heads = parallel.per_device(lambda own: parallel.largest(own.max(1)), BY_KV_HEAD, REPLICATED)
    return over_heads(scores).reshape(len(scores), -1, page_size).sum(-1)
