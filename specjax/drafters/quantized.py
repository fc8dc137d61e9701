"""The target's own weights, rounded, draft on the target's own KV, as in QSpec (arXiv:2410.11305)."""

from dataclasses import KW_ONLY, replace
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.attention.views import View
from specjax.core.costs import Work
from specjax.core.drafter import Acceptance, Drafter
from specjax.core.part import Needs
from specjax.core.state import MAX_DRAFTS, Params, Proposal, State
from specjax.drafters.drafts import Drafts, check_confidence, draft_keys, draw_draft
from specjax.drafters.head import draft_logits
from specjax.drafters.ngram import NgramDrafter
from specjax.drafters.self_drafting import draft_once
from specjax.drafters.suffix import SuffixDrafter
from specjax.drafters.work import draft_work, paying_confidence
from specjax.kv.capacity import Capacity
from specjax.utils.arrays import describe
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.structs import part
from specjax.utils.tokens import read_tokens, write_tokens


@part
class QuantizedDrafter(Drafter):
    """Drafts with the target's `draft_weights`. Verification overwrites the KV that they wrote.

    A row's round ends early once the product of the copy's top probabilities falls under `min_confidence`.
    None sets it by what a draft costs.

    With a `lookup`, each pass of the copy also runs up to `guesses` tokens that were looked up, and gives one
    more draft for each that is right. The drafts are the same as without it.

    Its slot counts the passes of the copy that each row has taken part in, over all of that row's requests.
    """

    min_confidence: float | None = 0.0
    _: KW_ONLY
    lookup: NgramDrafter | SuffixDrafter | None = None
    guesses: int = 3
    description: ClassVar[str] = "the rounded copy"
    usual_acceptance: ClassVar[Acceptance] = Acceptance(0.9, 0.9, weight=40)

    def __post_init__(self) -> None:
        check_confidence(self.min_confidence)
        if not isinstance(self.lookup, NgramDrafter | SuffixDrafter | None):
            raise SpecjaxError(
                f"lookup must be an NgramDrafter or a SuffixDrafter, not {describe(self.lookup)}"
            )
        if not (isinstance(self.guesses, int) and 1 <= self.guesses < MAX_DRAFTS):
            raise SpecjaxError(f"guesses must be from 1 to {MAX_DRAFTS - 1}, not {quoted(self.guesses)}")

    @property
    def needs(self) -> Needs:
        reason = "each draft reads all of the target's cache"
        return Needs(self_drafts=True, draft_weights=True, resident_kv=reason)

    def init(self, params: Params, capacity: Capacity) -> Int[Array, " batch"]:
        if params.target.draft_weights is None:
            raise SpecjaxError(
                "this drafter needs a rounded copy of the target: pass Params(with_draft_weights(target))"
            )
        return jnp.zeros(capacity.batch, jnp.int32)

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        def one_pass(state: State, drafts: Drafts) -> tuple[State, Drafts]:
            drafting = self.unfinished(params, drafts, wanted)
            state = replace(state, drafter=state.drafter + drafting.astype(jnp.int32))
            if self.lookup is None:
                return draft_once(params, state, drafts, drafting, View())[:2]
            ends, useful = state.lengths + drafts.counts, jnp.where(drafting, wanted - drafts.counts - 1, 0)
            so_far = replace(state, lengths=ends, drafter=None)
            _, found = self.lookup.propose(params, so_far, useful, self.guesses)
            guessed = jnp.minimum(found.counts, useful).clip(max=self.guesses)
            state = replace(state, tokens=write_tokens(state.tokens, ends, found.tokens, guessed))
            return self.run_guesses(params, state, drafts, wanted, guessed)

        state, drafts = lax.while_loop(
            lambda carry: self.unfinished(params, carry[1], wanted).any(),
            lambda carry: one_pass(*carry),
            (state, Drafts.for_round(params, state, wanted, width)),
        )
        return state, drafts.proposal(state)

    def run_guesses(
        self,
        params: Params,
        state: State,
        drafts: Drafts,
        wanted: Int[Array, " batch"],
        guessed: Int[Array, " batch"],
    ) -> tuple[State, Drafts]:
        """Runs the copy once, over each row's newest token and the `guessed` ones that `state.tokens` has next.

        It draws a draft from each position's logits, for as long as the drafts equal the guesses. Those are the
        logits that one pass for each draft would give, so no rule of acceptance is needed.
        """
        copy, drafting = params.target.for_drafts(), self.unfinished(params, drafts, wanted)
        inputs = state.inputs(
            state.cached + drafts.counts, jnp.where(drafting, 1 + guessed, 0), 1 + self.guesses
        )
        kv, outputs = state.kv.extend(copy, state.page_tables.target, inputs)
        logits = draft_logits(params.target, outputs.hidden, inputs.live, state.tokens, inputs.starts)
        logits, tokens = inputs.unpack(logits), inputs.unpack(inputs.tokens)

        def draw(
            place: Array, drawing: Array, state: State, drafts: Drafts
        ) -> tuple[Array, Array, State, Drafts]:
            ends, keys = state.lengths + drafts.counts, draft_keys(state, state.lengths, drafts.counts)
            state, drafts = draw_draft(state, drafts, logits[:, place][:, None], drawing, keys)
            is_right = (place < guessed) & (read_tokens(state.tokens, ends, 1)[:, 0] == tokens[:, place + 1])
            return place + 1, drawing & is_right & self.unfinished(params, drafts, wanted), state, drafts

        start = jnp.int32(0), drafting, replace(state, kv=kv), drafts.charged(outputs.bytes_read)
        return lax.while_loop(lambda carry: carry[1].any(), lambda carry: draw(*carry), start)[2:]

    def unfinished(self, params: Params, drafts: Drafts, wanted: Int[Array, " batch"]) -> Bool[Array, " batch"]:
        if (threshold := self.min_confidence) is None:
            threshold = paying_confidence(params.target.for_drafts(), params.target)
        return (drafts.counts < wanted) & (drafts.confidence >= threshold)

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        return draft_work(params.target.for_drafts(), params.target, lengths), Work()
