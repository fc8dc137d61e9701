"""Drafters that guess a whole block in one pass of a trained network, from the target's hidden states."""

from dataclasses import KW_ONLY, replace
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.core.costs import Work
from specjax.core.drafter import Drafter, PagedCache
from specjax.core.part import Needs
from specjax.core.state import Params, Proposal, Span, State
from specjax.drafters.drafts import Drafts, draft_keys, draw_draft
from specjax.drafters.model import LONGEST_WINDOW
from specjax.kv.capacity import Capacity, OnDevice
from specjax.kv.paged import PagedKV
from specjax.kv.scores import Reach
from specjax.kv.sizes import bytes_per_token, bytes_read
from specjax.kv.tables import PageTable
from specjax.models.parallel import REPLICATED, SHARDED, TensorParallel
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Heads, Model, Pass, embed
from specjax.networks.configs import BlockConfig
from specjax.utils.errors import SpecjaxError
from specjax.utils.fields import check_fields, option
from specjax.utils.structs import part
from specjax.utils.tokens import read_tokens
from specjax_kernels import Partial

if TYPE_CHECKING:
    from specjax.networks.block import BlockNetwork

Context = tuple[PagedKV, PageTable, Float[Array, "batch hidden"] | None]


@part
class OnePassDrafter(Drafter):
    """Drafts a block of tokens in one pass. Its two subclasses differ only in how they remember the context.

    With a `window`, no sub-layer attends to more than that many tokens before the block.
    """

    _: KW_ONLY
    window: int = option(0, 0, LONGEST_WINDOW)
    method: ClassVar[str]
    description: ClassVar[str] = "the trained drafter"

    def __post_init__(self) -> None:
        check_fields(self, "window")

    def windows(self, params: Params) -> list[int | None]:
        """Returns how many tokens each attention sub-layer sees, or None for all."""
        sights = self.network(params).config.sights
        return [min(filter(None, (sight.window, self.window)), default=None) for sight in sights]

    def context(self, params: Params, state: State) -> Context:
        """Returns a cache with a layer for each attention sub-layer, its page table, and Mamba's seeds."""
        raise NotImplementedError

    def network(self, params: Params) -> "BlockNetwork":
        network = params.find(
            lambda each: isinstance(each.config, BlockConfig) and each.config.method == self.method
        )
        if network is None:
            raise SpecjaxError(
                f"this drafter needs {self.method} weights: pass Params(target, load_drafter(...))"
            )
        if reason := network.config.misfit(params.target.config):
            raise SpecjaxError(f"the drafter does not fit the target: {reason}")
        return network

    def hidden_layers(self, params: Params) -> tuple[int, ...]:
        return self.network(params).config.fusion_layers

    def features(self, params: Params, span: Span) -> Float[Array, "rows width features"]:
        return jnp.concatenate([span.hidden_states[layer] for layer in self.hidden_layers(params)], axis=-1)

    def logits(
        self, params: Params, state: State, live: Array, drafts: int
    ) -> Float[Array, "batch drafts own"]:
        """Returns the logits for each row's next `drafts` tokens, before any Markov bias."""
        config, windows = self.network(params).config, self.windows(params)
        # Where no row sees a later one, the rest of the block need not run.
        width = drafts + 1 if all(sight.is_causal for sight in config.sights) else config.block_size
        anchors = state.inputs(state.cached, live, 1)

        def on_device(
            target: Model, network: "BlockNetwork", anchors: TokenBatch, kv: PagedKV, *context: Any
        ) -> Array:
            (table, seeds), parallel = context, own_parallel(target, config)
            reach = Reach(table, anchors.starts, anchors.counts * width)

            def attend(index: int, q: Heads) -> Partial:
                own = kv.attend(target.backend, index, parallel.own_heads(q), reach, windows[index])
                return jax.tree.map(parallel.all_heads, own)

            angles = network.angles(anchors.starts, width, anchors.prompt_lengths)
            on = Pass(target.backend, anchors.live)
            return network(on, embed(target, anchors.tokens), seeds, angles, attend)[:, :drafts]

        run = params.target.parallel.per_device(
            on_device, (SHARDED, REPLICATED, REPLICATED, SHARDED, REPLICATED, REPLICATED), REPLICATED
        )
        return run(params.target, self.network(params), anchors, *self.context(params, state))

    def propose(
        self, params: Params, state: State, wanted: Int[Array, " batch"], width: int
    ) -> tuple[State, Proposal]:
        target, network = params.target, self.network(params)
        most, own = min(width, network.config.drafts), network.config.vocabulary
        wanted = wanted.clip(max=most)
        logits = self.logits(params, state, (wanted > 0).astype(jnp.int32), most)
        own_ids = jnp.full(target.config.vocab_size, own, jnp.int32)
        own_ids = own_ids.at[network.target_ids].set(jnp.arange(own, dtype=jnp.int32))
        biased = target.parallel.per_device(
            lambda network, live, *rows: network.biased(Pass(target.backend, live), *rows),
            REPLICATED,
            REPLICATED,
        )

        def draw(index: Int[Array, ""], carry: tuple[State, Drafts]) -> tuple[State, Drafts]:
            state, drafts = carry
            previous, drawing = read_tokens(state.tokens, state.cached + index, 1), index < wanted
            row = biased(network, drawing, logits[:, index][:, None], previous)
            row = jnp.take(row, own_ids, axis=-1, mode="fill", fill_value=-jnp.inf)
            return draw_draft(state, drafts, row, drawing, draft_keys(state, state.lengths, drafts.counts))

        read = jnp.where(wanted > 0, self.bytes_read(params, state.cached), 0.0)
        state, drafts = lax.fori_loop(
            0, wanted.max(), draw, (state, Drafts.for_round(params, state, wanted, width).charged(read))
        )
        return state, drafts.proposal(state)

    def bytes_read(self, params: Params, lengths: Int[Array, " batch"]) -> Float[Array, " batch"]:
        config, target = self.network(params).config, params.target
        tokens = jnp.stack([lengths.clip(max=window) for window in self.windows(params)]).astype(jnp.float32)
        parallel = own_parallel(target, config)
        kv_dtype = target.dtype if self.needs.own_pages else target.kv_dtype
        return tokens.mean(0) * (bytes_per_token(parallel, kv_dtype) * parallel.devices)

    def drafting_work(self, params: Params, lengths: Int[Array, " batch"]) -> tuple[Work, Work]:
        config, target = self.network(params).config, params.target
        weights = config.pattern.count("mlp") / target.config.num_layers
        keys = self.bytes_read(params, lengths) / bytes_read(target, jnp.ones_like(lengths))
        return Work(), Work(weights, weights * config.block_size, keys, keys * config.block_size)


def own_parallel(target: Model, config: BlockConfig) -> TensorParallel:
    """Returns how the drafter's KV is sharded.

    Every device runs the whole network, but holds and reads only its share of the KV.
    """
    return TensorParallel(config.layers, target.parallel.mesh)


@part
class HybridDrafter(OnePassDrafter):
    """H-Spec (arXiv:2609.24197). It reads the target's KV in place, and keeps one vector a request."""

    method: ClassVar[str] = "hspec"

    @property
    def needs(self) -> Needs:
        return Needs(trained=self.method)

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
        entry_bytes = bytes_per_token(own_parallel(target, network.config), target.dtype)
        return PagedCache(entry_bytes, weights=(target, network))

    def init(self, params: Params, capacity: Capacity) -> PagedKV:
        parallel = own_parallel(params.target, self.network(params).config)
        like = replace(params.target, parallel=parallel, kv_dtype=params.target.dtype)
        return PagedKV.allocate(like, capacity.drafter_pages, capacity.page_size)

    def observe(self, params: Params, state: State, span: Span) -> State:
        backend, parallel = params.target.backend, own_parallel(params.target, self.network(params).config)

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
