"""EAGLE-3 (arXiv:2503.01840), which drafts a token at a time from the target's hidden states."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.core.costs import Work
from specjax.core.drafter import PagedCache
from specjax.core.part import Needs
from specjax.core.state import Params, Proposal, Span, State
from specjax.drafters.drafts import Drafts, draft_keys, draw_draft
from specjax.drafters.features import FeatureDrafter, over_target_ids
from specjax.kv.capacity import Capacity
from specjax.kv.paged import PagedKV
from specjax.kv.scores import Reach
from specjax.kv.sizes import bytes_per_token
from specjax.kv.tables import PageTable
from specjax.models.parallel import REPLICATED, SHARDED
from specjax.models.rope import Angles, rotation
from specjax.models.sizes import active_weights
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Hidden, Model, Pass, embed
from specjax.utils.structs import part
from specjax.utils.tokens import read_tokens

if TYPE_CHECKING:
    from specjax.networks.eagle import Chain, EagleNetwork

# Of the target, the network, its KV, and a tuple of the other arguments.
SPECS = SHARDED, REPLICATED, SHARDED, REPLICATED


class EagleCache(NamedTuple):
    kv: PagedKV  # Position `t` comes from the target's hidden states at `t`, and from token `t + 1`.
    fused: Float[Array, "batch hidden"]  # those states at the last token that the target ran


@part
class EagleDrafter(FeatureDrafter):
    """Drafts one chain of tokens in a round.

    Its cache only ever holds what the target kept, so a rejection or a round without drafts needs no repair.
    """

    method: ClassVar[str] = "eagle3"

    @property
    def needs(self) -> Needs:
        return Needs(trained=self.method, own_pages=True, lookahead=1)

    def paged_cache(self, params: Params) -> PagedCache:
        entry_bytes = bytes_per_token(self.parallel(params), params.target.dtype)
        return PagedCache(entry_bytes, weights=(params.target, self.network(params)))

    def init(self, params: Params, capacity: Capacity) -> EagleCache:
        fused = jnp.zeros((capacity.batch, self.network(params).config.layers.hidden_size), jnp.float32)
        return EagleCache(self.allocate(params, capacity), fused)

    def observe(self, params: Params, state: State, span: Span) -> State:
        parallel = self.parallel(params)

        def on_device(
            target: Model, network: "EagleNetwork", kv: PagedKV, given: tuple[PageTable, TokenBatch, Array]
        ) -> tuple[PagedKV, Array]:
            table, following, features = given
            on = Pass(target.backend, following.live)
            fused = network.fuse(on, following.pack(features))
            embeddings, angles = embedded(target, network, on, following)
            new: Any = network.context(on, embeddings, fused, angles)
            own = jax.tree.map(lambda x: following.pack(parallel.own_kv_heads(following.unpack(x))), new)
            return kv.write(table, following, [own]), following.last(fused)

        tokens = read_tokens(state.tokens[span.rows], span.starts + 1, span.tokens.shape[1])
        following = TokenBatch.of(tokens, span.starts, span.counts, state.prompt_lengths[span.rows])
        given = state.page_tables.drafter.at(span.rows), following, self.features(params, span)
        run = parallel.per_device(on_device, SPECS, (SHARDED, REPLICATED))
        kv, last = run(params.target, self.network(params), state.drafter.kv, given)
        rows = jnp.where(span.counts > 0, span.rows, len(state.tokens))
        return replace(state, drafter=EagleCache(kv, state.drafter.fused.at[rows].set(last, mode="drop")))

    def advance(
        self, params: Params, state: State, chain: "Chain", step: Int[Array, ""], live: Bool[Array, " batch"]
    ) -> tuple["Chain", Float[Array, "batch 1 own"]]:
        """Returns the logits of draft `step`. The drafts before it must be in `state.tokens`."""

        def on_device(
            target: Model, network: "EagleNetwork", kv: PagedKV, given: tuple[Reach, TokenBatch, "Chain", Array]
        ) -> tuple["Chain", Array]:
            reach, newest, chain, step = given
            on = Pass(target.backend, newest.live)
            embeddings, angles = jax.tree.map(newest.unpack, embedded(target, network, on, newest))
            return network(
                on, chain, step, embeddings, angles, functools.partial(self.attend, params, kv, reach, 0)
            )

        first, counts = (state.cached - 1).clip(0), live.astype(jnp.int32)
        tokens = read_tokens(state.tokens, state.cached + step, 1)
        newest = TokenBatch.of(tokens, first + step, counts, state.prompt_lengths)
        given = Reach(state.page_tables.drafter, first, counts), newest, chain, step
        run = params.target.parallel.per_device(on_device, SPECS, REPLICATED)
        return run(params.target, self.network(params), state.drafter.kv, given)

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        draft_ids = self.draft_ids(params)

        def draw(step: Int[Array, ""], carry: tuple[State, Drafts, "Chain"]) -> tuple[State, Drafts, "Chain"]:
            (state, drafts, chain), drawing = carry, step < wanted
            chain, logits = self.advance(params, state, chain, step, drawing)
            keys = draft_keys(state, state.lengths, drafts.counts)
            return *draw_draft(state, drafts, over_target_ids(logits, draft_ids), drawing, keys), chain

        read = wanted.astype(jnp.float32) * self.bytes_read(params, state.cached)
        drafts = Drafts.for_round(params, state, wanted, width).charged(read)
        chain = self.network(params).start(state.drafter.fused, width)
        state, drafts, _ = lax.fori_loop(0, wanted.max(), draw, (state, drafts, chain))
        return state, drafts.proposal(state)

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        target, keys = params.target, self.keys_read(params, lengths)
        weights = self.network(params).config.weights_in_a_step / active_weights(target.parallel)
        return Work(weights * target.dtype.itemsize / target.weight_dtype.itemsize, weights, keys, keys), Work()


def embedded(target: Model, network: "EagleNetwork", on: Pass, inputs: TokenBatch) -> tuple[Hidden, Angles]:
    """Returns the tokens' embeddings and RoPE's angles. A network with no table uses the target's."""
    layers, table = network.config.layers, network.embed_tokens
    angles = rotation(
        layers.rope, layers.head_dim, inputs.positions, inputs.pack(inputs.prompt_lengths[:, None])
    )
    if table is None:
        return embed(target, inputs.tokens), angles
    return table.rows(on, inputs.tokens.clip(0, layers.vocab_size - 1)), angles
