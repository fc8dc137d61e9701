"""Times plain decoding and prefill, a pass over int4 weights, and a pass of several tokens."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from scripts.common.decoding import Decoding
from scripts.common.smollm2 import LARGE, MEDIUM
from scripts.common.timing import interleave, seconds
from scripts.llama_cpp.figures import Figure, against_best, paired
from scripts.llama_cpp.programs import ATTENTION_FLAGS, LlamaCpp, Speeds
from specjax.engine.source import Source
from specjax.evaluation.trials import TimedEngine

PREFILL = jax.jit(specjax.prefill, static_argnames="max_tokens")


def ready(model: str | Source, **settings: Any) -> TimedEngine:
    engine = TimedEngine(model, **settings)
    engine.get_ready()
    return engine


def time_both(
    engine: TimedEngine, llama: Callable[[str, int, int], Speeds], prompt: int, output: int, pairs: int
) -> Callable[[str, str], Figure]:
    """Runs requests of these lengths, and returns a function that makes a figure from one of their phases."""
    # The tokens are arbitrary, as in llama.cpp's benchmarks, since plain decoding costs the same for any text.
    ids = np.random.default_rng(0).integers(100, 40000, prompt or 1).tolist()

    def ours(_: int) -> Speeds:
        trial = engine.trial([specjax.Request(prompt_token_ids=ids, max_tokens=output + 1, ignore_eos=True)])
        return Speeds(trial.prefill_tokens_per_second, trial.decode_tokens_per_second)

    off, on = ({flags: lambda _, flags=flags: llama(flags, prompt, output)} for flags in ATTENTION_FLAGS)
    turns = interleave({**off, "ours": ours, **on}, range(pairs))  # In the middle, ours is next to both.

    def figure(measure: str, phase: str) -> Figure:
        speeds = {name: [getattr(each, phase) for each in runs] for name, runs in turns.items()}
        return against_best(measure, speeds.pop("ours"), speeds)

    return figure


def short_context(llama: LlamaCpp, pairs: int) -> Iterator[Figure]:
    engine, theirs = ready(MEDIUM, method="plain"), functools.partial(llama.short, MEDIUM)
    yield time_both(engine, theirs, 0, 64, pairs)("360M decode", "decode")
    yield time_both(engine, theirs, 256, 0, pairs)("360M prefill of 256", "prefill")


def large_model(llama: LlamaCpp, pairs: int, output: int = 32) -> Iterator[Figure]:
    """Times 1.7B in 16 bits and in 4. The int4 pass is the one that drafts, run here as if it were a target."""
    engine = ready(LARGE, method="plain")
    yield time_both(engine, functools.partial(llama.short, LARGE), 0, output, pairs)("1.7B decode", "decode")

    def ours(model: specjax.Model, _: int) -> float:
        decoder, params, endless = specjax.Decoder(), specjax.Params(model), specjax.Sampling(ignore_eos=True)
        state = PREFILL(decoder, params, jnp.array([[100]]), sampling=endless, max_tokens=output + 1)
        return Decoding(decoder, params, state).compile().run_until(output).tokens_per_second

    def theirs(flags: str, _: int) -> float:
        return llama.short(LARGE, flags, 0, output, "Q4_0").decode

    off, on = ({flags: functools.partial(theirs, flags)} for flags in ATTENTION_FLAGS)
    models = {"int4": specjax.with_draft_weights(engine.target).for_drafts(), "whole": engine.target}
    own = {name: functools.partial(ours, model) for name, model in models.items()}
    speeds = interleave({**off, **own, **on}, range(pairs))
    int4, whole = speeds.pop("int4"), speeds.pop("whole")
    yield paired("1.7B int4 passes, over our 16-bit ones", int4, whole, "tok/s")
    yield against_best("1.7B int4 passes, over Q4_0's", int4, speeds)


def long_context(llama: LlamaCpp, pairs: int) -> Iterator[Figure]:
    figure = time_both(ready(MEDIUM, method="plain"), functools.partial(llama.batched, MEDIUM), 4096, 96, pairs)
    yield figure("360M prefill of 4096", "prefill")
    yield figure("360M decode at depth 4096", "decode")


def pass_cost(pairs: int) -> Iterator[Figure]:
    decoder, params = specjax.Decoder(), specjax.Params(specjax.load_model(MEDIUM))
    endless = specjax.Sampling(ignore_eos=True)
    states = [PREFILL(decoder, params, jnp.arange(100, 132)[None], sampling=endless, max_tokens=2048)]
    verify = jax.jit(specjax.verify, donate_argnames="state")

    def milliseconds(width: int, _: int) -> float:
        proposal = specjax.Proposal(jnp.full((1, width - 1), 100), jnp.array([width - 1]))
        run = functools.partial(verify, decoder, params, states.pop(), proposal)
        return 1e3 * seconds(lambda: states.append(jax.block_until_ready(run())[0]))

    sides = {width: functools.partial(milliseconds, width) for width in (1, 4)}
    times = interleave(sides, range(1 + pairs), warm_up=1)
    yield paired("360M 4-token pass over 1-token pass", times[4], times[1], "ms")
