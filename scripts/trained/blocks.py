"""Measures H-Spec and DFlash drafters for SmolLM2-135M: their speed, and the memory that a request takes."""

import argparse
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from scripts.common.long_prompts import source
from scripts.common.smollm2 import SMALL
from scripts.common.states import drafter_bytes
from scripts.common.tables import print_header, print_row
from scripts.common.timing import Ratio, interleave
from specjax import Engine
from specjax.data import open_data
from specjax.engine.results import accepted_length
from specjax.engine.setup import Setup
from specjax.networks.folder import open_drafter

MT_BENCH = range(81, 161)  # the question ids that it has within Spec-Bench
KV_BUDGET = 2**32  # bytes
MOST_ROWS = 256


def show_speeds(title: str, engines: Mapping[str, Engine], prompts: Sequence[str], max_tokens: int) -> None:
    """Gives each prompt to every method in turn, alone."""
    sides = {name: functools.partial(each.generate, max_tokens=max_tokens) for name, each in engines.items()}
    done: dict[str, list[Any]] = interleave(sides, prompts)
    for name, completions in done.items():
        pairs, stats = list(zip(done["plain"], completions, strict=True)), [each.stats for each in completions]
        rounds, accepted = sum(each.rounds for each in stats), sum(each.accepted for each in stats)
        times = [
            (plain.stats.decode_seconds, own.stats.decode_seconds) for plain, own in pairs if own.stats.rounds
        ]
        print_row(
            title,
            name,
            f"{accepted_length(accepted, rounds):.2f}",
            f"{(rounds + accepted) / sum(each.decode_seconds for each in stats):.1f}",
            Ratio.of(*zip(*times, strict=True)),
            f"{sum(plain.token_ids == own.token_ids for plain, own in pairs)} of {len(pairs)}",
        )


def show_memory(folder: Path, drafts: int) -> None:
    settings: dict[str, Any] = {
        "drafter": folder,
        "draft_length": drafts,
        "batch_size": MOST_ROWS,
        "device_kv_bytes": KV_BUDGET,
    }
    loaded = Setup(source(SMALL), max_context=8192, **settings).load()
    admitted = sum(loaded.allocator.take(row, 8192) is not None for row in range(MOST_ROWS))
    sizes = (drafter_bytes(loaded.decoder, loaded.params, context) for context in (1024, 8192))
    print_row(folder.name, *(f"{size:,}" for size in sizes), admitted)


def fitting(folder: Path, drafts: int) -> int:
    config: Any = open_drafter(folder).config
    return min(drafts, config.drafts)


def measure(arguments: argparse.Namespace) -> None:
    choices: dict[str, Any] = {name: {"method": name} for name in ("plain", "ngram")}
    for folder in arguments.drafters:
        own = open_drafter(folder).config
        for k in dict.fromkeys(fitting(folder, each) for each in arguments.drafts):
            choices[f"{folder.name}, {k}"] = {"drafter": folder, "method": own.method, "draft_length": k}
    engines = {name: Engine(source(SMALL), max_context=1024, **choice) for name, choice in choices.items()}
    questions = [row["question"] for _, row in open_data(str(arguments.gsm8k)).records()]
    spec_bench = open_data(str(arguments.spec_bench)).records()
    chats = [row["turns"][0] for _, row in spec_bench if row["question_id"] in MT_BENCH]

    print_header("Prompts", "Method", "Accepted length", "Tokens/s", "Speed-up", "Plain's tokens")
    show_speeds("GSM8K", engines, questions[: arguments.prompts], arguments.max_tokens)
    show_speeds("MT-Bench", engines, chats[:: max(1, len(chats) // arguments.prompts)], arguments.max_tokens)
    print()
    print_header("Drafter", "State at 1K", "State at 8K", f"Requests of 8K in {KV_BUDGET >> 30} GiB")
    for folder in arguments.drafters:
        show_memory(folder, fitting(folder, arguments.drafts[0]))
