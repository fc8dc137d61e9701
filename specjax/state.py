"""The values that flow through the decoder."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.kv.placement import Placement
from specjax.models.transformer import Model
from specjax.sampling import RowSampling
from specjax.structs import pytree, static


@pytree
class Params:
    """All weights: the target's, and whatever pytree the drafter needs."""

    target: Model
    drafter: Any = None


@pytree
class Allowance:
    """Caps on each row's drafting, which an engine sets between calls from what it has measured."""

    drafts: Int[Array, " batch"]
    ahead: Int[Array, " batch"]  # drafts for the next round, made during this one's verification


@pytree
class State:
    """A batch of requests between rounds.

    `tokens`, `lengths`, `prompt_lengths`, `active` and the `drafter` slot are public. The other fields
    belong to the decoder and may change.
    """

    tokens: Int[Array, "batch context"]  # the prompt, the output, then scratch space for drafts
    lengths: Int[Array, " batch"]  # committed tokens, prompt included
    prompt_lengths: Int[Array, " batch"]
    limits: Int[Array, " batch"]  # the length at which a row ends; end-of-sequence lowers it
    horizons: Int[Array, " batch"]  # the limit as asked for, which no KV budget has cut; it sets dynamic RoPE
    cached: Int[Array, " batch"]  # tokens in `kv`: while decoding, all but the newest
    sampling: RowSampling
    allowance: Allowance
    placement: Placement
    kv: Any  # the store's own
    drafter: Any

    @property
    def active(self) -> Bool[Array, " batch"]:
        """Rows that are past prefill and have not ended."""
        return (self.lengths > self.prompt_lengths) & (self.lengths < self.limits)


@pytree
class Span:
    """Tokens that the target has just run and kept: a chunk of prompt, or a round's accepted part."""

    rows: Int[Array, " rows"]  # which rows of the state
    tokens: Int[Array, "rows width"]
    starts: Int[Array, " rows"]  # 0 means that the row holds a new request
    counts: Int[Array, " rows"]
    is_prompt: bool = static()


@pytree
class Proposal:
    """Each row's first `count` tokens are its drafts.

    `probs` are the distributions that the drafts were drawn from, or None if they were not drawn at random.
    Whether a draft is counted must not depend on its own drawn value, or sampling is no longer exact.
    """

    tokens: Int[Array, "batch drafts"]
    counts: Int[Array, " batch"]
    probs: Float[Array, "batch drafts vocabulary"] | None = None
    kv_bytes_read: Float[Array, " batch"] | float = 0.0


@pytree
class Info:
    """What one round did. Each row gained its first `emitted` tokens."""

    tokens: Int[Array, "batch width"]
    emitted: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    kv_bytes_read: Float[Array, " batch"]
    host_bytes_read: Float[Array, " batch"]  # the part of it that came from host memory

    @property
    def accepted(self) -> Int[Array, " batch"]:
        return jnp.maximum(self.emitted - 1, 0)


def no_drafts(batch: int) -> Proposal:
    return Proposal(jnp.zeros((batch, 0), jnp.int32), jnp.zeros(batch, jnp.int32))


def read_tokens(
    tokens: Int[Array, "batch context"], starts: Int[Array, " batch"], width: int
) -> Int[Array, "batch width"]:
    """`width` tokens of each row from its start. Past the buffer's end they are meaningless."""
    return jnp.take_along_axis(tokens, starts[:, None] + jnp.arange(width)[None], axis=1, mode="clip")


def write_tokens(
    tokens: Int[Array, "batch context"],
    starts: Int[Array, " batch"],
    new: Int[Array, "batch width"],
    counts: Int[Array, " batch"],
) -> Int[Array, "batch context"]:
    """Writes each row's first `count` new tokens. A scatter drops the rest; a slice update would clamp."""
    offsets = jnp.arange(new.shape[1])[None]
    columns = jnp.where(offsets < counts[:, None], starts[:, None] + offsets, tokens.shape[1])
    return tokens.at[jnp.arange(len(tokens))[:, None], columns].set(new, mode="drop")
