"""Each measure times both sides in turn, several times, and reports the median of the paired ratios."""

import dataclasses
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from scripts.llama_cpp.peer import Peer
from specjax.engine.source import Source
from specjax.evaluation.trials import TimedEngine
from specjax.kv.sizes import bytes_per_token
from specjax.models.load import weight_bytes
from specjax.models.parallel import TensorParallel

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
ATTENTION_FLAGS = ("-fa off", "-fa on")


@dataclasses.dataclass(frozen=True)
class Figure:
    measure: str
    ours: float
    other: float
    unit: str
    ratio: float
    detail: str = ""

    HEADER = "| Measure | specjax | Compared with | Ratio | Detail |\n|---|---|---|---|---|"

    def __str__(self) -> str:
        sides = f"{self.ours:.4g} {self.unit} | {self.other:.4g} {self.unit}"
        return f"| {self.measure} | {sides} | {self.ratio:.2f} | {self.detail} |"


def paired(measure: str, ours: Sequence[float], other: Sequence[float], unit: str, detail: str = "") -> Figure:
    ratios = np.divide(ours, other)
    detail = f"{len(ratios)} pairs, {ratios.min():.2f} to {ratios.max():.2f}; {detail}".strip("; ")
    return Figure(measure, statistics.median(ours), statistics.median(other), unit, np.median(ratios), detail)


def against_best(measure: str, ours: Sequence[float], peer: dict[str, list[float]]) -> Figure:
    flags = max(peer, key=lambda flags: statistics.median(peer[flags]))
    return paired(measure, ours, peer[flags], "tok/s", flags)


def filler(prompt: int, output: int) -> list[specjax.Request]:
    """Arbitrary tokens, as llama.cpp's benchmarks use: plain decoding costs the same for any text."""
    ids = np.random.default_rng(0).integers(100, 40000, prompt).tolist()
    return [specjax.Request(prompt_token_ids=ids, max_tokens=output + 1, ignore_eos=True)]


def ready(model: str | Source, **settings: object) -> TimedEngine:
    engine = TimedEngine(model, **settings)  # type: ignore[arg-type]
    engine.get_ready()
    return engine


def short_context(peer: Peer, pairs: int) -> Iterator[Figure]:
    engine = ready(MEDIUM, method="plain")
    for measure, prompt, output in (("360M decode", 0, 64), ("360M prefill of 256", 256, 0)):
        ours: list[float] = []
        theirs: dict[str, list[float]] = {flags: [] for flags in ATTENTION_FLAGS}
        for _ in range(pairs):
            for index, flags in enumerate(theirs):
                theirs[flags].append(peer.short(MEDIUM, flags, prompt, output))
                if index == 0:  # Between the peer's two runs, so next to either.
                    trial = engine.trial(filler(prompt or 1, output))
                    ours.append(trial.decode_tokens_per_second if output else trial.prefill_tokens_per_second)
        yield against_best(measure, ours, theirs)


def long_context(peer: Peer, pairs: int) -> Iterator[Figure]:
    engine = ready(MEDIUM, method="plain")
    ours = []
    theirs: dict[str, list[tuple[float, float]]] = {flags: [] for flags in ATTENTION_FLAGS}
    for _ in range(pairs):
        for index, flags in enumerate(theirs):
            record = peer.batched(MEDIUM, flags, 4096, 96)
            theirs[flags].append((record["speed_pp"], record["speed_tg"]))
            if index == 0:
                trial = engine.trial(filler(4096, 96))
                ours.append((trial.prefill_tokens_per_second, trial.decode_tokens_per_second))
    for phase, measure in enumerate(("360M prefill of 4096", "360M decode at depth 4096")):
        by_flags = {flags: [run[phase] for run in runs] for flags, runs in theirs.items()}
        yield against_best(measure, [run[phase] for run in ours], by_flags)


def pass_cost(pairs: int) -> Iterator[Figure]:
    decoder, params = specjax.Decoder(), specjax.Params(specjax.load_model(MEDIUM))
    start = functools.partial(specjax.prefill, sampling=specjax.Sampling(ignore_eos=True), max_tokens=2048)
    state = jax.jit(start)(decoder, params, jnp.arange(100, 132)[None])
    verify = jax.jit(specjax.verify, donate_argnames="state")
    times: dict[int, list[float]] = {1: [], 4: []}
    for _ in range(pairs + 1):
        for width in times:
            proposal = specjax.Proposal(jnp.full((1, width - 1), 100), jnp.array([width - 1]))
            began = time.perf_counter()
            state, _ = jax.block_until_ready(verify(decoder, params, state, proposal))
            times[width].append(1e3 * (time.perf_counter() - began))
    yield paired("360M 4-token pass over 1-token pass", times[4][1:], times[1][1:], "ms")


def launch(model: str, cache: str) -> tuple[float, int]:
    """Seconds until `specjax generate` prints, and its peak resident bytes."""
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


def start_up(pairs: int) -> Iterator[Figure]:
    def against_limit(measure: str, ours: float, limit: float, unit: str) -> Figure:
        return Figure(measure, ours, limit, unit, ours / limit, "against the limit")

    def memory(model: str, peak: int) -> Figure:
        splits, dtype = (
            [TensorParallel(Source(name).config) for name in (model, SMALL)],
            jnp.dtype(jnp.bfloat16),
        )
        held = sum(weight_bytes(split, dtype) + 128 * bytes_per_token(split, dtype) for split in splits)
        return against_limit(
            f"{model.split('-')[1]} with 135M, peak memory", peak / 1e9, 1.25 * held / 1e9 + 1, "GB"
        )

    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (launch(MEDIUM, cache) for _ in range(1 + pairs))
        yield against_limit("360M with 135M, first token, empty caches", cold[0], 60, "s")
        yield against_limit(
            "360M with 135M, first token, warm", statistics.median(run[0] for run in warm), 10, "s"
        )
        yield memory(MEDIUM, max(run[1] for run in (cold, *warm)))
        yield memory(LARGE, launch(LARGE, cache)[1])
