"""Checks that a part, which a user may have written, follows its interface.

The checks read only shapes and dtypes, while tracing.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.core.decoder import Decoder
from specjax.core.drafter import Drafter
from specjax.core.part import Observer
from specjax.core.state import Params, Proposal, Span, State
from specjax.utils.arrays import INTEGERS, Domain, as_array, describe
from specjax.utils.errors import SpecjaxError


def checked_propose(
    drafter: Drafter, params: Params, state: State, wanted: Int[Array, " batch"], width: int
) -> tuple[State, Proposal]:
    """Calls the drafter's `propose`, checks the result, and pads the proposal to `width`."""
    method, result = name_of(drafter.propose), drafter.propose(params, state, wanted, width)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise SpecjaxError(f"{method} must return (state, proposal), not {describe(result)}")
    checked_state(drafter.propose, state, result[0])
    proposal = checked_proposal(f"{method}'s proposal", result[1], params, len(wanted))
    if (missing := width - proposal.tokens.shape[1]) < 0:
        raise SpecjaxError(
            f"{method} must draft tokens of shape {[len(wanted), width]}, not {list(proposal.tokens.shape)}"
        )
    if missing:
        tokens, probs = jax.tree.map(
            lambda each: jnp.pad(each, [(0, missing * (axis == 1)) for axis in range(each.ndim)]),
            (proposal.tokens, proposal.probs),
        )
        proposal = replace(
            proposal, tokens=tokens, counts=proposal.counts.clip(max=width - missing), probs=probs
        )
    return result[0], proposal


def checked_observe(observer: Observer, params: Params, state: State, span: Span) -> State:
    return checked_state(observer.observe, state, observer.observe(params, state, span))


def checked_plan(decoder: Decoder, params: Params, state: State) -> tuple[State, Int[Array, " batch"]]:
    plan, shape = decoder.schedule_in_use.plan, state.lengths.shape
    if not (isinstance(result := plan(decoder, params, state), tuple | list) and len(result) == 2):
        raise SpecjaxError(f"{name_of(plan)} must return (state, drafts), not {describe(result)}")
    if not INTEGERS.has_dtype(wanted := as_array(result[1])) or wanted.shape not in ((), shape):
        raise SpecjaxError(
            f"{name_of(plan)} must plan whole numbers of shape {list(shape)}, not {describe(result[1])}"
        )
    return checked_state(plan, state, result[0]), jnp.full(shape, wanted, jnp.int32)


def checked_proposal(name: str, proposal: object, params: Params, batch: int) -> Proposal:
    """Checks a proposal's shapes, and casts it to the dtypes that a round computes with.

    An array of one row is refused rather than broadcast to the batch.
    """
    if not isinstance(proposal, Proposal):
        raise SpecjaxError(f"{name} must be a Proposal, not {describe(proposal)}")

    def field(key: str, domain: Domain, dtype: type, *shapes: tuple[int | str, ...]) -> Array:
        if (
            not domain.has_dtype(array := as_array(value := getattr(proposal, key)))
            or array.shape not in shapes
        ):
            shape = ", ".join(map(str, shapes[0]))
            raise SpecjaxError(
                f"{name} needs {key} of {domain.wording}, shape [{shape}], not {describe(value)}"
            )
        return jnp.asarray(array, dtype)

    shape = as_array(proposal.tokens).shape
    drafts = shape[1] if len(shape) == 2 else "width"
    tokens = field("tokens", INTEGERS, jnp.int32, (batch, drafts))
    counts = jnp.broadcast_to(field("counts", INTEGERS, jnp.int32, (batch,), ()), (batch,))
    whole = batch, drafts, params.target.config.vocab_size
    probs = None if proposal.probs is None else field("probs", Domain("numbers"), jnp.float32, whole)
    return replace(proposal, tokens=tokens, counts=counts, probs=probs)


def name_of(method: Any) -> str:
    return f"{type(method.__self__).__name__}.{method.__name__}"


def checked_state(changed_by: Callable[..., Any], before: State, after: Any) -> State:
    """Checks that a part kept the state's structure, shapes and dtypes, which a loop's carry must."""
    if after is before:
        return before
    method = name_of(changed_by)
    if not isinstance(after, State):
        raise SpecjaxError(
            f"{method} must return the State, as dataclasses.replace(state, ...), not {describe(after)}"
        )
    structure: Any = jax.tree.structure(before)
    if jax.tree.structure(after) != structure:
        raise SpecjaxError(f"{method} changed the structure of the state; a part's slot must keep init's")
    for (path, old), new in zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True):
        was, now = jax.typeof(old), jax.typeof(new)
        if was.shape != now.shape or (was.dtype != now.dtype and not was.weak_type):
            leaf = f"state{jax.tree_util.keystr(path)}"
            raise SpecjaxError(f"{method} changed {leaf} from {was.str_short()} to {now.str_short()}")
    return after
