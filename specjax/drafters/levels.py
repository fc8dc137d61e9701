"""A draft model and the target's rounded copy draft together, after ML-SpecQD (arXiv:2503.13565)."""

from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.core.costs import Roofline, Work
from specjax.core.drafter import Acceptance
from specjax.core.part import Needs
from specjax.core.state import Params, Proposal, Span, State
from specjax.drafters.drafts import Drafts, draft_keys
from specjax.drafters.model import DraftCache, Drafting, ModelDrafter, with_cache
from specjax.drafters.quantized import QuantizedDrafter
from specjax.drafters.top_tokens import TopTokenDrafter
from specjax.kv.capacity import Capacity, OnDevice
from specjax.models.config import ModelConfig
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import part, pytree
from specjax_kernels import Scoring

DEAREST_PASS = 0.45  # The copy takes part only while its pass costs at most this share of a plain step.


@pytree
class TwoLevelCache(DraftCache):
    copy: Any  # the slot of the drafter that runs the copy


@part
class TwoLevelDrafter(ModelDrafter):
    """The copy makes a round's first drafts, in one pass over the model's guess. The model makes the rest.

    An early draft that is wrong wastes all the later ones, so that is where the better drafter gains most.
    At a long context the `copy` should read a part of the KV, as in TriForce (arXiv:2404.11912).
    """

    _: KW_ONLY
    copy: QuantizedDrafter | TopTokenDrafter = QuantizedDrafter(guesses=1)
    description: ClassVar[str] = "the draft model with the rounded copy"
    usual_acceptance: ClassVar[Acceptance] = Acceptance(0.9, 0.8, weight=20)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads or not self.lazy:
            raise SpecjaxError("TwoLevelDrafter needs lazy=True, and takes no heads")

    @property
    def needs(self) -> Needs:
        return super().needs | self.copy.needs

    def init(self, params: Params, capacity: Capacity) -> TwoLevelCache:
        return TwoLevelCache(**vars(super().init(params, capacity)), copy=self.copy.init(params, capacity))

    def scoring(self, config: ModelConfig) -> dict[int, Scoring]:
        return self.copy.scoring(config)

    def on_device(self, params: Params) -> OnDevice:
        return self.copy.on_device(params)

    def observe(self, params: Params, state: State, span: Span) -> State:
        slot = self.copy.observe(params, replace(state, drafter=state.drafter.copy), span).drafter
        return super().observe(params, with_cache(state, copy=slot), span)

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        state, wanted = self.catch_up(params, state, wanted)
        by_copy = jnp.where(self.copy_pays(params, state.lengths, wanted > 0), wanted, 0)
        guesses = (by_copy - 1).clip(0, self.copy.guesses)

        def check(_: Array, carry: tuple[State, Drafts]) -> tuple[State, Drafts]:
            state, drafts = carry
            anew = drafts._replace(counts=jnp.zeros_like(wanted), confidence=jnp.ones_like(drafts.confidence))
            view = self.copy.view(params, replace(state, drafter=state.drafter.copy), by_copy, width)
            return self.copy.run_guesses(params, state, anew, by_copy, drafts.counts, view)

        # The model guesses in the first turn and drafts in the second. As a loop, it is compiled only once.
        def turn(index: Int[Array, ""], so_far: Drafting) -> Drafting:
            # A guess is drawn with the key of the draft in its place, so that the two often agree.
            until = jnp.where(index == 0, guesses, wanted)
            done: Any = self.draft_until(params, so_far, until, lambda at: draft_keys(state, state.lengths, at))
            # A loop of one iteration or none, because XLA would copy the KV for a branch.
            return Drafting.after(*lax.fori_loop(index, by_copy.any().astype(jnp.int32), check, done[:2]))

        start = Drafting.after(state, Drafts.for_round(params, state, wanted, width))
        done = lax.fori_loop(jnp.int32(0), jnp.int32(2), turn, start)
        return done.state, done.proposal()

    def copy_pass(self, params: Params, lengths: Int[Array, " batch"]) -> Work:
        each, tokens = self.copy.drafting_work(params, lengths)[0], 1 + self.copy.guesses
        return each._replace(tokens=tokens * each.tokens, pairs=tokens * each.pairs)

    def copy_pays(
        self, params: Params, lengths: Int[Array, " batch"], rows: Bool[Array, " batch"]
    ) -> Bool[Array, ""]:
        """It does not in a large batch or over much KV, where rounded weights save little of a pass."""
        target, count = params.target, rows.sum().clip(1).astype(jnp.float32)
        roofline = Roofline.predicted(target.parallel, target.weight_dtype, target.kv_dtype)
        keys = jnp.where(rows, lengths, 0).sum().astype(jnp.float32) / count
        own, plain = self.copy_pass(params, keys.astype(jnp.int32)), Work.of_pass(1.0, keys)
        return jnp.asarray(
            roofline.time(own.batched(count)) <= DEAREST_PASS * roofline.time(plain.batched(count))
        )

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        each, pays = super().drafting_work(params, lengths)[0], self.copy_pays(params, lengths, lengths > 0)
        return each, Work().plus(self.copy_pass(params, lengths), pays.astype(jnp.float32))
