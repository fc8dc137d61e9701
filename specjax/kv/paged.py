"""A model's KV in pages on the device. Rolling back is a change of length: stale entries are never read."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.attention.heads import HeadIds
from specjax.attention.queries import LayerQueries, Queries
from specjax.attention.views import View
from specjax.attention.window import attend_before
from specjax.kv import blocks, scores
from specjax.kv.blocks import Block
from specjax.kv.scores import Reach
from specjax.kv.sizes import bytes_read, keys_read, page_shape
from specjax.kv.tables import PageTable
from specjax.models.parallel import BY_HEAD, BY_KV_HEAD, REPLICATED, SHARDED
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Heads, Hidden, Model, Projected, forward
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import pytree
from specjax_kernels import Backend, Partial, Pool, Rows, Scoring, Selection, write

HiddenStates: TypeAlias = dict[int, Float[Array, "batch width hidden"]]  # by layer
LayerScores: TypeAlias = dict[int, Float[Array, "batch kv_heads blocks"]]


class Taps(NamedTuple):
    """Names the layers whose queries, hidden states and attention scores a forward pass returns."""

    queries: tuple[int, ...] = ()
    hidden_states: tuple[int, ...] = ()
    scores: tuple[tuple[int, Scoring], ...] = ()
    packed: bool = False  # Queries and hidden states come as one row, which is the whole run of tokens.

    def scoring(self, layer: int) -> Scoring | None:
        return dict(self.scores).get(layer)


class Outputs(NamedTuple):
    """The results of a forward pass.

    `hidden` is packed like its `TokenBatch`, and the others have a batch axis.
    """

    hidden: Float[Array, "tokens hidden"]
    queries: Queries
    hidden_states: HiddenStates
    scores: LayerScores
    bytes_read: Float[Array, " batch"]
    host_bytes_read: Float[Array, " batch"]  # the part of `bytes_read` that came from host memory


@pytree
class PagedKV:
    """One pool of pages for each layer. Every part reaches a cache through these methods.

    A pass is an `extend`, which is tentative, and then a `commit` of the tokens that were kept.
    """

    pools: tuple[Pool, ...]

    @staticmethod
    def allocate(model: Model, pages: int, page_size: int) -> "PagedKV":
        layers, shape = model.config.num_layers, (pages, *page_shape(model, page_size))
        on_device = model.parallel.per_device(
            lambda: model.backend.allocate(layers, shape, model.kv_dtype), (), SHARDED
        )
        return PagedKV(on_device())

    @property
    def page_size(self) -> int:
        return self.pools[0].page_size

    def extend(
        self, model: Model, table: PageTable, inputs: TokenBatch, view: View = View(), taps: Taps = Taps()
    ) -> tuple[Self, Outputs]:
        """Runs the model on new tokens, stores their KV, and attends to the keys that the view selects."""
        if model.config.window and type(view) is not View:
            raise SpecjaxError("a pass cannot select tokens for a model that has a sliding window")

        def on_device(model: Model, kv: Self, table: PageTable, inputs: TokenBatch, view: View) -> Any:
            rows = inputs.rows(table.pages)
            # Always true, but it puts the writes after any scoring for the view, so XLA copies no pool.
            chosen = view.tokens_read(rows.lengths, 1) >= 0
            rows = replace(rows, counts=jnp.where(chosen, rows.counts, 0))
            keys = view.keys(rows)

            def attend(_: None, layer: int, new: Projected) -> tuple[None, Pool, Partial]:
                pool, scoring = kv.pools[layer], taps.scoring(layer)
                pool, attended = write_and_attend(
                    model.backend, pool, new.heads, rows, *keys(layer), scoring, model.config.window_in(layer)
                )
                return None, pool, attended

            _, pools, *outputs = run_pass(model, inputs, attend, None, taps)
            return replace(kv, pools=pools), *outputs

        takes = SHARDED, SHARDED, REPLICATED, REPLICATED, view.spec
        run = model.parallel.per_device(on_device, takes, (SHARDED, *PASS_SPECS))
        kv, *outputs = run(model, self, table, inputs, view)
        read = pass_bytes(model, inputs, view)
        return kv, Outputs._make((*outputs, read, jnp.zeros_like(read)))

    def commit(
        self, model: Model, table: PageTable, starts: Int[Array, " batch"], counts: Int[Array, " batch"]
    ) -> Self:
        """Marks `counts` tokens from `starts` on as final, so that they will never be rolled back."""
        return self

    def absent(self, table: PageTable, kept: Int[Array, " batch"]) -> tuple[Int[Array, " batch"], ...]:
        """Returns the range of each row's positions that are not on the device, so no view may select them."""
        return jnp.zeros_like(kept), jnp.zeros_like(kept)

    def read_block(self, model: Model, table: PageTable, start: Int[Array, ""], size: int) -> Block:
        """Copies out `size` tokens of the table's one row. They must still be on the device."""
        read = model.parallel.per_device(functools.partial(blocks.read, size=size), BLOCK_SPECS[:3], SHARDED)
        return read(self.pools, table.pages[0], start)

    def write_block(
        self, model: Model, table: PageTable, start: Int[Array, ""], block: Block, kept: Int[Array, " 2"]
    ) -> Self:
        """Undoes `read_block` for the positions in the range `kept`, as if a pass had run and kept them.

        A row's blocks must come in order, and none may be wider than a pass.
        """
        write = model.parallel.per_device(blocks.write, BLOCK_SPECS, SHARDED)
        kv = replace(self, pools=write(self.pools, table.pages[0], start, block, kept))
        return kv.commit(model, table, kept[:1], jnp.diff(kept))

    def head_scores(
        self, model: Model, queries: Queries, reach: Reach, heads: HeadIds
    ) -> tuple[Float[Array, "batch context"], Float[Array, " batch"]]:
        """Returns the attention that saved queries give each token in a few heads, and the bytes read."""
        return scores.head_scores(model, self.pools, queries, reach, heads)

    # A network that is not this cache's model uses the next three. Call the last two inside `per_device`.
    def layers(self, layers: Sequence[int]) -> "PagedKV":
        """Returns the cache of only some layers. Nothing is copied."""
        return PagedKV(tuple(self.pools[layer] for layer in layers))

    def attend(
        self,
        backend: Backend,
        layer: int,
        q: Float[Array, "batch width heads dim"],
        reach: Reach,
        window: int | None,
        slides: bool = False,
    ) -> Partial:
        """Attends to the last `window` cached tokens within `reach`, with queries that come after all of them.

        A window that `slides` ends at each query's own position instead. Nothing is stored.
        """
        rows = Rows(reach.table.pages, reach.lengths, reach.lengths, reach.counts, q.shape[1])
        attend = backend.attend if slides else functools.partial(attend_before, backend)
        attended = attend(q.reshape(-1, *q.shape[2:]), self.pools[layer], rows, window=window)
        return jax.tree.map(rows.unpack, attended)

    def write(self, table: PageTable, inputs: TokenBatch, layers: Sequence[tuple[Heads, Heads]]) -> Self:
        """Stores the given keys and values of each layer for the tokens of `inputs`."""
        rows, each = inputs.rows(table.pages), zip(self.pools, layers, strict=True)
        return replace(self, pools=tuple(write(pool, k, v, rows) for pool, (k, v) in each))


BLOCK_SPECS = SHARDED, REPLICATED, REPLICATED, SHARDED, REPLICATED  # of the arguments of `blocks.write`
PASS_SPECS = REPLICATED, BY_HEAD, REPLICATED, BY_KV_HEAD  # of the last four results of `run_pass`


def run_pass(
    model: Model,
    inputs: TokenBatch,
    attend: Callable[[Any, int, Projected], tuple[Any, Pool, Partial]],
    carry: Any,
    taps: Taps,
) -> tuple[Any, tuple[Pool, ...], Hidden, Queries, HiddenStates, LayerScores]:
    """Runs one device's share of a forward pass.

    `attend` takes a carry, and returns the next carry, its layer's new pool and its attention.
    """

    def one_layer(carry: Any, layer: int, new: Projected) -> tuple[Any, tuple[Any, ...], Heads]:
        carry, pool, attended = attend(carry, layer, new)
        return carry, (pool, LayerQueries(new.q, attended.logsumexp), attended.scores), attended.out

    carry, by_layer, states = forward(model, inputs, one_layer, carry)
    pools, queries, drawn = zip(*by_layer, strict=True)
    tapped = {at: queries[at] for at in taps.queries}, {at: states[at] for at in taps.hidden_states}
    saved, hidden_states = jax.tree.map(lambda x: x[None] if taps.packed else inputs.unpack(x), tapped)
    scored = {at: each for at, each in enumerate(drawn) if each is not None}
    return carry, pools, states[-1], saved, hidden_states, scored


def pass_bytes(model: Model, inputs: TokenBatch, view: View) -> Float[Array, " batch"]:
    lengths = jnp.where(inputs.counts > 0, inputs.starts + inputs.counts, 0)
    selected = view.tokens_read(lengths, model.config.num_layers)
    return bytes_read(model, keys_read(model.config, selected, inputs.counts))


@jax.jit(static_argnames=("backend", "scoring", "window"))
def write_and_attend(
    backend: Backend,
    pool: Pool,
    qkv: tuple[Heads, Heads, Heads],
    rows: Rows,
    read: Rows,
    selected: Selection | None = None,
    scoring: Scoring | None = None,
    window: int | None = None,
) -> tuple[Pool, Partial]:
    """Writes one layer's new KV and computes its attention.

    It is jitted so that a deep model traces it once.
    """
    q, k, v = qkv
    pool = backend.write(pool, k, v, rows)
    return pool, backend.attend(q, pool, read, selected=selected, window=window, scores=scoring)
