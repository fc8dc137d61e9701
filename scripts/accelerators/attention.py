"""Times our attention kernel beside cuDNN's, XLA's and PyTorch's, and with int8 KV or scores."""

import functools
import importlib.util
import json
import operator
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from scripts.accelerators import torch_attention
from scripts.accelerators.jobs import Job, Row, failure, unprepared
from scripts.accelerators.sizes import Sizes
from scripts.common.timing import interleave
from specjax.diagnostics import kernels
from specjax_kernels import Backend, from_stored

TURNS = 7
TORCH_SECONDS = 90


def attention_job(context: int, width: int, sizes: Sizes, backend: Backend) -> Job:
    measure = functools.partial(time_attention, context, width, sizes, backend)
    return unprepared("attention", {"context": context, "queries": width}, measure, seconds=5)


def time_attention(context: int, width: int, sizes: Sizes, backend: Backend) -> Row:
    """The others get the easier problem: contiguous keys and values, and no mask."""

    def attend(*given: Any) -> jax.Array:
        return backend.attend(*given).out

    def attend_and_score(*given: Any) -> jax.Array:
        out, _, scores = backend.attend(*given, scores=kernels.SCORING)
        assert scores is not None
        return out + scores.max()  # XLA would drop a result that nothing uses.

    others = ("cudnn", "xla") if backend.name == "gpu" else ("xla",)
    size, (q, rows) = context * kernels.TOKEN_BYTES, kernels.one_request(context, width)
    pools = kernels.random_pools(backend, context, min(32, sizes.rotated_bytes // size))
    flat = (from_stored(pool.pages).swapaxes(1, 2).reshape(context, kernels.KV_HEADS, -1) for pool in pools)
    contiguous = [jnp.split(tokens, 2, axis=-1) for tokens in flat]
    calls = {
        "specjax": kernels.chained(attend, q, pools, rows),
        "int8": kernels.chained(attend, q, [kernels.in_int8(pool) for pool in pools], rows),
        "with_scores": kernels.chained(attend_and_score, q, pools, rows),
    }
    calls |= {name: kernels.chained(functools.partial(dense, name), q, contiguous) for name in others}
    times = microseconds(calls, len(pools))
    return times | {"gigabytes_per_second": size / times["specjax_microseconds"] / 1e3}


def microseconds(calls: Mapping[str, Callable[[], Any]], layers: int) -> Row:
    """Returns each call's median time for one of its layers."""

    def timer(call: Callable[[], Any]) -> Callable[[int], float]:
        return lambda turn: kernels.seconds_per_call(call, repeats=1)

    with ThreadPoolExecutor() as pool:  # They compile side by side.
        jax.block_until_ready(list(pool.map(operator.call, calls.values())))
    turns = interleave({name: timer(call) for name, call in calls.items()}, range(TURNS))
    return {f"{name}_microseconds": 1e6 * statistics.median(each) / layers for name, each in turns.items()}


def dense(implementation: Any, q: jax.Array, keys_and_values: list[jax.Array]) -> jax.Array:
    return jax.nn.dot_product_attention(q.astype(jnp.bfloat16), *keys_and_values, implementation=implementation)


def time_torch(sizes: Sizes, device: str) -> Row:
    """Call it before JAX starts. The other process gives all its memory back when it ends."""
    if importlib.util.find_spec("torch") is None:
        return {"missing": "PyTorch is not installed"}
    shapes = {"heads": kernels.HEADS, "kv_heads": kernels.KV_HEADS, "dim": kernels.HEAD_DIM}
    cases = {"contexts": sizes.contexts, "widths": sizes.widths, "rotated_bytes": sizes.rotated_bytes}
    command = [sys.executable, "-P", torch_attention.__file__, json.dumps({"device": device} | shapes | cases)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=TORCH_SECONDS)
        return dict(json.loads(done.stdout.strip().rpartition("\n")[2]))
    except subprocess.CalledProcessError as error:
        return {"error": f"status {error.returncode}: {error.stderr[-2000:]}"}
    except (subprocess.TimeoutExpired, ValueError) as error:
        return failure(error)
