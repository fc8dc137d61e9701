"""Verification on a few tokens, after Dustin (arXiv:2606.24957). It is lossy."""

from dataclasses import KW_ONLY, replace

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.budget import LEAST_TOKENS, Budgeted, always_read, best_positions
from specjax.attention.heads import HeadIds, as_head_ids, check_heads, layers_of
from specjax.attention.queries import Queries, no_queries, save
from specjax.attention.views import SomeTokens, View
from specjax.core.part import Needs
from specjax.core.state import Params, Proposal, Span, State
from specjax.core.verifier import SELECTS_ANYWHERE, Verifier
from specjax.kv.capacity import Capacity
from specjax.kv.scores import Reach
from specjax.models.config import ModelConfig
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import option
from specjax.utils.structs import part
from specjax_kernels import Backend

RECENT = 16


@part
class SparseVerifier(Budgeted, Verifier):
    """Verifies with one subset of the tokens in every layer, so the output is no longer exactly the target's.

    After the sinks and recent tokens, a `split` of the rest goes to what the drafts attended to, if the drafter
    says. What remains goes to what the target's last kept token attended to, in these `heads`.
    """

    tokens: int = option(512, LEAST_TOKENS, 2**24)
    share: float = option(0.0, 0, 1)
    _: KW_ONLY
    heads: HeadIds
    split: float = option(0.5, 0, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "heads", as_head_ids(self.heads))
        if not self.heads:
            raise SpecjaxError(
                "sparse verification needs some heads to score on; `specjax calibrate` finds them"
            )

    @property
    def needs(self) -> Needs:
        return Needs(resident_kv=SELECTS_ANYWHERE, full_attention=SELECTS_ANYWHERE)

    def query_layers(self, config: ModelConfig) -> tuple[int, ...]:
        return layers_of(self.heads)

    def init(self, params: Params, capacity: Capacity) -> Queries:
        check_heads(self.heads, params.target.config)
        return no_queries(params.target, layers_of(self.heads), capacity.batch, 1)

    def observe(self, params: Params, state: State, span: Span) -> State:
        return replace(state, verifier=save(state.verifier, span.rows, span.queries, span.last_slots(1)))

    def view(self, params: Params, state: State, proposal: Proposal) -> tuple[View, Float[Array, " batch"]]:
        target, cached, budget = params.target, state.cached, self.budget(state.cached)
        # Over all the keys: scores from a sparse pass could never bring a dropped token back.
        reach = Reach(state.page_tables.target, cached, (state.active & (budget < cached)).astype(jnp.int32))
        history, bytes_read = state.kv.head_scores(target, state.verifier, reach, self.heads)
        size = self.largest_budget(history.shape[1]) + proposal.tokens.shape[1] + 1
        # Among several drafters, the one that a row was given may not say what it attended to.
        is_told = proposal.importance is not None and (proposal.importance != 0).any(1)
        split = jnp.where((proposal.counts > 0) & is_told, jnp.float32(self.split), 0.0)
        chosen = choose_tokens(
            target.backend, history, proposal.importance, split, budget, cached, proposal.counts + 1, size
        )
        return SomeTokens(chosen), bytes_read


def choose_tokens(
    backend: Backend,
    history: Float[Array, "batch context"],
    lookahead: Float[Array, "batch context"] | None,
    split: Float[Array, "#batch"],
    budget: Int[Array, " batch"],
    cached: Int[Array, " batch"],
    own: Int[Array, " batch"],
    size: int,
) -> Int[Array, "batch size"]:
    """Chooses a `budget` of the cached tokens, in tiers, and adds the round's `own` tokens."""
    context = history.shape[1]
    pinned = always_read(budget, cached, RECENT, context)
    if lookahead is not None:
        taken = (pinned & (jnp.arange(context)[None] < cached[:, None])).sum(1)
        counts = taken + (split * (budget - taken).astype(jnp.float32)).astype(jnp.int32)
        pinned |= marked(best_positions(backend, lookahead, pinned, cached, counts, size), context)
    return best_positions(backend, history, pinned, cached + own, budget + own, size)


def marked(positions: Int[Array, "batch size"], context: int) -> Bool[Array, "batch context"]:
    rows, columns = jnp.arange(len(positions))[:, None], jnp.where(positions < 0, context, positions)
    return jnp.zeros((len(positions), context), jnp.bool_).at[rows, columns].set(True, mode="drop")
