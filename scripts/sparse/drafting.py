"""Measures the lossless methods on 135M: accepted lengths, KV traffic, and schedules beside fixed lengths."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scripts.common.decoding import Rounds
from scripts.common.long_prompts import SUMMARY, Models, Passage, spread_lengths
from scripts.common.smollm2 import SMALL
from scripts.sparse.comparison import Comparison, all_rounds, compare, show, speedup
from specjax import Decoder

PROMPTS, TOKENS, BATCH = 8, 128, 4
LENGTHS = {"sparsespec-l": (2, 3, 4, 6), "aspire": (1, 2, 3, 6)}  # around the best
COPY = "Repeat the passage above word for word."
TENTH_OF_KV: dict[str, Any] = {"kv_budget": 4, "kv_share": 0.1}


def with_fixed_lengths(models: Models, method: str) -> dict[str, Decoder]:
    fixed = {
        f"{method}, {length}": models.decoder(method, draft_length=length, **TENTH_OF_KV)
        for length in LENGTHS[method]
    }
    return fixed | {method: models.decoder(method, **TENTH_OF_KV)}


def compare_schedule(batches: Sequence[Comparison], method: str) -> None:
    fixed = (f"{method}, {length}" for length in LENGTHS[method])
    best = max(fixed, key=lambda name: all_rounds(batches, name).tokens_per_second)
    print(f"{method}'s schedule over the best fixed length ({best}): {speedup(batches, method, best)}")


def exactness(books: Sequence[str]) -> None:
    """Checks that each method, with its defaults, gives `plain`'s tokens in float32 and in ragged batches."""
    models = Models(SMALL, dtype="float32")
    passages = [models.prefill(text) for text in models.excerpts(books, spread_lengths(PROMPTS))]
    decoders = {method: models.decoder(method) for method in ("plain", "window", "sparsespec-l", "aspire")}
    show([compare(models, decoders, batch, [SUMMARY] * BATCH, TOKENS) for batch in ragged(passages)])


def ragged(passages: Sequence[Passage]) -> list[Sequence[Passage]]:
    count = len(passages) // BATCH
    return [passages[first::count] for first in range(count)]


def each_alone(books: Sequence[str]) -> None:
    models = Models(SMALL)
    decoders = {
        "plain": Decoder(),
        "window, 6": models.decoder("window", draft_length=6, **TENTH_OF_KV),
        **with_fixed_lengths(models, "sparsespec-l"),
        **with_fixed_lengths(models, "aspire"),
        "aspire, 6, no refresh": models.decoder("aspire", draft_length=6, refresh=False, **TENTH_OF_KV),
        "aspire, 6, layer N-2": models.decoder("aspire", draft_length=6, refresh_layer=-2, **TENTH_OF_KV),
    }
    texts = models.excerpts(books, spread_lengths(PROMPTS))
    batches = [compare(models, decoders, [models.prefill(text)], [SUMMARY], TOKENS) for text in texts]
    show(batches)
    for method in ("sparsespec-l", "aspire"):
        compare_schedule(batches, method)


def in_a_batch(books: Sequence[str]) -> None:
    models = Models(SMALL)
    passages = [models.prefill(text) for text in models.excerpts(books, spread_lengths(PROMPTS))]
    decoders = {
        "plain": Decoder(),
        **with_fixed_lengths(models, "aspire"),
        "aspire, synchronized": models.decoder("aspire", synchronized=True, **TENTH_OF_KV),
    }
    batches = [compare(models, decoders, batch, [SUMMARY] * BATCH, TOKENS) for batch in ragged(passages)]
    show(batches)
    compare_schedule(batches, "aspire")

    print("Rows 0 and 1 are asked to copy their passages, and rows 2 and 3 to summarise them.")
    mixed = {"aspire": decoders["aspire"]}
    run = compare(models, mixed, passages[-2:] * 2, [COPY, COPY, SUMMARY, SUMMARY], TOKENS)["aspire"]
    show_trace(run.rounds)


def show_trace(rounds: Rounds) -> None:
    """Prints a column for each pass. A row drafts at `d`, verifies so many at a number, and waits at `.`."""
    drafted, emitted, drafting = (
        np.array([getattr(info, name) for info in rounds.infos]).T
        for name in ("drafted", "emitted", "drafting")
    )
    for counts, gained, drafts in zip(drafted, emitted, drafting, strict=True):
        marks = np.where(gained > 0, counts.astype(str), np.where(drafts, "d", "."))
        accepted = (gained - 1).clip(0).sum() / counts.sum()
        print(
            f"{' '.join(marks[:32])}   {counts[gained > 0].mean():.2f} drafts a round, {accepted:.0%} accepted"
        )
    print(f"{drafting.any(0).sum()} of {len(rounds.infos)} verifying passes also drafted for other rows")
