"""The values that flow through the decoder."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.attention.queries import Queries
from specjax.attention.views import View
from specjax.kv.paged import HiddenStates, LayerScores, PagedKV
from specjax.kv.tables import PageTables
from specjax.models.rope import LongScaling
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Model
from specjax.sampling.acceptance import Candidates
from specjax.sampling.filters import Scores
from specjax.sampling.logprobs import Logprobs
from specjax.sampling.penalties import penalize
from specjax.sampling.settings import RowSampling
from specjax.utils.structs import pytree, static
from specjax.utils.tokens import read_tokens

MAX_DRAFTS = 64  # in one round
SCOPE_WORDS = 4  # 128 bits, so that no caller can find a name with the digest of another's


@pytree
class Params:
    """All weights: the target's, and whatever pytree the drafter needs."""

    target: Model
    drafter: Any = None

    def find(self, matches: Callable[[Any], bool]) -> Any:
        """Returns the first model or network in `drafter` that matches, so that several parts can share it."""
        return next(filter(matches, networks_in(self.drafter)), None)

    @property
    def restart_lengths(self) -> list[int]:
        """The lengths at which a text takes LongRoPE's long factors, so that it has to be prefilled again."""
        scalings = (each.config.rope.scaling for each in networks_in(self) if isinstance(each, Model))
        return sorted({each.original_length + 1 for each in scalings if isinstance(each, LongScaling)})


def networks_in(weights: Any) -> list[Any]:
    """Returns the models and trained networks in a pytree of weights. Each of them has a `config`."""
    nodes = jax.tree.leaves(weights, is_leaf=lambda node: hasattr(node, "config"))
    return [node for node in nodes if hasattr(node, "config")]


@pytree
class State:
    """A batch of requests between rounds.

    `tokens`, `lengths`, `prompt_lengths`, `active` and `failed` are public, and so are the three slots in which
    the parts keep their own state. The other fields belong to the decoder and may change.
    """

    tokens: Int[Array, "batch context"]  # the prompt, the output, then scratch space for drafts
    lengths: Int[Array, " batch"]  # committed tokens, prompt included
    prompt_lengths: Int[Array, " batch"]
    limits: Int[Array, " batch"]  # the length at which a row ends; end-of-sequence lowers it
    cached: Int[Array, " batch"]  # tokens in `kv`: while decoding, all but the newest
    failed: Bool[Array, " batch"]  # rows that ended because the target's logits gave no distribution
    sampling: RowSampling
    draft_limits: Int[Array, " batch"]  # the most drafts in a round that each request allows
    entropy_limits: Float[Array, " batch"]  # A self-drafter stops once its drafts' entropies add up to more.
    scopes: UInt32[Array, "batch words"]  # Equal ones may draft from each other's outputs. Zeros share nothing.
    page_tables: PageTables
    kv: PagedKV
    drafter: Any
    schedule: Any
    verifier: Any

    @property
    def unread(self) -> Int[Array, " batch"]:
        """The tokens that prefill has yet to run: a new row's prompt, or all but a resumed row's newest."""
        return jnp.maximum(self.prompt_lengths, self.lengths - 1) - self.cached

    @property
    def max_lengths(self) -> Int[Array, " batch"]:
        """The length that each row can reach in the pages that it has. The newest token needs no KV yet."""
        return jnp.minimum(self.limits, self.page_tables.room + 1)

    @property
    def active(self) -> Bool[Array, " batch"]:
        """The rows that decode in the next round: they are past prefill, have not ended and have room."""
        return (self.lengths > self.prompt_lengths) & (self.unread <= 0) & (self.lengths < self.max_lengths)

    @property
    def room_for_drafts(self) -> Int[Array, " batch"]:
        """A round also emits the target's own token, so drafts never pass a row's limit or its pages."""
        return jnp.where(self.active, self.max_lengths - self.lengths - 1, 0)

    def inputs(
        self,
        starts: Int[Array, " rows"],
        counts: Int[Array, " rows"],
        width: int,
        rows: Int[Array, " rows"] | slice = slice(None),
        max_tokens: int | None = None,
    ) -> TokenBatch:
        """Builds the input of a pass that runs `counts` of the rows' tokens, from `starts` on."""
        tokens = read_tokens(self.tokens[rows], starts, width)
        inputs = TokenBatch.of(tokens, starts, counts, self.prompt_lengths[rows], max_tokens)
        return dataclasses.replace(inputs, final_lengths=self.limits[rows] - 1)  # No pass runs the last token.

    def penalized(self, logits: Scores, starts: Int[Array, " batch"]) -> Scores:
        """Applies each request's bias and penalties to the logits for its positions from `starts` on."""
        return penalize(logits, self.sampling, self.tokens, self.prompt_lengths, starts)


@pytree
class Span:
    """Tokens that the target has just run and kept: a chunk of prompt, or the accepted part of a round."""

    rows: Int[Array, " rows"]  # which rows of the state
    tokens: Int[Array, "rows width"]
    starts: Int[Array, " rows"]  # 0 means that the row holds a new request
    counts: Int[Array, " rows"]
    is_prompt: bool = static()
    hidden_states: HiddenStates = dataclasses.field(default_factory=dict)  # of the layers that a part asked for
    queries: Queries = dataclasses.field(default_factory=dict)  # of the layers that a part asked for
    # A round also has these, for every token that it ran.
    scores: LayerScores = dataclasses.field(default_factory=dict)  # if it had room for drafts
    logits: Float[Array, "rows width vocabulary"] | None = None
    kv_bytes_read: Float[Array, " rows"] | float = 0.0

    def last_slots(self, size: int) -> Int[Array, "rows width"]:
        """Returns the index in a ring buffer of `size` for each of the last `size` kept tokens.

        The other tokens get -1.
        """
        offsets, counts = jnp.arange(self.tokens.shape[1])[None], self.counts[:, None]
        last = (offsets < counts) & (offsets >= counts - size)
        return jnp.where(last, (self.starts[:, None] + offsets) % size, -1)


@pytree
class PassPlan:
    """What each row does in the target's next pass. A row in neither set waits, unchanged."""

    verifying: Bool[Array, " batch"]
    drafting: Bool[Array, " batch"]  # These run only their newest draft, and commit nothing.
    view: View | None = None  # None leaves it to the verifier.
    max_tokens: int | None = static(default=None)  # in the whole pass, which is then packed

    @classmethod
    def verifying_all(cls, state: State) -> "PassPlan":
        return cls(state.active, jnp.zeros_like(state.active))


@pytree
class Proposal(Candidates):
    """The drafts for one round: each row's first `counts` tokens.

    `probs` are the distributions that the drafts were drawn from, or None if they were not drawn at random.
    Where they are no distribution, such as NaN or log-probabilities, they are ignored.
    Whether a draft is counted must not depend on its own drawn value, or sampling is no longer exact.
    """

    _: dataclasses.KW_ONLY
    kv_bytes_read: Float[Array, " batch"] | float = 0.0
    # A schedule or a verifier may use these three, if the drafter gives them.
    chances: Float[Array, "batch drafts"] | None = None  # that each is accepted, if those before it are
    entropies: Float[Array, "batch drafts"] | None = None  # of the drafter's logits, before any filter
    importance: Float[Array, "batch context"] | None = None  # the attention that the drafts gave each token
    plan: PassPlan | None = None  # None verifies every active row.

    @classmethod
    def empty(cls, batch: int) -> "Proposal":
        return cls(jnp.zeros((batch, 0), jnp.int32), jnp.zeros(batch, jnp.int32))

    def first(self, drafts: int) -> "Proposal":
        probs = None if self.probs is None else self.probs[:, :drafts]
        return dataclasses.replace(self, tokens=self.tokens[:, :drafts], probs=probs)


@pytree
class Info:
    """The outcome of one round. Each row gained the first `emitted` of its `tokens`."""

    tokens: Int[Array, "batch width"]
    emitted: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    kv_bytes_read: Float[Array, " batch"]
    host_bytes_read: Float[Array, " batch"]  # the part of it that came from host memory
    drafting: Bool[Array, " batch"] | bool = False  # rows that drafted in this pass, and were not verified
    logprobs: Logprobs | None = None
    failed: Bool[Array, " batch"] | bool = False  # rows that ended because the logits gave no distribution
    schedule: Any = None  # what the schedule reports to its tuner

    @classmethod
    def idle(cls, batch: int, width: int) -> "Info":
        zeros, no_bytes = jnp.zeros(batch, jnp.int32), jnp.zeros(batch, jnp.float32)
        tokens, no_rows = jnp.zeros((batch, width), jnp.int32), jnp.zeros(batch, jnp.bool_)
        return cls(tokens, zeros, zeros, no_bytes, no_bytes, no_rows, Logprobs.none(batch, width), no_rows)

    @property
    def accepted(self) -> Int[Array, " batch"]:
        return jnp.where(self.failed, self.emitted, jnp.maximum(self.emitted - 1, 0))
