"""The lossless methods on 135M: accepted lengths, KV traffic, and the controllers beside fixed lengths."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from scripts.sparse.bench import SUMMARY, Bench, Passage, spread
from scripts.sparse.race import Run, pooled, race, ratios, show
from specjax import Decoder

PROMPTS, TOKENS, BATCH = 8, 128, 4
LENGTHS = {"sparsespec-l": (2, 3, 4, 6), "aspire": (1, 2, 3, 6)}  # around the best
COPY = "Repeat the passage above word for word."
TENTH: dict[str, Any] = {"kv_budget": 4, "kv_share": 0.1}


def with_fixed_lengths(bench: Bench, method: str) -> dict[str, Decoder]:
    fixed = {
        f"{method}, {length}": bench.decoder(method, draft_length=length, **TENTH) for length in LENGTHS[method]
    }
    return fixed | {method: bench.decoder(method, **TENTH)}


def judge_controller(races: Sequence[Mapping[str, Run]], method: str) -> None:
    fixed = (f"{method}, {length}" for length in LENGTHS[method])
    best = max(fixed, key=lambda name: pooled([runs[name] for runs in races]).speed)
    print(f"{method}'s controller over the best fixed length ({best}): {ratios(races, method, best)}")


def exactness(books: Sequence[str]) -> None:
    """In float32 and ragged batches, with each method's defaults."""
    bench = Bench("135M", dtype="float32")
    passages = [bench.prefill(text) for text in bench.excerpts(books, spread(PROMPTS))]
    decoders = {method: bench.decoder(method) for method in ("plain", "window", "sparsespec-l", "aspire")}
    show([race(bench, decoders, batch, [SUMMARY] * BATCH, TOKENS) for batch in ragged(passages)])


def ragged(passages: Sequence[Passage]) -> list[Sequence[Passage]]:
    count = len(passages) // BATCH
    return [passages[first::count] for first in range(count)]


def each_alone(books: Sequence[str]) -> None:
    bench = Bench("135M")
    decoders = {
        "plain": Decoder(),
        "window, 6": bench.decoder("window", draft_length=6, **TENTH),
        **with_fixed_lengths(bench, "sparsespec-l"),
        **with_fixed_lengths(bench, "aspire"),
        "aspire, 6, no refresh": bench.decoder("aspire", draft_length=6, refresh=False, **TENTH),
        "aspire, 6, layer N-2": bench.decoder("aspire", draft_length=6, refresh_layer=-2, **TENTH),
    }
    texts = bench.excerpts(books, spread(PROMPTS))
    races = [race(bench, decoders, [bench.prefill(text)], [SUMMARY], TOKENS) for text in texts]
    show(races)
    for method in ("sparsespec-l", "aspire"):
        judge_controller(races, method)


def in_a_batch(books: Sequence[str]) -> None:
    bench = Bench("135M")
    passages = [bench.prefill(text) for text in bench.excerpts(books, spread(PROMPTS))]
    decoders = {
        "plain": Decoder(),
        **with_fixed_lengths(bench, "aspire"),
        "aspire, synchronized": bench.decoder("aspire", synchronized=True, **TENTH),
    }
    races = [race(bench, decoders, batch, [SUMMARY] * BATCH, TOKENS) for batch in ragged(passages)]
    show(races)
    judge_controller(races, "aspire")

    print("Rows 0 and 1 are asked to copy their passages, and rows 2 and 3 to summarise them.")
    mixed = {"aspire": decoders["aspire"]}
    run = race(bench, mixed, passages[-2:] * 2, [COPY, COPY, SUMMARY, SUMMARY], TOKENS)["aspire"]
    show_trace(run)


def show_trace(run: Run) -> None:
    """A column is a pass: `d` drafts, a number verifies so many drafts, and `.` waits."""
    drafted, emitted, drafting = (
        np.array([getattr(info, name) for info in run.infos]).T for name in ("drafted", "emitted", "drafting")
    )
    for counts, gained, drafts in zip(drafted, emitted, drafting, strict=True):
        marks = np.where(gained > 0, counts.astype(str), np.where(drafts, "d", "."))
        accepted = (gained - 1).clip(0).sum() / counts.sum()
        print(
            f"{' '.join(marks[:32])}   {counts[gained > 0].mean():.2f} drafts a round, {accepted:.0%} accepted"
        )
    print(f"{drafting.any(0).sum()} of {len(run.infos)} verifying passes also drafted for other rows")
