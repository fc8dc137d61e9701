"""The values that flow through the decoder."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.queries import Queries
from specjax.attention.views import View
from specjax.kv.tables import PageTables
from specjax.models.transformer import Features, Model
from specjax.sampling.logprobs import Logprobs
from specjax.sampling.settings import RowSampling
from specjax.utils.structs import pytree, static


@pytree
class Params:
    """All weights: the target's, and whatever pytree the drafter needs."""

    target: Model
    drafter: Any = None


@pytree
class DraftLimits:
    """What an engine has measured, which it sets between calls: caps on each row's drafting, and prices."""

    drafts: Int[Array, " batch"]
    ahead: Int[Array, " batch"]  # drafts for the next round, made during this one's verification
    corrections: Float[Array, " prices"]  # the logarithms of measured over predicted prices


@pytree
class State:
    """A batch of requests between rounds.

    `tokens`, `lengths`, `prompt_lengths`, `active`, `failed` and the `drafter` slot are public. The other
    fields belong to the decoder and may change.
    """

    tokens: Int[Array, "batch context"]  # the prompt, the output, then scratch space for drafts
    lengths: Int[Array, " batch"]  # committed tokens, prompt included
    prompt_lengths: Int[Array, " batch"]
    limits: Int[Array, " batch"]  # the length at which a row ends; end-of-sequence lowers it
    cached: Int[Array, " batch"]  # tokens in `kv`: while decoding, all but the newest
    failed: Bool[Array, " batch"]  # rows that ended because the target's logits gave no distribution
    sampling: RowSampling
    draft_limits: DraftLimits
    page_tables: PageTables
    kv: Any  # the store's own
    drafter: Any
    schedule: Any = None
    verifier: Any = None

    @property
    def active(self) -> Bool[Array, " batch"]:
        """Rows that are past prefill and have not ended."""
        return (self.lengths > self.prompt_lengths) & (self.lengths < self.limits)

    @property
    def room_for_drafts(self) -> Int[Array, " batch"]:
        """A round also emits the target's own token, so drafts never pass a row's limit or its pages."""
        return jnp.where(self.active, self.limits - self.lengths - 1, 0)


@pytree
class Span:
    """Tokens that the target has just run and kept: a chunk of prompt, or a round's accepted part."""

    rows: Int[Array, " rows"]  # which rows of the state
    tokens: Int[Array, "rows width"]
    starts: Int[Array, " rows"]  # 0 means that the row holds a new request
    counts: Int[Array, " rows"]
    is_prompt: bool = static()
    queries: Queries = dataclasses.field(default_factory=dict)  # of the layers that some part watches
    features: Features | None = None  # the inputs of the layers that the drafter taps

    def last_slots(self, size: int) -> Int[Array, "rows width"]:
        """Where the last `size` kept tokens go in a ring of that size, and -1 for the others."""
        offsets, counts = jnp.arange(self.tokens.shape[1])[None], self.counts[:, None]
        last = (offsets < counts) & (offsets >= counts - size)
        return jnp.where(last, (self.starts[:, None] + offsets) % size, -1)


@pytree
class Mix:
    """Shares one pass of the target between rows that it verifies and rows that it drafts a token for."""

    drafting: Bool[Array, " batch"]
    verifying: Bool[Array, " batch"]
    view: View
    room: int = static()  # tokens in the pass

    @classmethod
    def fitting(
        cls,
        drafting: Bool[Array, " batch"],
        ready: Bool[Array, " batch"],
        drafts: Int[Array, " batch"],
        width: int,
        view: View,
    ) -> "Mix":
        """A row runs under two tokens a pass on average. A ready row that finds no room waits, unchanged."""
        room = 2 * len(drafts) + width
        tokens = drafting.sum() + jnp.cumsum(jnp.where(ready, drafts + 1, 0))
        return cls(drafting, ready & (tokens <= room), view, room)


@pytree
class Proposal:
    """Each row's first `count` tokens are its drafts.

    `probs` are the distributions that the drafts were drawn from, or None if they were not drawn at random.
    Where they are no distribution, such as NaN or log-probabilities, they are ignored.
    Whether a draft is counted must not depend on its own drawn value, or sampling is no longer exact.
    """

    tokens: Int[Array, "batch drafts"]
    counts: Int[Array, " batch"]
    probs: Float[Array, "batch drafts vocabulary"] | None = None
    kv_bytes_read: Float[Array, " batch"] | float = 0.0
    entropies: Float[Array, "batch drafts"] | None = None  # of the drafting model, before any filter
    importance: Float[Array, "batch context"] | None = None  # the attention that the drafts gave each token
    mix: Mix | None = None  # None has every active row verified
    drawn: Bool[Array, " batch"] | bool = True  # the rows that `probs` speak for

    @property
    def offered(self) -> Bool[Array, "batch drafts"]:
        return jnp.arange(self.tokens.shape[1])[None] < self.counts[:, None]

    def first(self, drafts: int) -> "Proposal":
        probs = None if self.probs is None else self.probs[:, :drafts]
        return dataclasses.replace(self, tokens=self.tokens[:, :drafts], probs=probs)


@pytree
class Decision:
    """Which drafter each row was given in a round, and on what grounds."""

    sources: Int[Array, " batch"]
    chances: Float[Array, "batch sources"]  # that a source's first draft is accepted
    backlogs: Float[Array, "batch sources"]
    speedups: Float[Array, " sources"]  # forecast, had every row drafted with that source
    cost: Float[Array, ""]  # predicted for the round as it ran; 0 if it also read a backlog
    gradient: Float[Array, " prices"]  # of that cost, by the allowance's corrections


@pytree
class Info:
    """What one round did. Each row gained its first `emitted` tokens."""

    tokens: Int[Array, "batch width"]
    emitted: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    kv_bytes_read: Float[Array, " batch"]
    host_bytes_read: Float[Array, " batch"]  # the part of it that came from host memory
    drafting: Bool[Array, " batch"] | bool = False  # rows that drafted in this pass, and were not verified
    logprobs: Logprobs | None = None
    decision: Decision | None = None
    failed: Bool[Array, " batch"] | bool = False  # rows that it ended, with no token of the target's own

    @classmethod
    def idle(cls, batch: int, width: int) -> "Info":
        zeros, no_bytes = jnp.zeros(batch, jnp.int32), jnp.zeros(batch, jnp.float32)
        tokens, no_rows = jnp.zeros((batch, width), jnp.int32), jnp.zeros(batch, jnp.bool_)
        logprobs = Logprobs.none(batch, width)
        return cls(tokens, zeros, zeros, no_bytes, no_bytes, no_rows, logprobs, failed=no_rows)

    @property
    def accepted(self) -> Int[Array, " batch"]:
        return jnp.where(self.failed, self.emitted, jnp.maximum(self.emitted - 1, 0))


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
