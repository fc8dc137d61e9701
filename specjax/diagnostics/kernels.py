"""Checks and times the kernels on this machine's device."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax_kernels import INT4, PAGE_SIZE, Backend, Pool, Prequantized, Quantized, Rows, Scoring
from specjax_kernels.pages import from_stored, quantize, to_stored

HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128  # as in Qwen3-8B and Llama-3.1-8B
TOKEN_BYTES = KV_HEADS * 2 * HEAD_DIM * 2
INT8_TOKEN_BYTES = KV_HEADS * 2 * (HEAD_DIM + 4)
SCORING = Scoring(jnp.sum, 8)  # as SparseSpec-L's drafter asks for
TOLERANCE = 0.02  # of the result's size; rounding activations to bfloat16 accounts for a quarter of it
BFLOAT16 = jnp.dtype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True)
class Check:
    kernel: str
    error: float  # against the XLA reference, relative to the result's size
    gigabytes_per_second: float

    @property
    def passed(self) -> bool:
        return self.error < TOLERANCE  # NaN fails.


def seconds_per_call(call: Callable[[], Any], calls: int | None = None, repeats: int = 5) -> float:
    """Returns the median time after a warm-up. Several calls are queued at once, to hide their dispatch."""
    # Starting and awaiting an accelerator can take as long as a whole call.
    queued = calls or (4 if jax.default_backend() == "cpu" else 32)

    def batch() -> float:
        start = time.perf_counter()
        jax.block_until_ready([call() for _ in range(queued)][-1])
        return (time.perf_counter() - start) / queued

    jax.block_until_ready(call())
    return statistics.median(batch() for _ in range(repeats))


def chained(
    kernel: Callable[..., Array], x: Array, buffers: Sequence[Any], *shared: Any
) -> Callable[[], Array]:
    """Calls `kernel(x, buffer, *shared)` on each buffer in turn, as layers do, so that no cache holds them."""

    @jax.jit
    def run(x: Array, buffers: Sequence[Any], *shared: Any) -> Array:
        once = jax.jit(kernel)
        for buffer in buffers:
            out = once(x, buffer, *shared)
            x += 1e-3 * (out if out.shape == x.shape else out.sum()).astype(x.dtype)
        return x

    return functools.partial(run, x, buffers, *shared)


def copy_bandwidth(size: int) -> float:
    """Measures how many gigabytes a second a plain pass over an array reads and writes."""
    increment, held = jax.jit(lambda x: x + 1, donate_argnums=0), [jnp.arange(size // 4, dtype=jnp.int32)]

    def call() -> Array:
        held[0] = increment(held[0])
        return held[0]

    return 2 * size / seconds_per_call(call) / 1e9


def random_pools(backend: Backend, context: int, count: int) -> list[Pool]:
    shape = (context // PAGE_SIZE, KV_HEADS, PAGE_SIZE, 2 * HEAD_DIM)
    first = to_stored(jax.random.normal(jax.random.key(0), shape), backend.pool_dtype(BFLOAT16))
    return [Pool(jnp.roll(first, index, axis=0)) for index in range(count)]


@jax.jit
def in_int8(pool: Pool) -> Pool:
    return Pool(*quantize(from_stored(pool.pages)))


def one_request(context: int, width: int) -> tuple[Array, Rows]:
    """Makes the last `width` queries of one request, whose context lies on shuffled pages."""
    table = np.random.default_rng(0).permutation(context // PAGE_SIZE)[None]
    lengths, starts, counts = jnp.array([[context], [context - width], [width]], jnp.int32)
    rows = Rows(jnp.array(table, jnp.int32), lengths, starts, counts, width)
    return jax.random.normal(jax.random.key(1), (width, HEADS, HEAD_DIM)), rows


def relative_error(actual: Array, expected: Array) -> float:
    return float(jnp.linalg.norm((actual - expected).ravel()) / jnp.linalg.norm(expected.ravel()))


def check_selection(backend: Backend, context: int, layers: int) -> Check:
    """Selects a tenth of each layer's and head's blocks, by scores with ties. Any order of them is right."""
    blocks = SCORING.blocks(context)
    scores = np.random.default_rng(0).integers(0, blocks, (layers * KV_HEADS, blocks)).astype(np.float32)
    given = jax.device_put((scores, np.full(1, blocks, np.int32), np.full(1, blocks // 10, np.int32)))
    ours, theirs = (
        functools.partial(jax.jit(each.top_positions, static_argnums=3), *given, blocks // 10)
        for each in (backend, Backend())
    )
    error = float((np.sort(ours()) != np.sort(theirs())).any(1).mean())
    return Check("top positions", error, scores.nbytes / seconds_per_call(ours) / 1e9)


def check_kernels(backend: Backend, context: int, layers: int) -> Iterator[Check]:
    """Checks and times each kernel at batch 1. Its bandwidth counts only the bytes that it has to read."""
    pools, reference = random_pools(backend, context, layers), Backend()

    def check(
        name: str,
        kernel: Callable[..., Array],
        size: int,
        x: Array,
        buffers: Any,
        *shared: Any,
        unpacked: Any = None,
    ) -> Check:
        ours, theirs = (functools.partial(kernel, each) for each in (backend, reference))
        plain = buffers[0] if unpacked is None else unpacked
        error = relative_error(jax.jit(ours)(x, buffers[0], *shared), jax.jit(theirs)(x, plain, *shared))
        return Check(
            name, error, size * len(buffers) / seconds_per_call(chained(ours, x, buffers, *shared)) / 1e9
        )

    size = context * TOKEN_BYTES
    for width in (1, 8):
        q, rows = one_request(context, width)
        yield check(f"attention, width {width}", lambda b, *given: b.attend(*given).out, size, q, pools, rows)

    every = np.tile(np.arange(context, dtype=np.int32), (1, KV_HEADS, 1))
    selected = jnp.asarray(np.sort(np.random.default_rng(0).permuted(every, axis=2)[..., : context // 8]))
    yield check(
        "selected tokens",
        lambda b, q, pool, rows, selected: b.attend(q, pool, rows, selected=selected).out,
        size // 8,
        q,
        pools,
        rows,
        selected,
    )
    logsumexp = jax.jit(reference.attend)(q, pools[0], rows).logsumexp
    yield check(
        "token scores",
        lambda b, *given: b.token_scores(*given, jnp.sum),
        size // 2,
        q,
        pools,
        rows,
        logsumexp,
    )
    yield check(
        "attention with scores", lambda b, *given: b.attend(*given, scores=SCORING).scores, size, q, pools, rows
    )
    yield check_selection(backend, context, layers)
    pools = [in_int8(pool) for pool in pools]
    yield check(
        "int8 attention", lambda b, *given: b.attend(*given).out, context * INT8_TOKEN_BYTES, q, pools, rows
    )

    del pools
    depth = 2048
    matrix = (
        np.random.default_rng(0)
        .standard_normal((min(size // depth // 2, 16384), depth), np.float32)
        .astype(BFLOAT16)
    )
    weights = [jax.device_put(backend.pack(matrix.copy())) for _ in range(layers)]
    x = jax.random.normal(jax.random.key(2), (4, depth))
    live = jnp.ones(4, jnp.bool_)
    yield check("matmul", lambda b, *given: b.matmul(*given), matrix.nbytes, x, weights, live, unpacked=matrix)

    # Each backend rounds for itself, so this checks the rounding too.
    rounded = jax.jit(lambda b, weight: b.quantize(weight, INT4), static_argnums=0)
    first = rounded(backend, weights[0])
    del weights
    yield check(
        "int4 matmul",
        lambda b, *given: b.for_drafts().matmul(*given),
        int(matrix.size * INT4.itemsize),
        x,
        [jax.tree.map(jnp.copy, first) for _ in range(layers)],
        live,
        unpacked=rounded(reference, matrix),
    )

    kind = Prequantized(8, dtype=np.dtype(BFLOAT16))
    scales = np.random.default_rng(1).uniform(0.5, 2, (len(matrix), depth // kind.group)).astype(np.float32)
    levels = matrix.astype(jnp.float8_e4m3fn).view(np.uint8)
    stored = Quantized(levels, scales, None, kind, *matrix.shape)  # type: ignore[arg-type]
    first = jax.device_put(backend.pack_quantized(stored))
    yield check(
        "FP8 matmul",
        lambda b, *given: b.matmul(*given),
        int(matrix.size * kind.itemsize),
        x,
        [jax.tree.map(jnp.copy, first) for _ in range(layers)],
        live,
        unpacked=stored,
    )
