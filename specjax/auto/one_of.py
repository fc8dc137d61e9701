"""Several drafters behind one, of which the schedule gives each row one in each round."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.auto.roofline import MOST_DRAFTERS
from specjax.core.decoder import Drafter
from specjax.core.drafter_checks import checked_observe, checked_propose
from specjax.core.state import Params, Proposal, Span, State
from specjax.drafters.ngram import NgramDrafter
from specjax.kv.tables import Capacity, Compression
from specjax.models.config import ModelConfig
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import part

LOOKUP = NgramDrafter(min_match=1, max_match=12)


@part
class OneOf(Drafter):
    """N-gram lookup, which is source 0, and these `drafters`. At most one of them may have weights."""

    drafters: tuple[Drafter, ...] = ()
    can_pause: ClassVar[bool] = False

    def __post_init__(self) -> None:
        drafters = self.drafters if isinstance(self.drafters, tuple | list) else [None]
        if len(drafters) > MOST_DRAFTERS or not all(isinstance(each, Drafter) for each in drafters):
            raise SpecjaxError(f"OneOf takes a tuple of up to {MOST_DRAFTERS} drafters")
        if refused := [each for each in self.drafters if not each.can_pause]:
            raise SpecjaxError(
                f"{type(refused[0]).__name__} must draft in every round, so it cannot be one of several; "
                "a draft model needs lazy=True"
            )
        object.__setattr__(self, "drafters", tuple(drafters))

    @property
    def sources(self) -> tuple[Drafter, ...]:
        return LOOKUP, *self.drafters

    @property
    def needs_resident_kv(self) -> bool:  # type: ignore[override]
        return any(each.needs_resident_kv for each in self.drafters)

    @property
    def rereads(self) -> int:  # type: ignore[override]
        return max(each.rereads for each in self.sources)

    @property
    def catches_up(self) -> bool:  # type: ignore[override]
        return all(each.catches_up for each in self.sources)

    def watched_layers(self, config: ModelConfig) -> tuple[int, ...]:
        return tuple({layer: None for each in self.drafters for layer in each.watched_layers(config)})

    def tapped_layers(self, params: Params) -> tuple[int, ...]:
        return max((each.tapped_layers(params) for each in self.sources), key=len)

    def compression(self, params: Params) -> Compression:
        return max((each.compression(params) for each in self.sources), key=lambda each: each.ratio)

    def init(self, params: Params, capacity: Capacity) -> tuple[Any, ...]:
        return tuple(each.init(params, capacity) for each in self.sources)

    def observe(self, params: Params, state: State, span: Span) -> State:
        for index, source in enumerate(self.sources):
            state, _ = in_slot(
                state, index, lambda own, source=source: (checked_observe(source, params, own, span), None)
            )
        return state

    def cached(self, params: Params, state: State) -> Int[Array, " batch"]:
        slots = zip(self.sources, state.drafter, strict=True)
        return jnp.stack([each.cached(params, replace(state, drafter=slot)) for each, slot in slots]).min(0)

    def backlogs(self, params: Params, state: State) -> Float[Array, "batch sources"]:
        slots = zip(self.sources, state.drafter, strict=True)
        return jnp.stack([each.backlog(params, replace(state, drafter=slot)) for each, slot in slots], axis=1)

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        chosen = state.schedule.decision.sources
        whole = Proposal(state.schedule.guesses, wanted, drawn=jnp.zeros(len(wanted), jnp.bool_))
        for index, drafter in enumerate(self.drafters, 1):
            rows = chosen == index
            state, own = in_slot(
                state,
                index,
                lambda own, drafter=drafter, rows=rows: checked_propose(
                    drafter, params, own, jnp.where(rows, wanted, 0), width
                ),
            )
            whole = merged(whole, own, rows)
        return state, whole


def in_slot(state: State, index: int, change: Callable[..., tuple[State, Any]]) -> tuple[State, Any]:
    """A drafter sees its own slot as the whole of `state.drafter`."""
    slots = list(state.drafter)
    state, result = change(replace(state, drafter=slots[index]))
    slots[index] = state.drafter
    return replace(state, drafter=tuple(slots)), result


def merged(whole: Proposal, own: Proposal, rows: Array) -> Proposal:
    probs = whole.probs if own.probs is None else own.probs
    if whole.probs is not None and own.probs is not None:
        probs = jnp.where(rows[:, None, None], own.probs, whole.probs)
    return Proposal(
        jnp.where(rows[:, None], own.tokens, whole.tokens),
        jnp.where(rows, own.counts, whole.counts),
        probs,
        whole.kv_bytes_read + own.kv_bytes_read,
        drawn=jnp.where(rows, own.probs is not None, whole.drawn),
    )
