"""Times our attention kernel beside cuDNN's and XLA's, and with int8 KV or scores."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from scripts.accelerators.sizes import Sizes
from scripts.common.timing import interleave
from specjax.diagnostics import kernels
from specjax_kernels import Backend, from_stored

TURNS = 7


def time_attention(backend: Backend, sizes: Sizes) -> Iterator[dict[str, Any]]:
    """The others get the easier problem: contiguous keys and values, and no mask."""

    def attend(*given: Any) -> jax.Array:
        return backend.attend(*given).out

    def attend_and_score(*given: Any) -> jax.Array:
        out, _, scores = backend.attend(*given, scores=kernels.SCORING)
        assert scores is not None
        return out + scores.max()  # XLA would drop a result that nothing uses.

    others = ("cudnn", "xla") if backend.name == "gpu" else ("xla",)
    for context in sizes.contexts:
        size = context * kernels.TOKEN_BYTES
        pools = kernels.random_pools(backend, context, min(32, sizes.rotated_bytes // size))
        flat = (from_stored(pool.pages).swapaxes(1, 2).reshape(context, kernels.KV_HEADS, -1) for pool in pools)
        contiguous = [jnp.split(tokens, 2, axis=-1) for tokens in flat]
        rounded = [kernels.in_int8(pool) for pool in pools]
        for width in sizes.widths:
            q, rows = kernels.one_request(context, width)
            calls = {
                "specjax": kernels.chained(attend, q, pools, rows),
                "int8": kernels.chained(attend, q, rounded, rows),
                "with_scores": kernels.chained(attend_and_score, q, pools, rows),
            }
            calls |= {name: kernels.chained(functools.partial(dense, name), q, contiguous) for name in others}
            turns = interleave({name: timer(call) for name, call in calls.items()}, range(TURNS))
            times = {name: statistics.median(each) / len(pools) for name, each in turns.items()}
            yield {
                "context": context,
                "queries": width,
                **{f"{name}_microseconds": 1e6 * seconds for name, seconds in times.items()},
                "gigabytes_per_second": size / times["specjax"] / 1e9,
            }


def timer(call: Callable[[], Any]) -> Callable[[int], float]:
    return lambda turn: kernels.seconds_per_call(call, repeats=1)


def dense(implementation: Any, q: jax.Array, keys_and_values: list[jax.Array]) -> jax.Array:
    return jax.nn.dot_product_attention(q.astype(jnp.bfloat16), *keys_and_values, implementation=implementation)
