"""The target drafts for itself, on all of its own cached tokens or on a few."""

from dataclasses import KW_ONLY, fields, replace
from typing import ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.attention.budget import Budgeted
from specjax.attention.views import View
from specjax.core.costs import Work
from specjax.core.drafter import Acceptance, Drafter
from specjax.core.part import Needs
from specjax.core.state import MAX_DRAFTS, Params, Proposal, State
from specjax.drafters.drafts import Drafts, check_confidence, draft_keys, draw_draft
from specjax.drafters.head import draft_logits
from specjax.drafters.ngram import NgramDrafter
from specjax.drafters.suffix import SuffixDrafter
from specjax.drafters.work import draft_work, paying_confidence
from specjax.kv.paged import LayerScores, Taps
from specjax.utils.arrays import describe
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.fields import check_fields
from specjax.utils.structs import part
from specjax.utils.tokens import read_tokens, write_tokens


@part
class SelfDrafter(Drafter):
    """Drafts with the target, or with its rounded copy if it has one. Verification overwrites the drafts' KV.

    A row's round ends early once the product of the drafts' top probabilities falls under `min_confidence`.
    None sets it by what a draft costs.

    With a `lookup`, each pass also runs up to `guesses` tokens that were looked up, and gives one more draft
    for each that is right. The drafts are the same as without it.
    """

    _: KW_ONLY
    min_confidence: float | None = 0.0
    lookup: NgramDrafter | SuffixDrafter | None = None
    guesses: int = 3

    def __post_init__(self) -> None:
        check_confidence(self.min_confidence)
        if not isinstance(self.lookup, NgramDrafter | SuffixDrafter | None):
            raise SpecjaxError(
                f"lookup must be an NgramDrafter or a SuffixDrafter, not {describe(self.lookup)}"
            )
        if not (isinstance(self.guesses, int) and 1 <= self.guesses < MAX_DRAFTS):
            raise SpecjaxError(f"guesses must be from 1 to {MAX_DRAFTS - 1}, not {quoted(self.guesses)}")

    def view(self, params: Params, state: State, wanted: Int[Array, " batch"], width: int) -> View:
        """Returns what all of a round's drafts read."""
        return View()

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        def one_pass(view: View, state: State, drafts: Drafts) -> tuple[State, Drafts]:
            drafting = self.unfinished(params, state, drafts, wanted)
            if self.lookup is None:
                return draft_once(params, state, drafts, drafting, view)[:2]
            ends, useful = state.lengths + drafts.counts, jnp.where(drafting, wanted - drafts.counts - 1, 0)
            so_far = replace(state, lengths=ends, drafter=None)
            _, found = self.lookup.propose(params, so_far, useful, self.guesses)
            guessed = jnp.minimum(found.counts, useful).clip(max=self.guesses)
            state = replace(state, tokens=write_tokens(state.tokens, ends, found.tokens, guessed))
            return self.run_guesses(params, state, drafts, wanted, guessed, view)

        def all_passes(_: Array, start: tuple[State, Drafts]) -> tuple[State, Drafts]:
            view = self.view(params, start[0], wanted, width)
            return lax.while_loop(
                lambda carry: self.unfinished(params, *carry, wanted).any(),
                lambda carry: one_pass(view, *carry),
                start,
            )

        # Nothing is selected if no row drafts. It is a loop of one turn or none, since a branch copies the KV.
        start = state, Drafts.for_round(params, state, wanted, width)
        state, drafts = lax.fori_loop(0, (wanted > 0).any().astype(jnp.int32), all_passes, start)
        return state, drafts.proposal(state)

    def run_guesses(
        self,
        params: Params,
        state: State,
        drafts: Drafts,
        wanted: Int[Array, " batch"],
        guessed: Int[Array, " batch"],
        view: View,
    ) -> tuple[State, Drafts]:
        """Runs one pass over each row's newest token and the `guessed` ones that `state.tokens` has next.

        It draws a draft from each position's logits, for as long as the drafts equal the guesses. Those are the
        logits that one pass for each draft would give, so no rule of acceptance is needed.
        """
        copy, drafting = params.target.for_drafts(), self.unfinished(params, state, drafts, wanted)
        inputs = state.inputs(
            state.cached + drafts.counts, jnp.where(drafting, 1 + guessed, 0), 1 + self.guesses
        )
        kv, outputs = state.kv.extend(copy, state.page_tables.target, inputs, view)
        logits = draft_logits(params.target, outputs.hidden, inputs.live, state.tokens, inputs.starts)
        logits, tokens = inputs.unpack(logits), inputs.unpack(inputs.tokens)

        def draw(
            place: Array, drawing: Array, state: State, drafts: Drafts
        ) -> tuple[Array, Array, State, Drafts]:
            ends, keys = state.lengths + drafts.counts, draft_keys(state, state.lengths, drafts.counts)
            state, drafts = draw_draft(state, drafts, logits[:, place][:, None], drawing, keys)
            is_right = (place < guessed) & (read_tokens(state.tokens, ends, 1)[:, 0] == tokens[:, place + 1])
            return place + 1, drawing & is_right & self.unfinished(params, state, drafts, wanted), state, drafts

        start = jnp.int32(0), drafting, replace(state, kv=kv), drafts.charged(outputs.bytes_read)
        return lax.while_loop(lambda carry: carry[1].any(), lambda carry: draw(*carry), start)[2:]

    def unfinished(
        self, params: Params, state: State, drafts: Drafts, wanted: Int[Array, " batch"]
    ) -> Bool[Array, " batch"]:
        if (threshold := self.min_confidence) is None:
            threshold = paying_confidence(params.target.for_drafts(), params.target)
        is_sure = (drafts.confidence >= threshold) & (drafts.entropies.sum(1) <= state.entropy_limits)
        return (drafts.counts < wanted) & is_sure

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        return draft_work(params.target.for_drafts(), params.target, lengths), Work()


@part
class SparseDrafter(Budgeted, SelfDrafter):
    """A self-drafter whose `view` holds only its budget of tokens."""

    description: ClassVar[str] = "sparse self-drafting"
    usual_acceptance: ClassVar[Acceptance] = Acceptance(0.85, 0.85, weight=20)

    def __post_init__(self) -> None:
        SelfDrafter.__post_init__(self)
        check_fields(self, *(field.name for field in fields(self) if field.name != "min_confidence"))

    @property
    def needs(self) -> Needs:
        return Needs(self_drafts=True, full_attention="sparse drafts select tokens from all of the history")

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        return super().drafting_work(params, self.budget(lengths))


def draft_once(
    params: Params,
    state: State,
    drafts: Drafts,
    drafting: Bool[Array, " batch"],
    view: View,
    taps: Taps = Taps(),
) -> tuple[State, Drafts, LayerScores]:
    """Runs the target on the newest token of each `drafting` row, and draws the next draft."""
    target = params.target.for_drafts()
    inputs = state.inputs(state.cached + drafts.counts, drafting.astype(jnp.int32), 1)
    kv, outputs = state.kv.extend(target, state.page_tables.target, inputs, view, taps)
    logits = draft_logits(params.target, outputs.hidden, drafting, state.tokens, inputs.starts)
    keys = draft_keys(state, state.lengths, drafts.counts)
    drafts = drafts.charged(outputs.bytes_read)
    return *draw_draft(replace(state, kv=kv), drafts, logits[:, None], drafting, keys), outputs.scores
