"""Several drafters behind one. In each round, the schedule assigns one of them to each row."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.core.decoder import Decoder
from specjax.core.drafter import Drafter, Guesses, PagedCache
from specjax.core.part import Needs
from specjax.core.part_checks import checked_observe, checked_propose
from specjax.core.schedule import Schedule
from specjax.core.state import Params, Proposal, Span, State
from specjax.drafters.suffix import SuffixDrafter
from specjax.kv.capacity import Capacity, OnDevice
from specjax.models.config import ModelConfig
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import part
from specjax_kernels import Scoring

MOST_DRAFTERS = 3  # besides lookup
ONLY_TOGETHER = "several drafters and a schedule that chooses among them work only together"


class Assignment(NamedTuple):
    """The state that `OneOf` keeps in `state.drafter`."""

    slots: tuple[Any, ...]  # one for each source
    sources: Int[Array, " batch"]  # the one that drafts for each row
    guesses: Int[Array, "batch drafts"]  # lookup's drafts, which the schedule has already had to find


class AssigningSchedule(Schedule):
    """A schedule whose `plan` calls `OneOf.assign`."""

    def check(self, decoder: Decoder) -> None:
        if not isinstance(decoder.drafter, OneOf):
            raise SpecjaxError(ONLY_TOGETHER)


@part
class OneOf(Drafter):
    """Drafts for each row with one of several sources: suffix lookup (source 0), or one of `drafters`.

    Each finds its own weights in `params.drafter`.
    """

    drafters: tuple[Drafter, ...] = ()
    lookup: ClassVar[SuffixDrafter] = SuffixDrafter()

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
        return self.lookup, *self.drafters

    @property
    def needs(self) -> Needs:
        return functools.reduce(operator.or_, (each.needs for each in self.sources))

    @property
    def can_pause(self) -> bool:
        return False

    def check(self, decoder: Decoder) -> None:
        if not isinstance(decoder.schedule, AssigningSchedule):
            raise SpecjaxError(ONLY_TOGETHER)
        for each in self.drafters:
            each.check(decoder)

    def query_layers(self, config: ModelConfig) -> tuple[int, ...]:
        return tuple(layer for each in self.drafters for layer in each.query_layers(config))

    def scoring(self, config: ModelConfig) -> dict[int, Scoring]:
        return {layer: scoring for each in self.drafters for layer, scoring in each.scoring(config).items()}

    def hidden_layers(self, params: Params) -> tuple[int, ...]:
        return tuple(layer for each in self.drafters for layer in each.hidden_layers(params))

    def paged_cache(self, params: Params) -> PagedCache | None:
        """Combines the drafters' caches.

        They share one page table, so a page holds an entry for each of them.
        """
        caches = [cache for each in self.drafters if (cache := each.paged_cache(params))]
        if len({cache.compression for cache in caches}) > 1:
            raise SpecjaxError("the drafters of a OneOf share their pages, so they must compress alike")
        if len(caches) > 1:
            return PagedCache(sum(cache.entry_bytes for cache in caches), caches[0].compression)
        return caches[0] if caches else None

    def on_device(self, params: Params) -> OnDevice:
        return functools.reduce(operator.or_, (each.on_device(params) for each in self.sources))

    def init(self, params: Params, capacity: Capacity) -> Assignment:
        slots = tuple(each.init(params, capacity) for each in self.sources)
        guesses = jnp.zeros((capacity.batch, capacity.drafts), jnp.int32)
        return Assignment(slots, jnp.zeros(capacity.batch, jnp.int32), guesses)

    def look_up(self, state: State, width: int) -> Guesses:
        return self.lookup.look_up(seen_by(state, 0), width)

    def assign(self, state: State, sources: Int[Array, " batch"], guesses: Int[Array, "batch drafts"]) -> State:
        return replace(state, drafter=Assignment(state.drafter.slots, sources, guesses))

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        whole = Proposal(state.drafter.guesses, wanted, drawn=jnp.zeros(len(wanted), jnp.bool_))
        for index, drafter in enumerate(self.drafters, 1):
            rows = state.drafter.sources == index
            after, own = checked_propose(
                drafter, params, seen_by(state, index), jnp.where(rows, wanted, 0), width
            )
            state, whole = changed_by(state, index, after), merged(whole, own, rows, state)
        return state, whole

    def observe(self, params: Params, state: State, span: Span) -> State:
        for index, source in enumerate(self.sources):
            state = changed_by(state, index, checked_observe(source, params, seen_by(state, index), span))
        return state

    def forget(self, state: State, positions: Int[Array, " batch"]) -> State:
        for index, source in enumerate(self.sources):
            state = changed_by(state, index, source.forget(seen_by(state, index), positions))
        return state

    def remember(self, state: State, row: Int[Array, ""]) -> State:
        for index, source in enumerate(self.sources):
            state = changed_by(state, index, source.remember(seen_by(state, index), row))
        return state

    def cached(self, params: Params, state: State) -> Int[Array, " batch"]:
        return jnp.stack([each.cached(params, own) for each, own in self._each(state)]).min(0)

    def backlogs(self, params: Params, state: State) -> Float[Array, "batch sources"]:
        return jnp.stack([each.backlog(params, own) for each, own in self._each(state)], axis=1)

    def _each(self, state: State) -> Iterator[tuple[Drafter, State]]:
        return ((source, seen_by(state, index)) for index, source in enumerate(self.sources))


def seen_by(state: State, index: int) -> State:
    """Returns the state as one source sees it, with its own slot as the whole of `state.drafter`."""
    return replace(state, drafter=state.drafter.slots[index])


def changed_by(before: State, index: int, after: State) -> State:
    """Undoes `seen_by`, keeping what the source has changed."""
    slots = list(before.drafter.slots)
    slots[index] = after.drafter
    return replace(after, drafter=before.drafter._replace(slots=tuple(slots)))


def merged(whole: Proposal, own: Proposal, rows: Bool[Array, " batch"], state: State) -> Proposal:
    """Takes these rows from `own`, and the others from `whole`."""

    def pick(new: Array | None, old: Array | None) -> Any:
        """Merges one field of the two proposals. A source that lacks the field has zeros in its rows."""
        if (given := old if new is None else new) is None:
            return None
        return jnp.where(
            jnp.expand_dims(rows, range(1, given.ndim)), 0 if new is None else new, 0 if old is None else old
        )

    # `drawn` says which rows' probabilities count, so they are copied only if both sources have some.
    drawn = rows & (own.counts > 0) & (state.sampling.temperature > 0) & (own.probs is not None)
    probs = own.probs if whole.probs is None else whole.probs
    if own.probs is not None and whole.probs is not None:
        probs = lax.fori_loop(0, drawn.any().astype(jnp.int32), lambda _, old: pick(own.probs, old), probs)
    return Proposal(
        pick(own.tokens, whole.tokens),
        pick(own.counts, whole.counts),
        probs,
        jnp.where(rows, drawn, whole.drawn),
        kv_bytes_read=whole.kv_bytes_read + own.kv_bytes_read,
        entropies=pick(own.entropies, whole.entropies),
        importance=pick(own.importance, whole.importance),
    )
