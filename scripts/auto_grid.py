"""`auto` beside `plain` and fixed choices, on SmolLM2-360M, over batch sizes, contexts and drafters.

A prompt is prefilled once and cloned to every row, each of which starts its answer with another word. In a turn
all methods decode the same tokens from the same state. A figure is the median of the turns' ratios.
"""

import argparse
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from scripts.shapes import random_model
from scripts.sparse.bench import SUMMARY, Bench, source
from specjax import AutoLength, Decoder, FixedLength, ModelDrafter, NgramDrafter, OneOf, Params, State
from specjax.drafters.model import DraftCache
from specjax.engine.control import Controller
from specjax.engine.runner import burst
from specjax.engine.scheduler import BURST_SECONDS
from specjax.files import read_text
from specjax.generation import equal_shares
from specjax.prompts import empty_state
from specjax.settings import Settings

OPENINGS = "The In This A It He She They We One At Here There After When As"
ANSWER = 384  # tokens of room
WITH_MODEL = Decoder(OneOf((ModelDrafter(0.4, lazy=True),)), AutoLength())
DRAFTERS = "good", "useless", "absent"

run_burst = jax.jit(burst, donate_argnames="state")


@dataclasses.dataclass
class Racer:
    decoder: Decoder
    params: Params
    controller: Controller
    schedule: Any
    cache: DraftCache | None  # the draft model's

    def turn(self, start: State, tokens: int) -> tuple[State, float]:
        """Tokens a second, until every row has made so many. It uses up the target's KV in `start`."""
        light = jax.tree.map(jnp.copy, replace(start, kv=None))
        cache = self.cache and replace(self.cache, cached=jnp.minimum(self.cache.cached, start.cached))
        slot = cache if not isinstance(self.decoder.drafter, OneOf) else (None, cache)[: 1 + bool(cache)]
        state = jax.block_until_ready(replace(light, kv=start.kv, drafter=slot, schedule=self.schedule))
        made, rounds, began = np.zeros(len(state.tokens), np.int64), 1, time.perf_counter()
        while made.min() < tokens:
            before, most = time.perf_counter(), np.int32(min(rounds, tokens - made.min()))
            state, stacked = run_burst(self.decoder, self.params, state, most, self.controller.plan({}))
            stacked, seconds = jax.device_get(stacked), time.perf_counter() - before
            self.controller.record(
                [jax.tree.map(lambda all, i=i: all[i], stacked) for i in range(most)], seconds
            )
            made, rounds = made + stacked.emitted.sum(0), max(1, int(BURST_SECONDS * most / seconds))
        speed, self.schedule = made.sum() / (time.perf_counter() - began), state.schedule
        if cache:
            cache = state.drafter[1] if isinstance(state.drafter, tuple) else state.drafter
            self.cache = replace(cache, cached=jnp.minimum(cache.cached, state.cached))
        return state, speed


def cloned(one: State, params: Params, batch: int, context: int) -> State:
    """The prompt's pages, copied to each row of a state with room for `context` tokens."""
    decoder, (_, held) = Decoder(ModelDrafter()), one.tokens.shape
    capacity, placement = equal_shares(decoder, params, batch, context, 8)
    state = jax.jit(empty_state)(decoder, params, capacity)

    def rows(leaf: jax.Array) -> jax.Array:
        return leaf.repeat(batch, axis=0)

    def pages(pool: jax.Array) -> jax.Array:
        return jnp.tile(
            jnp.pad(pool, [(0, capacity.pages // batch - len(pool)), *[(0, 0)] * 3]), (batch, 1, 1, 1)
        )

    words = [source("360M").tokenizer.encode(word)[0] for word in OPENINGS.split()]
    tokens = rows(jnp.pad(one.tokens, ((0, 0), (0, context - held))))
    return replace(
        state,
        tokens=tokens.at[:, one.cached[0]].set(np.resize(words, batch)),
        **{name: rows(getattr(one, name)) for name in ("lengths", "prompt_lengths", "cached")},
        limits=rows(one.cached + ANSWER),
        horizons=rows(one.cached + ANSWER),
        sampling=jax.tree.map(rows, one.sampling),
        placement=jax.device_put(placement),
        kv=jax.tree.map(pages, one.kv),
        drafter=DraftCache(jax.tree.map(pages, one.drafter.kv), rows(one.cached)),
    )


def race(state: State, good: Params, useless: Params, turns: int, tokens: int) -> dict[str, np.ndarray]:
    """`plain` goes last, and leaves the state for the next turn. The first turn warms up, and is left out."""
    batch, alone = len(state.tokens), Params(good.target)
    fixed = {f"ngram {k}": (Decoder(NgramDrafter(), FixedLength(k)), alone) for k in (2, 4)}
    # A batch has less arithmetic to spare. `draft` is the method's default.
    k = 3 if batch == 1 else 1
    fixed[f"draft {k}"] = Decoder(ModelDrafter(), FixedLength(k)), good
    fixed["draft"] = Decoder(ModelDrafter(0.4), FixedLength(5)), good
    auto = (WITH_MODEL, good), (WITH_MODEL, useless), (Decoder(OneOf(), AutoLength()), alone)
    racers = {
        name: Racer(
            decoder,
            params,
            Controller(batch, decoder.max_drafts, None),
            decoder.controller and jax.tree.map(jnp.copy, decoder.controller.init(decoder, batch)),
            jax.tree.map(jnp.copy, state.drafter) if params.drafter else None,
        )
        for name, (decoder, params) in (
            fixed | dict(zip(DRAFTERS, auto, strict=True)) | {"plain": (Decoder(), alone)}
        ).items()
    }
    state, speeds = replace(state, drafter=None), {name: list[float]() for name in racers}
    for _ in range(1 + turns):
        for name, racer in racers.items():
            end, speed = racer.turn(state, tokens)
            state = end if name == "plain" else replace(state, kv=end.kv)
            speeds[name].append(speed)
    return {name: np.array(each[1:]) for name, each in speeds.items()}


def compared(speeds: dict[str, np.ndarray]) -> Iterator[str]:
    for drafter in DRAFTERS:
        # A useless drafter at a fixed length only adds to plain's time.
        choices = [
            name for name in speeds if name not in DRAFTERS and (drafter == "good" or "draft" not in name)
        ]
        best = min(choices, key=lambda name: np.median(speeds[drafter] / speeds[name]))
        plain, fixed = (np.median(speeds[drafter] / speeds[name]) for name in ("plain", best))
        yield f"{plain:.2f}, {fixed:.2f} of {best}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.auto_grid", description=__doc__)
    parser.add_argument("book", type=Path, help="a text file, whose passages are to be summarised")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--context", type=int, nargs="+", default=[128, 4096])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=16, help="for each row in a turn")
    arguments = parser.parse_args()

    bench, prefill = Bench("360M"), jax.jit(specjax.prefill, static_argnames="max_tokens")
    target, small = bench.params.target, source("135M")
    good = Params(target, small.load(Settings(), target.backend, int8=True))
    useless = Params(target, random_model(small.config, target.backend, int8=True))
    passages = bench.excerpts([read_text(arguments.book)], arguments.context)
    prompts, width = [bench.prompt(text, SUMMARY) for text in passages], max(arguments.context) + 128
    starts = [
        prefill(
            Decoder(ModelDrafter()),
            good,
            np.array([ids + [0] * (width - len(ids))]),
            np.array([len(ids)]),
            specjax.Sampling(ignore_eos=True),
            max_tokens=2,
        )
        for ids in prompts
    ]
    print(f"| Batch | Context | `plain`, tokens/s | {' | '.join(DRAFTERS)} |", flush=True)
    for batch in arguments.batch_size:
        for ids, one in zip(prompts, starts, strict=True):
            speeds = race(
                cloned(one, good, batch, width + ANSWER), good, useless, arguments.turns, arguments.tokens
            )
            cells = [batch, len(ids), f"{np.median(speeds['plain']):.1f}", *compared(speeds)]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
