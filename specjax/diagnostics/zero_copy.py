"""Tries attention that reads pinned host memory in place. It must agree with staged reads, and be no slower.

A bad read spoils the CUDA context, so the trial runs in a process of its own: this module's.
"""

import functools
import sys
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax.diagnostics.kernels import (
    SCORING,
    TOKEN_BYTES,
    TOLERANCE,
    in_int8,
    one_request,
    random_pools,
    relative_error,
    seconds_per_call,
)
from specjax.kv.history import Chunks, Halves, History, seal
from specjax.kv.readers import Reading, Streamer, ZeroCopy
from specjax.kv.top_blocks import Offers, slots_of, tokens_of
from specjax.models.load import parse_backend
from specjax.utils.cards import Card
from specjax.utils.verdicts import ZERO_COPY
from specjax_kernels import PAGE_SIZE, Backend, Pool, Rows
from specjax_kernels.pages import dequantize, take_slots

CONTEXT, CHUNK, LAYERS, WIDTH = 32768, 2048, 4, 8  # Half a GiB, which no cache holds.


class Outcome(NamedTuple):
    error: float  # the largest, relative to the result's size
    in_place: float  # gigabytes a second
    staged: float

    @property
    def fault(self) -> str | None:
        if not self.error < TOLERANCE:  # NaN fails.
            return f"a wrong result, with an error of {self.error:.0e}"
        return f"slower, at {self.speeds}" if self.in_place < self.staged else None

    @property
    def speeds(self) -> str:
        return f"{self.in_place:.1f} GB/s against {self.staged:.1f} staged"


def try_zero_copy(card: Card, environment: Mapping[str, str]) -> str:
    return ZERO_COPY.run(__name__, card, environment)


def every_chunk(history: History) -> tuple[Array, Array]:
    """Returns the slots and the count of chunks of one request that fills the history, last slot first."""
    return jnp.arange(history.slots)[None, ::-1], jnp.full(1, history.slots)


@jax.jit(static_argnames="chunk")
def sealed(pools: list[Pool], rows: Rows, chunk: int) -> History:
    """Writes a request's KV to the host as decoding does."""
    pages = chunk // (2 * PAGE_SIZE)
    empty = jax.tree.map(
        lambda leaf: jnp.zeros((len(pools) * len(leaf) // pages, pages, *leaf.shape[1:]), leaf.dtype), pools[0]
    )
    history = History(jax.device_put(empty, jax.memory.Space.Host), len(pools))
    slots, count = every_chunk(history)
    return seal(history, pools, rows.table, Chunks.between(slots, 0 * count, count))


@jax.jit(static_argnames=("kind", "backend", "scores"))
def read(
    kind: type[Streamer | ZeroCopy], backend: Backend, history: History, q: Array, rows: Rows, scores: bool
) -> tuple[Float[Array, "layers tokens heads dim"], Offers | None]:
    """Returns every layer's attention, and what the last one offers to the top blocks."""
    halves = Halves.of(history, *every_chunk(history))
    reader, outs = kind(backend, history, halves, rows), []
    progress, offers = reader.start(), Offers.allocate(history, halves, SCORING.block) if scores else None
    for layer in range(history.layers):
        progress, (running, offers) = reader.attend(progress, layer, q, Reading(backend.no_keys(q, 1), offers))
        outs.append(running.attended.out)
        q += 1e-3 * outs[-1]  # As in a model, a layer waits for the one before it.
    return jnp.stack(outs), offers


@jax.jit
def offered(pool: Pool, rows: Rows, offers: Offers) -> Float[Array, "halves kv_heads tokens key_and_value"]:
    """Reads the blocks that were picked from the device's own copy."""
    halves, _, blocks = offers.scores.shape
    tokens = tokens_of(offers.picks + blocks * jnp.arange(halves)[:, None, None], offers.block)
    return dequantize(take_slots(pool, slots_of(pool, rows.table[0, tokens // PAGE_SIZE], tokens % PAGE_SIZE)))


def compare(backend: Backend, context: int = CONTEXT, chunk: int = CHUNK, layers: int = LAYERS) -> Outcome:
    """Times bfloat16 KV, and checks it and int8 KV, the latter with scores and the blocks that they pick."""
    (q, rows), (first,) = one_request(context, WIDTH), random_pools(backend, context, 1)
    pools = [Pool(jnp.roll(first.pages, layer, axis=-1)) for layer in range(layers)]
    history = sealed(pools, rows, chunk)
    calls = [functools.partial(read, kind, backend, history, q, rows, False) for kind in (ZeroCopy, Streamer)]
    errors = [relative_error(*(call()[0] for call in calls))]
    speeds = [context * layers * TOKEN_BYTES / seconds_per_call(call, 4) / 1e9 for call in calls]

    rounded = in_int8(first)
    history = sealed([rounded], rows, chunk)
    out, offers = read(ZeroCopy, backend, history, q, rows, True)
    errors.append(relative_error(out, read(Streamer, backend, history, q, rows, False)[0]))
    errors.append(relative_error(dequantize(offers.blocks), offered(rounded, rows, offers)))
    return Outcome(float(np.max(errors)), *speeds)


if __name__ == "__main__":
    if jax.default_backend() != "gpu":
        sys.exit(f"JAX is running on a {jax.default_backend()}")
    outcome = compare(parse_backend("gpu"))
    print(outcome.speeds)
    sys.exit(outcome.fault)
