"""Three ways to attend to history in host memory: while it arrives, after all of it has, or where it lies.

All read each row's keys in order, so that a backend can sum them just as it would in one call.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kv.history import Halves, History
from specjax.kv.top_blocks import Offers, slots_of
from specjax.models.transformer import Heads
from specjax.utils.structs import pytree, static
from specjax_kernels import Backend, Pool, Rows, Running, Scoring, zero_copy
from specjax_kernels.pages import take_slots

COHORT = 8  # the most half chunks in one transfer and one launch of the kernel


class Progress(NamedTuple):
    """What a reader carries from layer to layer."""

    buffers: Any
    halves_fetched: Int[Array, " batch"] | Float[Array, " batch"]


class Reading(NamedTuple):
    """What one layer has made of the history so far."""

    running: Running
    offers: Offers | None  # if the pass refreshes the top blocks


@pytree
class Reader:
    backend: Backend = static()
    history: History
    halves: Halves
    rows: Rows  # the rows of the pass, which say where its queries are

    def fetch_one(self, layer: Int[Array, ""] | int, at: Int[Array, ""]) -> Pool:
        return self.history.fetch(layer, self.halves.slots[at], self.halves.indices[at] % 2)

    def take(self, pool: Pool, slots: Int[Array, "size kv_heads tokens"]) -> Pool:
        return take_slots(pool, slots)

    def consume(
        self,
        so_far: Reading,
        q: Heads,
        pool: Pool,
        first: Int[Array, ""],
        at: Int[Array, " size"] | None = None,
    ) -> Reading:
        """Attends to the half chunks from `first` on. They fill `pool` in order, or lie `at` these places.

        No causal mask is needed, since all of the history precedes every query.
        """
        order, pages = self.halves.order, self.history.half_pages
        at = jnp.arange(pool.num_pages // pages) if at is None else at
        size, before = len(at), self.halves.before(first)
        own = before[:, None] + jnp.arange(min(size, order.shape[1]))[None]
        places = jnp.take(at, jnp.take_along_axis(order, own, 1, mode="clip") - first, mode="clip")
        table = lax.collapse(places[..., None] * pages + jnp.arange(pages)[None, None], 1)
        lengths = (self.halves.before(first + size) - before) * (pages * pool.page_size)
        counts = jnp.where(lengths > 0, self.rows.counts, 0)
        rows = replace(self.rows, table=table, lengths=lengths, starts=lengths, counts=counts)
        if (offers := so_far.offers) is None:
            return Reading(self.backend.attend_next(so_far.running, q, pool, rows)[0], None)
        running, scores = self.backend.attend_next(
            so_far.running, q, pool, rows, Scoring(jnp.sum, offers.block)
        )
        assert scores is not None

        def read(tokens: Int[Array, "size kv_heads tokens"]) -> Pool:
            entries, within = jnp.divmod(tokens, pool.page_size)
            return self.take(pool, slots_of(pool, at[:, None, None] * pages + entries, within))

        queries = counts * (q.shape[1] // pool.kv_heads)
        return Reading(running, offers.take(self.backend, self.halves, first, size, read, scores, queries))


@pytree
class Pipeline(Reader):
    """Streams `steps` pairs of cohorts (groups) of `size` half chunks, from half chunk `first` on.

    One buffer fills while the other is read.
    """

    first: Int[Array, ""]
    steps: Int[Array, ""]
    size: int = static()

    def cohort(self, step: Int[Array, ""], second: bool) -> Int[Array, ""]:
        return self.first + (2 * step + int(second)) * self.size

    def fetch(self, layer: Int[Array, ""] | int, first: Int[Array, ""], fetched: Array) -> Progress:
        pool = joined([self.fetch_one(layer, first + at) for at in range(self.size)])
        return Progress(pool, fetched + self.halves.before(first + self.size) - self.halves.before(first))

    def start(self, fetched: Array) -> Progress:
        idle = Progress(self.history.buffer(self.size), fetched)
        return lax.fori_loop(
            0, self.steps.clip(max=1), lambda step, _: self.fetch(0, self.cohort(step, False), fetched), idle
        )

    @jax.jit(static_argnames="is_last")
    def attend(
        self, ready: Progress, layer: Int[Array, ""], q: Heads, so_far: Reading, is_last: bool
    ) -> tuple[Progress, Reading]:
        """Attends to this pipeline's history in one layer, and prefetches for the next layer.

        `ready` holds this layer's first cohort, and the returned `Progress` holds the next layer's.
        """

        def one_pair(
            step: Array, carry: tuple[Progress, Reading], more: bool = True
        ) -> tuple[Progress, Reading]:
            front, so_far = carry
            back = self.fetch(layer, self.cohort(step, True), front.halves_fetched)
            so_far = self.consume(so_far, q, front.buffers, self.cohort(step, False))
            back, so_far, step = halfway(back, so_far, step)
            wraps, following = jnp.divmod(step + 1, self.steps)
            front = (
                self.fetch(layer + wraps, self.cohort(following, False), back.halves_fetched) if more else back
            )
            return front, self.consume(so_far, q, back.buffers, self.cohort(step, True))

        if not is_last:
            return lax.fori_loop(0, self.steps, one_pair, (ready, so_far))
        # The very last pair has nothing to prefetch.
        final = (self.steps - 1).clip(0)
        carry = lax.fori_loop(0, final, one_pair, (ready, so_far))
        return lax.fori_loop(final, self.steps, functools.partial(one_pair, more=False), carry)


def joined(pools: list[Pool]) -> Pool:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *pools)


def halfway(back: Progress, so_far: Reading, step: Int[Array, ""]) -> tuple[Progress, Reading, Int[Array, ""]]:
    """Makes the next fetch wait until the buffer that it fills has been read, and the other has arrived.

    XLA would otherwise overlap one kernel with nothing, or fetch into a third buffer and copy. On a CPU it
    ignores barriers, so there the step takes a zero that it cannot know beforehand.
    """

    def unknown_zero() -> Int[Array, ""]:
        never = jnp.isposinf(so_far.running.attended.logsumexp[0, 0])
        return never.astype(jnp.int32)

    return lax.platform_dependent(
        cpu=lambda: (back, so_far, step + unknown_zero()),
        default=lambda: lax.optimization_barrier((back, so_far, step)),
    )


@pytree
class Streamer(Reader):
    """Attends to history while it arrives from the host.

    Full cohorts go first and the rest goes a half chunk at a time, so that no padding is ever transferred.
    """

    def pipelines(self) -> list[Pipeline]:
        size, total = min(COHORT, len(self.rows.counts), self.history.slots), self.halves.total
        shared = self.backend, self.history, self.halves, self.rows
        pairs, left = jnp.divmod(total // 2, size)
        whole = Pipeline(*shared, jnp.int32(0), pairs, size)
        return [whole] if size == 1 else [whole, Pipeline(*shared, total - 2 * left, left, 1)]

    def start(self) -> Progress:
        buffers, fetched = [], jnp.zeros_like(self.rows.counts)
        for pipeline in self.pipelines():
            buffer, fetched = pipeline.start(fetched)
            buffers.append(buffer)
        return Progress(buffers, fetched)

    def attend(self, progress: Progress, layer: int, q: Heads, so_far: Reading) -> tuple[Progress, Reading]:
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
        return Progress(self.history.buffer(self.halves.most), jnp.zeros_like(self.rows.counts))

    @jax.jit
    def attend(self, progress: Progress, layer: int, q: Heads, so_far: Reading) -> tuple[Progress, Reading]:
        def restore(at: Int[Array, ""], progress: Progress) -> Progress:
            first = at * self.history.half_pages
            put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
            pool = jax.tree.map(put, progress.buffers, self.fetch_one(layer, at))
            return Progress(pool, progress.halves_fetched.at[self.halves.rows[at]].add(1))

        progress = lax.fori_loop(0, self.halves.total, restore, progress)
        return progress, self.consume(so_far, q, progress.buffers, jnp.int32(0))


@pytree
class ZeroCopy(Reader):
    """Has the kernel read a layer's whole history from the host, in one launch and with no buffer."""

    def suits(self, heads: int, scoring: Scoring | None, tokens: int) -> bool:
        """Whether a pass of this many tokens and query heads would read each key only once."""
        pool = jax.eval_shape(lambda history: history.pool, self.history)
        q: Any = jax.ShapeDtypeStruct((tokens, heads, pool.head_dim), jnp.float32)
        return zero_copy.reads_once(self.backend, q, pool, self.rows, scoring)

    def start(self) -> Progress:
        return Progress(None, jnp.zeros(self.rows.batch, jnp.float32))

    def take(self, pool: Pool, slots: Int[Array, "size kv_heads tokens"]) -> Pool:
        return zero_copy.take_slots(self.backend, pool, slots)

    @jax.jit
    def attend(self, progress: Progress, layer: int, q: Heads, so_far: Reading) -> tuple[Progress, Reading]:
        halves, listed = self.halves, jnp.arange(self.halves.most)
        at = self.history.index(layer, halves.slots[listed]) + halves.indices[listed] % 2
        pool = zero_copy.as_operand(self.backend, self.history.pool)
        read = self.consume(so_far, q, pool, jnp.int32(0), jnp.where(listed < halves.total, at, -1))
        # The blocks on offer are known only once they have been scored, so they cross a second time.
        crossings = 1 if so_far.offers is None else 1 + so_far.offers.share
        fetched = crossings * halves.before(halves.total).astype(jnp.float32)
        return Progress(None, progress.halves_fetched + fetched), read
