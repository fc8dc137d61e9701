"""Builds a decoder's state without running the whole prompts, which would take longer than the measurements."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import Capacity, Decoder, Params, Sampling, State
from specjax.core.generate import equal_shares
from specjax.core.prefill import Admission, admit, empty_state
from specjax.core.state import MAX_DRAFTS
from specjax.drafters.model import DraftCache
from specjax.kv.tables import PageTables
from specjax.sampling.settings import for_rows


def cached_state(
    decoder: Decoder,
    params: Params,
    capacity: Capacity,
    tables: PageTables,
    prompts: Sequence[Sequence[int]],
    cached: Sequence[int],
    max_tokens: int,
    sampling: Sampling = Sampling(),
) -> State:
    """Admits prompts as if their first `cached` tokens were found in the prefix cache.

    The caller must then put KV into the target's pages, and into any draft model's. A row that lacks only its
    last token counts as resumed, so it decodes at once. Any other row must first finish its prefill.
    """
    state = jax.jit(empty_state)(decoder, params, capacity)
    return admit_cached(
        decoder, params, state, *cached_requests(capacity, tables, prompts, cached, max_tokens, sampling)
    )


def cached_requests(
    capacity: Capacity,
    tables: PageTables,
    prompts: Sequence[Sequence[int]],
    cached: Sequence[int],
    max_tokens: int,
    sampling: Sampling = Sampling(),
) -> tuple[Admission, PageTables]:
    """Returns the last two arguments of `admit_cached`."""
    lengths, reused = np.array([len(each) for each in prompts], np.int32), np.array(cached, np.int32)
    prompt_lengths = lengths - (reused == lengths - 1)
    drafts, settings = np.full_like(lengths, MAX_DRAFTS), for_rows(sampling, len(prompts))
    fields: Any = (
        padded(prompts, capacity.context),
        lengths,
        prompt_lengths,
        lengths + max_tokens,
        drafts,
        settings,
    )
    target, drafter = (each._replace(reused=jnp.array(reused)) for each in (tables.target, tables.drafter))
    return Admission(*fields), tables._replace(target=target, drafter=drafter)


@jax.jit(donate_argnames="state")
def admit_cached(
    decoder: Decoder, params: Params, state: State, requests: Admission, tables: PageTables
) -> State:
    rows = jnp.arange(len(state.tokens))
    state = admit(state, rows, requests, tables)
    state = with_draft_cache(state, lambda cache: replace(cache, cached=tables.drafter.reused))
    return decoder.schedule_in_use.restart(decoder, params, state, rows)


def with_draft_cache(state: State, change: Callable[[DraftCache], DraftCache]) -> State:
    """Changes a draft model's cache, wherever in the drafter's state it lies. There may be none."""
    slot = jax.tree.map(lambda node: change(node) if is_cache(node) else node, state.drafter, is_leaf=is_cache)
    return replace(state, drafter=slot)


def draft_cache(state: State) -> DraftCache | None:
    return next(filter(is_cache, jax.tree.leaves(state.drafter, is_leaf=is_cache)), None)


def is_cache(node: object) -> bool:
    return isinstance(node, DraftCache)


def drafter_bytes(decoder: Decoder, params: Params, context: int) -> int:
    """Returns the size of the drafter's whole state for one request of that length."""
    state = jax.eval_shape(empty_state, decoder, params, equal_shares(decoder, params, 1, context, 1)[0])
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state.drafter))


def padded(prompts: Sequence[Sequence[int]], width: int) -> np.ndarray:
    return np.array([[*prompt, *[0] * (width - len(prompt))] for prompt in prompts], np.int32)
