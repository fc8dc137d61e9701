"""Sealed chunks of KV in pinned host memory.

XLA moves them only as whole slices of the first axis: a TPU cannot compile a finer write, or a gather.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax.kv.sizes import page_shape
from specjax.models.parallel import SHARDED
from specjax.models.transformer import Model
from specjax.utils.structs import pytree, static
from specjax_kernels import Pool


@pytree
class History:
    """Holds chunks of every layer's KV in host memory.

    A chunk is kept as two halves, so that a loop over chunks can fill two buffers in turn.

    All layers share one array, so that the same loop can go on to fetch for the next layer.
    """

    halves: Pool  # with a further first axis, of layers by slots by halves
    layers: int = static()

    @property
    def slots(self) -> int:
        return len(self.halves.pages) // (2 * self.layers)

    @property
    def half_pages(self) -> int:
        return self.halves.pages.shape[1]

    @property
    def page_size(self) -> int:
        return self.halves.pages.shape[3]

    @property
    def pool(self) -> Pool:
        """Returns all of it as one pool, which is still on the host."""
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), self.halves)

    def half_bytes(self, model: Model) -> float:
        """Returns the bytes in half a chunk of one layer, on all devices together."""
        sizes = (math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.halves))
        return float(sum(sizes) * model.parallel.devices)

    def index(self, layer: Int[Array, ""] | int, slot: Int[Array, ""]) -> Int[Array, ""]:
        return 2 * (layer * self.slots + slot)

    def fetch(self, layer: Int[Array, ""] | int, slot: Int[Array, ""], half: Int[Array, ""]) -> Pool:
        index = self.index(layer, slot) + half
        pick = functools.partial(
            lax.dynamic_index_in_dim, index=index, keepdims=False, allow_negative_indices=False
        )
        return jax.device_put(jax.tree.map(pick, self.halves), jax.memory.Space.Device)

    def buffer(self, halves: int) -> Pool:
        """Allocates a device buffer for this many half chunks."""
        pages = halves * self.half_pages
        return jax.tree.map(lambda leaf: jnp.zeros((pages, *leaf.shape[2:]), leaf.dtype), self.halves)


class Chunks(NamedTuple):
    """A list of chunks, ordered as every row's first, then every row's second, and so on, and then padding."""

    rows: Int[Array, " most"]
    indices: Int[Array, " most"]  # within the row
    slots: Int[Array, " most"]
    per_row: Int[Array, " batch"]

    @classmethod
    def between(
        cls, host_slots: Int[Array, "batch chunks"], first: Int[Array, " batch"], end: Int[Array, " batch"]
    ) -> "Chunks":
        every = jnp.arange(host_slots.shape[1])[:, None]
        indices, rows = jnp.nonzero((first[None] <= every) & (every < end[None]), size=host_slots.size)
        return cls(rows, indices, host_slots[rows, indices], end - first)


@pytree
class Halves:
    """The half chunks that a pass reads, listed in the order of `Chunks`."""

    rows: Int[Array, " listed"]
    indices: Int[Array, " listed"]  # within the row
    slots: Int[Array, " listed"]
    order: Int[Array, "batch halves"]  # where each row's are in the list, and then the list's length
    total: Int[Array, ""]
    most: int = static()  # that `total` can be

    @classmethod
    def of(
        cls, history: History, host_slots: Int[Array, "batch chunks"], chunks: Int[Array, " batch"]
    ) -> "Halves":
        host_slots = host_slots.repeat(2, axis=1)
        rows, indices, slots, per_row = Chunks.between(host_slots, jnp.zeros_like(chunks), 2 * chunks)
        at, total = jnp.arange(len(rows), dtype=jnp.int32), per_row.sum(dtype=jnp.int32)
        order = jnp.full_like(host_slots, len(rows)).at[rows, indices].min(jnp.where(at < total, at, len(rows)))
        return cls(rows, indices, slots, order, total, min(len(rows), 2 * history.slots))

    def before(self, at: Int[Array, ""]) -> Int[Array, " batch"]:
        """Returns how many of each row's come before this place in the list."""
        return (self.order < at).sum(1, dtype=jnp.int32)


def allocate(model: Model, slots: int, chunk: int, page_size: int) -> History:
    layers = model.config.num_layers
    shape = (layers * slots * 2, chunk // (2 * page_size), *page_shape(model, page_size))

    def on_host() -> Pool:
        return jax.device_put(model.backend.allocate(1, shape, model.kv_dtype)[0], jax.memory.Space.Host)

    return History(model.parallel.per_device(on_host, (), SHARDED)(), layers)


def seal(
    history: History, pools: Sequence[Pool], table: Int[Array, "batch table_width"], due: Chunks
) -> History:
    """Copies chunks from their rows' pages to their slots."""
    size = 2 * history.half_pages

    def copy(halves: Array, pool: Array, pages: Int[Array, " size"], index: Int[Array, ""]) -> Array:
        chunk = jnp.take(pool, pages, axis=0, mode="clip").reshape(2, *halves.shape[1:])
        chunk = jax.device_put(chunk, jax.memory.Space.Host)
        return lax.dynamic_update_slice_in_dim(halves, chunk, index, 0, allow_negative_indices=False)

    def one_chunk(at: Int[Array, ""], halves: Pool) -> Pool:
        pages = table[due.rows[at], due.indices[at] * size + jnp.arange(size)]
        for layer, pool in enumerate(pools):
            index = history.index(layer, due.slots[at])
            halves = jax.tree.map(functools.partial(copy, pages=pages, index=index), halves, pool)
        return halves

    return replace(history, halves=lax.fori_loop(0, due.per_row.sum(), one_chunk, history.halves))
