"""`auto` beside `plain` and fixed choices, on SmolLM2-360M, over batch sizes, contexts and drafters.

A prompt is prefilled once and cloned to every row, each of which starts its answer with another word. All
methods then decode the same answers, taking turns every few tokens. A figure is the median of the laps' ratios.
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
from specjax.core.generate import equal_shares
from specjax.core.prefill import empty_state
from specjax.core.tuner import Tuner
from specjax.drafters.model import DraftCache
from specjax.engine.runner import BURST_SECONDS, burst, unstacked
from specjax.engine.settings import Settings
from specjax.utils.files import read_text

OPENINGS = "The In This A It He She They We One At Here There After When As"
ANSWER = 384  # tokens of room
TURN, LAP = 4, 32  # tokens for each row, on average
WITH_MODEL = Decoder(OneOf((ModelDrafter(None, lazy=True),)), AutoLength())
DRAFTERS = "good", "useless", "absent"
CONTROL = "plain again"  # Its ratio would be 1 on a quiet machine.

run_burst = jax.jit(burst, donate_argnames="state")


@dataclasses.dataclass
class Pools:
    """All racers share them. A row's prompt is there once, and its answer once for each racer."""

    target: Any
    drafter: Any


class Racer:
    def __init__(self, decoder: Decoder, params: Params, state: State, pools: Pools) -> None:
        self.decoder, self.params, self.pools, batch = decoder, params, pools, len(state.tokens)
        schedule = decoder.controller and decoder.controller.init(decoder, batch)
        self.state, self.read = jax.tree.map(jnp.copy, (replace(state, schedule=schedule), state.cached))
        self.controller, self.rounds = Tuner(batch, decoder.max_drafts, None), 1
        self.made, self.seconds = 0, 0.0

    def run_to(self, tokens: int) -> None:
        """Until the rows have made so many on average."""
        batch, several = len(self.state.tokens), isinstance(self.decoder.drafter, OneOf)
        cache = DraftCache(self.pools.drafter, self.read) if self.params.drafter else None
        slot = (None, cache)[: 1 + bool(cache)] if several else cache
        state, began = replace(self.state, kv=self.pools.target, drafter=slot), time.perf_counter()
        while self.made < tokens * batch:
            before, most = time.perf_counter(), np.int32(min(self.rounds, tokens - self.made // batch))
            state, stacked = run_burst(self.decoder, self.params, state, most, self.controller.plan({}))
            infos, seconds = unstacked(stacked), time.perf_counter() - before
            self.controller.record(infos, seconds)
            self.made += sum(int(info.emitted.sum()) for info in infos)
            self.rounds = max(1, int(BURST_SECONDS * len(infos) / seconds))
        self.seconds += time.perf_counter() - began
        self.state, self.pools.target = state, state.kv
        if cache:
            cache = state.drafter[1] if several else state.drafter
            self.pools.drafter, self.read = cache.kv, cache.cached


def cloned(one: State, params: Params, batch: int, racers: int) -> tuple[list[State], Pools]:
    """A state for each racer. All prompts that were padded alike give the same shapes."""
    decoder, (_, held) = Decoder(ModelDrafter()), one.tokens.shape
    capacity, _ = equal_shares(decoder, params, batch, held + ANSWER, 8)
    width, own = capacity.pages_for(capacity.context), capacity.pages_for(ANSWER) + 1
    full, each_row = int(one.cached[0]) // capacity.page_size, capacity.pages_for(held) + racers * own

    def rows(leaf: jax.Array) -> jax.Array:
        return leaf.repeat(batch, axis=0)

    # Past the prompt's full pages, every page is a copy of its last.
    originals = np.tile(np.arange(each_row).clip(max=full), batch)
    pools = Pools(*jax.tree.map(lambda pool: pool[originals], (one.kv, one.drafter.kv)))
    words = [source("360M").tokenizer.encode(word)[0] for word in OPENINGS.split()]
    tokens = rows(jnp.pad(one.tokens, ((0, 0), (0, ANSWER))))
    state = replace(
        jax.jit(empty_state)(Decoder(), Params(params.target), replace(capacity, pages=1)),
        tokens=tokens.at[:, one.cached[0]].set(np.resize(words, batch)),
        **{name: rows(getattr(one, name)) for name in ("lengths", "prompt_lengths", "cached")},
        limits=rows(one.cached + ANSWER),
        sampling=jax.tree.map(rows, one.sampling),
        kv=None,
    )

    def placed(racer: int) -> State:
        places = np.arange(width)
        pages = np.where(places < full, places, places.clip(max=full + own - 1) + racer * own)
        table = jnp.array(pages[None] + each_row * np.arange(batch)[:, None], jnp.int32)
        return replace(state, page_tables=replace(state.page_tables, table=table, drafter_table=table))

    return [placed(racer) for racer in range(racers)], pools


def race(one: State, batch: int, good: Params, useless: Params, laps: int) -> dict[str, np.ndarray]:
    """Tokens a second in each lap. The first warms up, and is left out."""
    alone = Params(good.target)
    methods = dict.fromkeys(("plain", CONTROL), (Decoder(), alone))
    methods |= {f"ngram {k}": (Decoder(NgramDrafter(), FixedLength(k)), alone) for k in (2, 4)}
    # A batch has less arithmetic to spare. `draft` is the method's default.
    k = 3 if batch == 1 else 1
    methods[f"draft {k}"] = Decoder(ModelDrafter(), FixedLength(k)), good
    methods["draft"] = Decoder(ModelDrafter(None), FixedLength(5)), good
    auto = (WITH_MODEL, good), (WITH_MODEL, useless), (Decoder(OneOf(), AutoLength()), alone)
    methods |= zip(DRAFTERS, auto, strict=True)
    states, pools = cloned(one, good, batch, len(methods))
    racers = [Racer(*method, state, pools) for method, state in zip(methods.values(), states, strict=True)]
    marks, order = [], np.random.default_rng(0)
    for tokens in range(TURN, (laps + 1) * LAP + 1, TURN):
        for index in order.permutation(len(racers)):
            racers[index].run_to(tokens)
        if tokens % LAP == 0:
            marks.append([(racer.made, racer.seconds) for racer in racers])
    made, seconds = np.diff(marks, axis=0).T
    return dict(zip(methods, made / seconds, strict=True))


def compared(speeds: dict[str, np.ndarray]) -> Iterator[str]:
    for drafter in DRAFTERS:
        # A useless drafter at a fixed length only adds to plain's time.
        fixed_methods = speeds.keys() - {*DRAFTERS, CONTROL}
        choices = [name for name in fixed_methods if drafter == "good" or "draft" not in name]
        best = min(choices, key=lambda name: np.median(speeds[drafter] / speeds[name]))
        plain, fixed = (np.median(speeds[drafter] / speeds[name]) for name in ("plain", best))
        yield f"{plain:.2f}, {fixed:.2f} of {best}"
    yield f"{np.median(speeds[CONTROL] / speeds['plain']):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.auto_grid", description=__doc__)
    parser.add_argument("book", type=Path, help="a text file, whose passages are to be summarised")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--context", type=int, nargs="+", default=[128, 4096])
    parser.add_argument("--laps", type=int, default=5, choices=range(1, 8))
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
    print(f"| Batch | Context | `plain`, tokens/s | {' | '.join(DRAFTERS)} | {CONTROL} |", flush=True)
    for batch in arguments.batch_size:
        for ids, one in zip(prompts, starts, strict=True):
            speeds = race(one, batch, good, useless, arguments.laps)
            cells = [batch, len(ids), f"{np.median(speeds['plain']):.1f}", *compared(speeds)]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
