"""Two ways to attend to history in host memory: while it arrives, or after all of it has."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.kv.history import Chunks, History
from specjax.models.transformer import Heads
from specjax.utils.structs import pytree, static
from specjax_kernels import Backend, Partial, Pool, Rows, merge

COHORT = 8  # the most chunks in one transfer and one launch of the kernel


class Progress(NamedTuple):
    """What a reader carries from layer to layer."""

    buffers: Any
    halves_fetched: Int[Array, " batch"]


@pytree
class Reader:
    backend: Backend = static()
    history: History
    chunks: Chunks
    rows: Rows  # the rows of the pass, which say where its queries are

    def add(
        self,
        so_far: Partial,
        q: Heads,
        pool: Pool,
        table: Int[Array, "batch pages"],
        halves: Int[Array, " batch"],
    ) -> Partial:
        """Merges attention over each row's first `halves` half chunks into `so_far`.

        No causal mask is needed, since all of the history precedes every query.
        """
        lengths = halves * (self.history.half_pages * self.history.page_size)
        table, counts = table.clip(max=pool.num_pages - 1), jnp.where(halves > 0, self.rows.counts, 0)
        rows = replace(self.rows, table=table, lengths=lengths, starts=lengths, counts=counts)
        return merge(so_far, self.backend.attend(q, pool, rows))


@pytree
class Pipeline(Reader):
    """Streams `steps` cohorts (groups) of `size` chunks, from chunk `first` on.

    One buffer fills while the other is read.
    """

    first: Int[Array, ""]
    steps: Int[Array, ""]
    size: int = static()

    def owned(self, step: Int[Array, ""]) -> Bool[Array, "batch size"]:
        owners = lax.dynamic_slice_in_dim(self.chunks.rows, self.first + step * self.size, self.size)
        return owners[None] == jnp.arange(len(self.rows.counts))[:, None]

    def fetch(self, layer: Int[Array, ""] | int, step: Int[Array, ""], half: int, fetched: Array) -> Progress:
        slots = lax.dynamic_slice_in_dim(self.chunks.slots, self.first + step * self.size, self.size)
        pool = joined([self.history.fetch(layer, slot, half) for slot in slots])
        return Progress(pool, fetched + self.owned(step).sum(1, dtype=jnp.int32))

    def consume(self, so_far: Partial, q: Heads, pool: Pool, step: Int[Array, ""]) -> Partial:
        seen, pages = self.owned(step).cumsum(1, dtype=jnp.int32), self.history.half_pages
        places = (seen[:, None] <= jnp.arange(self.size)[None, :, None]).sum(2, dtype=jnp.int32)
        table = places[..., None] * pages + jnp.arange(pages)[None, None]
        return self.add(so_far, q, pool, table.reshape(len(seen), -1), seen[:, -1])

    def start(self, fetched: Array) -> Progress:
        idle = Progress(self.history.buffer(self.size), fetched)
        return lax.fori_loop(0, self.steps.clip(max=1), lambda step, _: self.fetch(0, step, 0, fetched), idle)

    @jax.jit(static_argnames="is_last")
    def attend(
        self, ready: Progress, layer: Int[Array, ""], q: Heads, so_far: Partial, is_last: bool
    ) -> tuple[Progress, Partial]:
        """Attends to this pipeline's chunks in one layer, and prefetches for the next layer.

        `ready` holds this layer's first half chunks, and the returned `Progress` holds the next layer's.
        """

        def one_cohort(
            step: Array, carry: tuple[Progress, Partial], more: bool = True
        ) -> tuple[Progress, Partial]:
            front, so_far = carry
            back = self.fetch(layer, step, 1, front.halves_fetched)
            so_far = self.consume(so_far, q, front.buffers, step)
            back, so_far, step = halfway(back, so_far, step)
            wraps, following = jnp.divmod(step + 1, self.steps)
            front = self.fetch(layer + wraps, following, 0, back.halves_fetched) if more else back
            return front, self.consume(so_far, q, back.buffers, step)

        if not is_last:
            return lax.fori_loop(0, self.steps, one_cohort, (ready, so_far))
        # The very last cohort has nothing to prefetch.
        final = (self.steps - 1).clip(0)
        carry = lax.fori_loop(0, final, one_cohort, (ready, so_far))
        return lax.fori_loop(final, self.steps, functools.partial(one_cohort, more=False), carry)


def joined(pools: list[Pool]) -> Pool:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *pools)


def halfway(back: Progress, so_far: Partial, step: Int[Array, ""]) -> tuple[Progress, Partial, Int[Array, ""]]:
    """Makes the next fetch wait until the buffer that it fills has been read, and the other has arrived.

    XLA would otherwise overlap one kernel with nothing, or fetch into a third buffer and copy. On a CPU it
    ignores barriers, so there the step takes a zero that it cannot know beforehand.
    """
    return lax.platform_dependent(
        cpu=lambda: (back, so_far, step + jnp.isposinf(so_far.logsumexp[0, 0]).astype(jnp.int32)),
        default=lambda: lax.optimization_barrier((back, so_far, step)),
    )


@pytree
class Streamer(Reader):
    """Attends to history while it arrives from the host.

    Full cohorts go first and the remaining chunks go one at a time, so that no padding is ever transferred.
    """

    def pipelines(self) -> list[Pipeline]:
        size, total = min(COHORT, len(self.rows.counts)), self.chunks.per_row.sum(dtype=jnp.int32)
        shared = self.backend, self.history, self.chunks, self.rows
        cohorts, left = jnp.divmod(total, size)
        whole = Pipeline(*shared, jnp.int32(0), cohorts, size)
        return [whole] if size == 1 else [whole, Pipeline(*shared, total - left, left, 1)]

    def start(self) -> Progress:
        buffers, fetched = [], jnp.zeros_like(self.rows.counts)
        for pipeline in self.pipelines():
            buffer, fetched = pipeline.start(fetched)
            buffers.append(buffer)
        return Progress(buffers, fetched)

    def attend(self, progress: Progress, layer: int, q: Heads, so_far: Partial) -> tuple[Progress, Partial]:
        buffers, fetched, is_last = [], progress.halves_fetched, layer == self.history.layers - 1
        for pipeline, buffer in zip(self.pipelines(), progress.buffers, strict=True):
            (buffer, fetched), so_far = pipeline.attend(Progress(buffer, fetched), layer, q, so_far, is_last)
            buffers.append(buffer)
        return Progress(buffers, fetched), so_far


@pytree
class Restorer(Reader):
    """Copies a layer's whole history to the device before attending, which is the SpecStream paper's baseline.

    It needs device memory for all of that history.
    """

    def start(self) -> Progress:
        most = min(len(self.chunks.slots), self.history.slots)
        return Progress(self.history.buffer(2 * most), jnp.zeros_like(self.rows.counts))

    @jax.jit
    def attend(self, progress: Progress, layer: int, q: Heads, so_far: Partial) -> tuple[Progress, Partial]:
        chunks, pages = self.chunks, self.history.half_pages
        firsts = 2 * pages * (chunks.per_row.cumsum() - chunks.per_row)

        def restore(at: Int[Array, ""], progress: Progress) -> Progress:
            row, halves = (
                chunks.rows[at],
                [self.history.fetch(layer, chunks.slots[at], half) for half in (0, 1)],
            )
            first = firsts[row] + 2 * pages * chunks.indices[at]
            put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
            pool = jax.tree.map(put, progress.buffers, joined(halves))
            return Progress(pool, progress.halves_fetched.at[row].add(len(halves)))

        progress = lax.fori_loop(0, chunks.per_row.sum(), restore, progress)
        table = firsts[:, None] + jnp.arange(2 * pages * (len(chunks.slots) // len(firsts)))[None]
        return progress, self.add(so_far, q, progress.buffers, table, 2 * chunks.per_row)
