"""Prefills a row again when its text takes LongRoPE's long factors, since all of its keys change then."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax

from specjax.core.commit import stops
from specjax.core.decoder import Decoder
from specjax.core.state import Params, State
from specjax.utils.tokens import read_tokens

Carry = TypeVar("Carry", bound=tuple[Any, ...])  # The state comes first.


def with_restarts(decoder: Decoder, params: Params, run: Callable[[Carry], Carry], start: Carry) -> Carry:
    """Calls `run`, which prefills new rows and decodes them to their limits, once for each set of factors.

    A row's limit says which factors it has. So it first ends where they change, and then resumes with no KV.
    """
    limits = start[0].limits
    if not (lengths := [each for each in params.restart_lengths if each < start[0].tokens.shape[1]]):
        return run(start)

    def resumed(state: State) -> State:
        newest = read_tokens(state.tokens, (state.lengths - 1).clip(0), 1)
        has_stopped = (state.lengths > state.prompt_lengths) & stops(params, state, newest)[:, 0]
        goes_on = (state.lengths > 0) & (state.lengths < limits) & ~has_stopped & ~state.failed
        ends = limits
        for length in lengths:
            ends = jnp.where(state.lengths < length, ends.clip(max=length), ends)
        state = replace(
            state, limits=jnp.where(goes_on, ends, state.limits), cached=jnp.where(goes_on, 0, state.cached)
        )
        return state if decoder.drafter is None else decoder.drafter.forget(state, state.cached)

    def stage(_: Any, carry: Any) -> Carry:
        carry = resumed(carry[0]), *carry[1:]
        return run(carry)

    return lax.fori_loop(0, len(lengths) + 1, stage, start)
