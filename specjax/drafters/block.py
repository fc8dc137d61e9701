"""Drafters that guess a whole block in one pass of a trained network, from the target's hidden states."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.core.costs import Work
from specjax.core.drafter import PagedCache
from specjax.core.part import Needs
from specjax.core.state import Params, Proposal, Span, State
from specjax.drafters.drafts import Drafts, draft_keys, draw_draft
from specjax.drafters.features import FeatureDrafter, over_target_ids
from specjax.kv.capacity import Capacity, OnDevice
from specjax.kv.paged import PagedKV
from specjax.kv.scores import Reach
from specjax.kv.sizes import bytes_per_token
from specjax.kv.tables import PageTable
from specjax.models.parallel import REPLICATED, SHARDED
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Hidden, Model, Pass, embed, project
from specjax.utils.structs import part
from specjax.utils.tokens import read_tokens

if TYPE_CHECKING:
    from specjax.networks.block import BlockNetwork

Context = tuple[PagedKV, PageTable, Float[Array, "batch hidden"] | None]


@part
class OnePassDrafter(FeatureDrafter):
    """Drafts a block of tokens in one pass. Its two subclasses differ only in how they remember the context."""

    def context(self, params: Params, state: State) -> Context:
        """Returns a cache with a layer for each attention sub-layer, its page table, and Mamba's seeds."""
        raise NotImplementedError

    def logits(
        self, params: Params, state: State, live: Array, drafts: int
    ) -> Float[Array, "batch drafts own"]:
        """Returns the logits for each row's next `drafts` tokens, before any Markov bias."""
        config = self.network(params).config
        # Where no row sees a later one, the rest of the block need not run.
        width = drafts + 1 if all(sight.is_causal for sight in config.sights) else config.block_size
        anchors = state.inputs(state.cached, live, 1)

        def on_device(
            target: Model, network: "BlockNetwork", anchors: TokenBatch, kv: PagedKV, *context: Any
        ) -> Array:
            (table, seeds), on = context, Pass(target.backend, anchors.live)
            reach = Reach(table, anchors.starts, anchors.counts * width)
            attend = functools.partial(self.attend, params, kv, reach)
            angles = network.angles(anchors.starts, width, anchors.prompt_lengths)
            states = network.states(on, embed(target, anchors.tokens), seeds, angles, attend)
            return head_logits(target, network, on, states[:, :drafts])

        run = params.target.parallel.per_device(
            on_device, (SHARDED, REPLICATED, REPLICATED, SHARDED, REPLICATED, REPLICATED), REPLICATED
        )
        return run(params.target, self.network(params), anchors, *self.context(params, state))

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        target, network = params.target, self.network(params)
        most, draft_ids = min(width, network.config.drafts), self.draft_ids(params)
        wanted = wanted.clip(max=most)
        logits = self.logits(params, state, (wanted > 0).astype(jnp.int32), most)
        biased = target.parallel.per_device(
            lambda network, live, *rows: network.biased(Pass(target.backend, live), *rows),
            REPLICATED,
            REPLICATED,
        )

        def draw(index: Int[Array, ""], carry: tuple[State, Drafts]) -> tuple[State, Drafts]:
            state, drafts = carry
            previous, drawing = read_tokens(state.tokens, state.cached + index, 1), index < wanted
            row = over_target_ids(biased(network, drawing, logits[:, index][:, None], previous), draft_ids)
            return draw_draft(state, drafts, row, drawing, draft_keys(state, state.lengths, drafts.counts))

        read = jnp.where(wanted > 0, self.bytes_read(params, state.cached), 0.0)
        state, drafts = lax.fori_loop(
            0, wanted.max(), draw, (state, Drafts.for_round(params, state, wanted, width).charged(read))
        )
        return state, drafts.proposal(state)

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        config, keys = self.network(params).config, self.keys_read(params, lengths)
        weights = config.pattern.count("mlp") / params.target.config.num_layers
        return Work(), Work(weights, weights * config.block_size, keys, keys * config.block_size)


def head_logits(target: Model, network: "BlockNetwork", on: Pass, x: Hidden) -> Float[Array, "*tokens own"]:
    """Applies the network's head, or else the target's. Call it inside `per_device`."""
    if not network.config.shares_head:
        return network.lm_head(on, x)
    own, config = project(on.backend, target.output_head, x, on.rows_of(x)), network.config
    logits = target.parallel.joined(own)[..., : config.vocabulary] * config.logit_scale
    return logits if config.logit_cap is None else config.logit_cap * jnp.tanh(logits / config.logit_cap)


@part
class HybridDrafter(OnePassDrafter):
    """H-Spec (arXiv:2609.24197). It reads the target's KV in place, and keeps one vector a request."""

    method: ClassVar[str] = "hspec"

    @property
    def needs(self) -> Needs:
        return Needs(trained=self.method, full_attention="H-Spec reads the target's KV past that window")

    def on_device(self, params: Params) -> OnDevice:
        whole = params.target.config.context_length
        return OnDevice(newest=max(window or whole for window in self.windows(params)))

    def init(self, params: Params, capacity: Capacity) -> Float[Array, "batch hidden"]:
        return jnp.zeros((capacity.batch, self.network(params).config.layers.hidden_size), jnp.float32)

    def observe(self, params: Params, state: State, span: Span) -> State:
        target, kept = params.target, span.counts > 0
        fuse = target.parallel.per_device(
            lambda network, live, features: network.fuse(Pass(target.backend, live), features),
            REPLICATED,
            REPLICATED,
        )
        fused = fuse(
            self.network(params),
            kept,
            self.features(params, span)[jnp.arange(len(kept)), (span.counts - 1).clip(0)],
        )
        rows = jnp.where(kept, span.rows, len(state.drafter))
        return replace(state, drafter=state.drafter.at[rows].set(fused, mode="drop"))

    def context(self, params: Params, state: State) -> Context:
        layers = self.network(params).config.kv_layers
        assert layers is not None
        return state.kv.layers(layers), state.page_tables.target, state.drafter


@part
class BlockDrafter(OnePassDrafter):
    """DFlash (arXiv:2602.06036). It turns the target's hidden states at every token into KV of its own."""

    method: ClassVar[str] = "dflash"

    @property
    def needs(self) -> Needs:
        return Needs(trained=self.method, own_pages=True)

    def paged_cache(self, params: Params) -> PagedCache:
        target, network = params.target, self.network(params)
        entry_bytes = bytes_per_token(self.parallel(params), target.dtype)
        return PagedCache(entry_bytes, weights=(target, network))

    def init(self, params: Params, capacity: Capacity) -> PagedKV:
        return self.allocate(params, capacity)

    def observe(self, params: Params, state: State, span: Span) -> State:
        backend, parallel = params.target.backend, self.parallel(params)

        def on_device(
            network: "BlockNetwork", kv: PagedKV, table: PageTable, kept: TokenBatch, features: Array
        ) -> PagedKV:
            on = Pass(backend, kept.unpack(kept.live))
            angles = network.angles(kept.starts, kept.width, kept.prompt_lengths)
            layers: Any = network.context(on, network.fuse(on, features), angles)
            return kv.write(table, kept, jax.tree.map(lambda x: kept.pack(parallel.own_kv_heads(x)), layers))

        kept = TokenBatch.of(span.tokens, span.starts, span.counts, state.prompt_lengths[span.rows])
        run = parallel.per_device(on_device, (REPLICATED, SHARDED, REPLICATED, REPLICATED, REPLICATED), SHARDED)
        table = state.page_tables.drafter.at(span.rows)
        return replace(
            state, drafter=run(self.network(params), state.drafter, table, kept, self.features(params, span))
        )

    def context(self, params: Params, state: State) -> Context:
        return state.drafter, state.page_tables.drafter, None
