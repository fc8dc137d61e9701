"""Measures how long `specjax generate` takes to print its first token, and how much memory it needs."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from scripts.common.smollm2 import LARGE, MEDIUM, SMALL
from scripts.llama_cpp.figures import Figure, paired
from specjax.engine.source import Source
from specjax.kv.sizes import bytes_per_token
from specjax.models.parallel import TensorParallel
from specjax.models.sizes import weight_bytes

COLD_LIMIT, WARM_LIMIT = 60, 10  # seconds


def launch(model: str, cache: str) -> tuple[float, int]:
    """Returns the seconds until `specjax generate` prints, and its peak resident bytes."""
    command = [sys.executable, "-m", "specjax", "generate", "Why is the sky blue?", "--max-tokens", "32"]
    command += ["--model", model, "--draft-model", SMALL, "--method", "draft"]
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"SPECJAX_CACHE": cache}
    ) as process:
        if process.stdout is None or not process.stdout.read(1):
            raise RuntimeError("specjax generate printed nothing")
        seconds = time.perf_counter() - began
        process.stdout.read()
        return seconds, os.wait4(process.pid, 0)[2].ru_maxrss * 1024


def against_limit(measure: str, ours: Sequence[float], limit: float, unit: str) -> Figure:
    return paired(measure, ours, [limit] * len(ours), unit, "against the limit")


def peak_memory(model: str, peak: int) -> Figure:
    """The limit is a quarter more than the weights and a short request's KV, and a gigabyte for the rest."""
    layouts, dtype = [TensorParallel(Source(name).config) for name in (model, SMALL)], jnp.dtype(jnp.bfloat16)
    held = sum(weight_bytes(each, dtype) + 128 * bytes_per_token(each, dtype) for each in layouts)
    measure = f"{model.split('-')[1]} with 135M, peak memory"
    return against_limit(measure, [peak / 1e9], 1.25 * held / 1e9 + 1, "GB")


def start_up(warm_starts: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        (cold, *warm), peaks = zip(*(launch(MEDIUM, cache) for _ in range(1 + warm_starts)), strict=True)
        yield against_limit("360M with 135M, first token, empty caches", [cold], COLD_LIMIT, "s")
        yield against_limit("360M with 135M, first token, warm", warm, WARM_LIMIT, "s")
        yield peak_memory(MEDIUM, max(peaks))
        yield peak_memory(LARGE, launch(LARGE, cache)[1])
