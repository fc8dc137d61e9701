"""A round in two halves, between which the host checks the drafts against each row's grammar."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt8

from specjax.core.decoder import Decoder
from specjax.core.state import Info, Params, Proposal, State
from specjax.core.step import verify


class Constraints(NamedTuple):
    """The drafts as the grammars have left them, and the tokens that the target may choose."""

    tokens: Int[Array, "batch drafts"]
    counts: Int[Array, " batch"]
    forced: Bool[Array, "batch drafts"]
    bitmasks: UInt8[Array, "batch drafts+1 bytes"]


def unpacked(bitmasks: UInt8[Array, "*places bytes"], params: Params) -> Bool[Array, "*places vocabulary"]:
    return jnp.unpackbits(bitmasks, -1, params.target.config.vocab_size, bitorder="little") > 0


def verify_constrained(
    decoder: Decoder, params: Params, state: State, proposal: Proposal, constraints: Constraints
) -> tuple[State, Info]:
    tokens, counts, forced, bitmasks = constraints
    # A forced token was not drawn, and with no distribution it counts as certain.
    probs = None if proposal.probs is None else jnp.where(forced[..., None], 0.0, proposal.probs)
    proposal = replace(proposal, tokens=tokens, counts=counts, probs=probs)
    return verify(decoder, params, state, proposal, unpacked(bitmasks, params))
