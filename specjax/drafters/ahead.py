"""A draft model that goes on drafting while the target verifies, as in SpecStream (arXiv:2609.33184)."""

from dataclasses import KW_ONLY, replace

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from specjax.core.costs import Work
from specjax.core.decoder import Decoder
from specjax.core.drafter import Drafter, PagedCache
from specjax.core.part import Needs
from specjax.core.state import MAX_DRAFTS, Params, Proposal, Span, State
from specjax.drafters.drafts import Drafts, draft_keys
from specjax.drafters.model import LONGEST_WINDOW, DraftCache, Drafting, ModelDrafter
from specjax.drafters.overlap import OverlapGate
from specjax.kv.capacity import Capacity
from specjax.sampling.keys import Use, round_keys
from specjax.utils.fields import check_fields, option
from specjax.utils.free_memory import link_speed
from specjax.utils.structs import part, pytree
from specjax.utils.tokens import read_tokens, write_tokens


@pytree
class Ahead:
    cache: DraftCache
    lengths: Int[Array, " batch"]  # each row's length if all of its drafts are accepted; 0 for no guess
    tokens: Int[Array, "batch guess_and_drafts"]  # a guess at the target's own token, then drafts after it
    counts: Int[Array, " batch"]  # of those drafts
    probs: Float[Array, "batch guess_and_drafts vocabulary"]
    most: Int[Array, ""]  # drafts to make ahead, which a tuner may lower


@part
class RunAhead(Drafter):
    """Proposes what `ModelDrafter(window=window)` does, and then makes the next round's drafts on a guess.

    The guess is that every draft is accepted and the target adds the token that the model would. Nothing
    in that work depends on the verification, nor the reverse. If the guess holds, the drafts are the ones
    that would have been drawn afterwards, with the same keys. Otherwise they are dropped.

    If it is `gated`, an engine lets it draft ahead only while the target waits for streamed history.
    """

    max_drafts: int = option(7, 0, MAX_DRAFTS)  # the most drafts to make ahead
    _: KW_ONLY
    gated: bool = False
    window: int = option(0, 0, LONGEST_WINDOW)

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def serial(self) -> ModelDrafter:
        return ModelDrafter(window=self.window)

    @property
    def needs(self) -> Needs:
        return self.serial.needs

    @property
    def can_pause(self) -> bool:
        return False

    def paged_cache(self, params: Params) -> PagedCache | None:
        return self.serial.paged_cache(params)

    def tuner(self, decoder: Decoder, params: Params) -> OverlapGate | None:
        # The devices share out each transfer, and each has a link of its own.
        return OverlapGate(link_speed() * params.target.parallel.devices) if self.gated else None

    def tune(self, state: State, values: Int[Array, ""]) -> State:
        return replace(state, drafter=replace(state.drafter, most=values))

    def init(self, params: Params, capacity: Capacity) -> Ahead:
        zeros, width = jnp.zeros(capacity.batch, jnp.int32), self.max_drafts + 1
        tokens = jnp.zeros((capacity.batch, width), jnp.int32)
        return Ahead(
            self.serial.init(params, capacity),
            zeros,
            tokens,
            zeros,
            Drafts.none(params, capacity.batch, width).probs,
            jnp.int32(self.max_drafts),
        )

    def observe(self, params: Params, state: State, span: Span) -> State:
        if not span.is_prompt:
            return state
        ahead = state.drafter
        cache = self.serial.observe(params, replace(state, drafter=ahead.cache), span).drafter
        return replace(state, drafter=replace(ahead, cache=cache, lengths=ahead.lengths.at[span.rows].set(0)))

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        start = self._resume(state, wanted, width)
        now = self.serial.draft_until(
            params, start, wanted, lambda index: draft_keys(state, state.lengths, index)
        )
        proposal, hoped = now.proposal(), state.lengths + now.drafts.counts + 1

        def keys(index: Int[Array, " batch"]) -> Key[Array, " batch"]:
            # The guess shares the target's noise, which makes it likelier to hold and changes no output.
            guessing = round_keys(state.sampling, hoped - 1, Use.NEXT)
            return jnp.where(index == 0, guessing, draft_keys(state, hoped, index - 1))

        # Written to a copy of the tokens, which the verifier never sees.
        guessed = replace(now.state, lengths=hoped - 1)
        more = jnp.minimum(jnp.minimum(wanted, state.drafter.most), state.max_lengths - hoped - 1)
        start = Drafting.after(guessed, Drafts.of(jnp.zeros_like(wanted), state.drafter.probs))
        later = self.serial.draft_until(
            params, start, jnp.where(more > 0, more.clip(max=self.max_drafts) + 1, 0), keys
        )
        made = later.proposal()
        ahead = Ahead(
            later.state.drafter,
            hoped,
            made.tokens,
            (made.counts - 1).clip(0),
            later.drafts.probs,
            state.drafter.most,
        )
        read = proposal.kv_bytes_read + made.kv_bytes_read
        return replace(now.state, drafter=ahead), replace(proposal, kv_bytes_read=read)

    def forget(self, state: State, positions: Int[Array, " batch"]) -> State:
        ahead = state.drafter
        cache = self.serial.forget(replace(state, drafter=ahead.cache), positions).drafter
        lengths = jnp.where(positions < ahead.lengths, 0, ahead.lengths)
        return replace(state, drafter=replace(ahead, cache=cache, lengths=lengths))

    def cached(self, params: Params, state: State) -> Int[Array, " batch"]:
        return self.serial.cached(params, replace(state, drafter=state.drafter.cache))

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        return self.serial.drafting_work(params, lengths)

    def _resume(self, state: State, wanted: Int[Array, " batch"], width: int) -> Drafting:
        """Returns the start of a round, with the drafts that were made ahead in rows where the guess held."""
        ahead, newest = state.drafter, read_tokens(state.tokens, (state.lengths - 1).clip(0), 1)[:, 0]
        held = (ahead.lengths == state.lengths) & (ahead.tokens[:, 0] == newest)
        ready = jnp.where(held, jnp.minimum(ahead.counts, wanted), 0)
        tokens = write_tokens(state.tokens, state.lengths, ahead.tokens[:, 1:], ready)
        probs = jnp.take(ahead.probs, jnp.arange(1, width + 1), axis=1, mode="clip")
        return Drafting.after(replace(state, tokens=tokens, drafter=ahead.cache), Drafts.of(ready, probs))
