"""Times `auto` beside `plain` and fixed choices on SmolLM2-360M, over batch sizes, contexts and drafters.

A prompt is prefilled once and copied to every row, each of which starts its answer with another word. All
methods then decode the same answers, taking turns every few tokens. A figure is the median of the laps' ratios.
"""

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scripts.common.decoding import Decoding, Rounds
from scripts.common.long_prompts import LONGEST, Models, Passage, source
from scripts.common.random_models import random_model
from scripts.common.smollm2 import MEDIUM, SMALL
from scripts.common.states import cached_state, draft_cache, with_draft_cache
from scripts.common.tables import print_header, print_row
from scripts.common.timing import Ratio, interleave
from specjax import (
    Capacity,
    Decoder,
    FixedLength,
    ModelDrafter,
    NgramDrafter,
    Params,
    Request,
    Sampling,
)
from specjax.engine.auto_preset import AutoPreset
from specjax.engine.preset import UNMEASURED
from specjax.engine.presets import PRESETS
from specjax.engine.rounding import Rounding
from specjax.engine.settings import Settings
from specjax.evaluation.trials import TimedEngine
from specjax.kv.allocator import one_row
from specjax.kv.paged import PagedKV
from specjax.kv.tables import PageTables
from specjax.utils.files import read_text
from specjax_kernels import INT4, INT8, PAGE_SIZE

OPENINGS = "The In This A It He She They We One At Here There After When As"
ANSWER = 384  # the most tokens in one
TURN = 4  # tokens for each row, on average
HOPELESS = 0.8  # A fixed choice that warms up at under this share of `plain`'s speed is timed no further.
SHORT_ANSWER, SHORT_PROMPTS = 16, (32, 128, 512)  # tokens
DRAFTERS = "good", "useless", "absent"
CONTROL = "plain again"  # Its ratio would be 1 on a quiet machine.

Methods = dict[str, tuple[Decoder, Params]]


@dataclasses.dataclass
class SharedKV:
    """One cache for all methods, since memory would not hold one for each.

    A row has one copy of the prompt's full pages, and then pages of its own for each method's answer.
    """

    target: PagedKV
    drafter: PagedKV
    prompt_pages: int
    row_pages: int

    ANSWER_PAGES = -(-ANSWER // PAGE_SIZE) + 1

    @classmethod
    def of(cls, passage: Passage, batch: int, methods: int, context: int) -> "SharedKV":
        """Its size follows from `context`, so that prompts of any length share the compiled programs."""
        full, row_pages = len(passage.ids) // PAGE_SIZE, context // PAGE_SIZE + methods * cls.ANSWER_PAGES
        originals = np.tile(np.arange(row_pages).clip(max=full), batch)  # An answer begins in the last page.
        caches = passage.target_kv, passage.draft_kv
        target, drafter = jax.tree.map(lambda pool: jnp.asarray(pool)[originals], caches)
        return cls(target, drafter, full, row_pages)

    def tables(self, capacity: Capacity, method: int) -> PageTables:
        first = self.prompt_pages + method * self.ANSWER_PAGES
        own = np.array([*range(self.prompt_pages), *range(first, first + self.ANSWER_PAGES)])
        own = own[: capacity.pages_for(capacity.context)]
        rows = [(own + row * self.row_pages).tolist() for row in range(capacity.batch)]
        return PageTables.stacked([one_row(Decoder().store, capacity, (pages, pages, ())) for pages in rows])

    def run_until(self, method: Decoding, tokens: int) -> Rounds:
        """Lends the cache to a method for one turn."""
        state = replace(method.state, kv=self.target)
        method.state = with_draft_cache(state, lambda cache: replace(cache, kv=self.drafter))
        rounds, cache = method.run_until(tokens), draft_cache(method.state)
        self.target, self.drafter = method.state.kv, cache.kv if cache else self.drafter
        return rounds


def choices(batch: int, good: Params, useless: Params) -> Methods:
    alone = Params(good.target)
    methods = dict.fromkeys(("plain", CONTROL), (Decoder(), alone))
    methods |= {f"ngram {k}": (Decoder(NgramDrafter(), FixedLength(k)), alone) for k in (2, 4)}
    for name, params in (("suffix", alone), ("self", alone), ("draft", good)):
        methods[name] = PRESETS[name].build(Settings(), UNMEASURED), params
    k = 3 if batch == 1 else 1  # A batch has less arithmetic to spare.
    methods[f"draft {k}"] = Decoder(ModelDrafter(), FixedLength(k)), good
    with_model, without = (
        AutoPreset.around(PRESETS[best]).with_copy(INT4).build(Settings(), UNMEASURED)
        for best in ("draft", "ngram")
    )
    return methods | dict(
        zip(DRAFTERS, ((with_model, good), (with_model, useless), (without, alone)), strict=True)
    )


def start(
    models: Models, methods: Methods, passage: Passage, batch: int, context: int
) -> tuple[SharedKV, dict[str, Decoding]]:
    """Readies every method for the same batch, whose rows each answer the prompt with another first word."""
    words = [models.tokenizer.encode(word)[0] for word in OPENINGS.split()]
    prompts = [[*passage.ids, words[row % len(words)]] for row in range(batch)]
    kv, started = SharedKV.of(passage, batch, len(methods), context), {}
    for index, (name, (decoder, params)) in enumerate(methods.items()):
        # The state's own pages are never used, so it gets only one.
        capacity = Capacity(batch, context + ANSWER, PAGE_SIZE, 8, 1, 1, drafts=decoder.max_drafts)
        capacity = replace(capacity, output_cache_tokens=Settings.output_cache_tokens)  # Empty, but searched.
        tables, cached, endless = (
            kv.tables(capacity, index),
            [len(passage.ids)] * batch,
            Sampling(ignore_eos=True),
        )
        state = cached_state(decoder, params, capacity, tables, prompts, cached, ANSWER, endless)
        started[name] = Decoding(decoder, params, state)
    return kv, started


def lap_speeds(kv: SharedKV, methods: dict[str, Decoding], laps: int, lap: int) -> dict[str, list[float]]:
    """Returns each method's tokens a second in each lap. A further lap comes first, to warm up."""
    sides = {name: functools.partial(kv.run_until, each) for name, each in methods.items()}
    first = interleave(sides, range(TURN, lap + 1, TURN))
    warm = {
        name: Rounds.joined([each for each in turns if each.infos][1:] or turns)
        for name, turns in first.items()
    }
    least = HOPELESS * warm["plain"].tokens_per_second
    kept = [name for name in sides if name in (*DRAFTERS, CONTROL) or warm[name].tokens_per_second > least]
    later = interleave({name: sides[name] for name in kept}, range(lap + TURN, (1 + laps) * lap + 1, TURN))
    tokens = lap * len(methods["plain"].state.tokens)

    def speeds(name: str) -> list[float]:
        """A turn may run past a lap's end, so its time is shared out over its tokens."""
        turns = [Rounds(), Rounds.joined(first[name]), *later[name]]
        emitted, seconds = np.cumsum([(each.total("emitted"), each.seconds) for each in turns], axis=0).T
        ends = np.linspace(emitted[1], tokens * (1 + laps), 1 + laps)
        return (np.diff(ends) / np.diff(np.interp(ends, emitted, seconds))).tolist()

    return {name: speeds(name) for name in kept}


def cells(speeds: dict[str, list[float]]) -> Iterator[str]:
    """For each drafter, `auto`'s speed over `plain`'s and over the best fixed choice's; then the control's."""
    fixed = [name for name in speeds if name not in (*DRAFTERS, CONTROL)]
    for drafter in DRAFTERS:
        # A useless drafter at a fixed length only adds to plain's time.
        rivals = [name for name in fixed if drafter == "good" or "draft" not in name]
        ratios = {name: Ratio.of(speeds[drafter], speeds[name]).median for name in rivals}
        best = min(ratios, key=ratios.__getitem__)
        yield f"{ratios['plain']:.2f}, {ratios[best]:.2f} of {best}"
    yield f"{Ratio.of(speeds[CONTROL], speeds['plain']).median:.2f}"


def short_answers(models: Models, book: str, pairs: int) -> dict[str, Ratio]:
    """Times whole engines from their first request on, so that what `auto` spends on learning counts too."""

    def speed(engine: TimedEngine, text: str) -> float:
        request = Request(prompt_token_ids=models.prompt(text), max_tokens=SHORT_ANSWER, ignore_eos=True)
        return engine.trial([request]).decode_tokens_per_second

    options: dict[str, dict[str, Any]] = {
        "plain": {"method": "plain"},
        "good": {"draft_model": source(SMALL)},
        "absent": {},
    }
    engines = {name: TimedEngine(source(MEDIUM), **each) for name, each in options.items()}
    for engine in engines.values():
        engine.get_ready()
    texts = models.excerpts([book], np.resize(SHORT_PROMPTS, pairs) + len(models.prompt("")))
    speeds = interleave({name: functools.partial(speed, each) for name, each in engines.items()}, texts)
    plain = speeds.pop("plain")
    return {name: Ratio.of(each, plain) for name, each in speeds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.auto_grid", description=__doc__)
    parser.add_argument("book", type=Path, help="a text file, whose passages are to be summarised")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--context", type=int, nargs="+", default=[128, 4096])
    parser.add_argument("--laps", type=int, default=9, choices=range(1, 11))
    arguments = parser.parse_args()
    if max(arguments.context) > LONGEST:
        parser.error(f"a context may have at most {LONGEST} tokens")

    models, context = (
        Models(MEDIUM, SMALL, rounding=Rounding(draft_model=INT8, copy=INT4)),
        max(arguments.context) + PAGE_SIZE,
    )
    target, small = models.params.target, models.params.drafter
    useless = Params(target, random_model(small.config, target.backend, int8=True))
    book = read_text(arguments.book)
    print_header(f"Answers of {SHORT_ANSWER} tokens", "`auto` over `plain`")
    for name, ratio in short_answers(models, book, arguments.laps).items():
        print_row(name, ratio)
    texts = models.excerpts([book], arguments.context)
    passages = [models.prefill(text, left_out=0) for text in texts]
    print_header("Batch", "Context", "`plain`, tokens/s", *DRAFTERS, CONTROL)
    for batch in arguments.batch_size:
        for passage in passages:
            methods = choices(batch, models.params, useless)
            lap = 32 if batch == 1 else 16  # tokens for each row
            speeds = lap_speeds(*start(models, methods, passage, batch, context), arguments.laps, lap)
            print_row(batch, len(passage.ids), f"{np.median(speeds['plain']):.1f}", *cells(speeds))


if __name__ == "__main__":
    main()
