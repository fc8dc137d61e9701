"""Measures how often SmolLM2-135M in int8 agrees with 360M's greedy answers about books, at each window."""

import argparse
import collections
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import specjax
from scripts.common.documents import chat, document
from scripts.common.smollm2 import MEDIUM, SMALL
from scripts.common.tables import print_header, print_row
from specjax.engine.rounding import Rounding
from specjax.engine.settings import Settings
from specjax.engine.source import Source, load_sources
from specjax.kv.capacity import Capacity
from specjax.kv.ring import RingKV
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import Model, unembed
from specjax.utils.files import read_text
from specjax.utils.tokens import read_tokens
from specjax_kernels import INT8, PAGE_SIZE

QUESTIONS = (
    "Write a detailed summary of the text above.",
    "Who are the people in this text, and what does each of them want?",
    "What happens at the start of the text, and why does it matter?",
)
WIDTH, ANSWER, DRAFTS = 64, 128, 3


@jax.jit(donate_argnames="kv")
def predict(model: Model, kv: RingKV, text: jax.Array, start: Any, count: Any, wanted: Any) -> Any:
    """Runs `count` tokens of the text, and returns the likeliest token after each if they are `wanted`."""
    starts = jnp.array([start])
    inputs = TokenBatch.of(read_tokens(text, starts, WIDTH), starts, jnp.array([count]), starts)
    kv, hidden = kv.extend(model, jnp.arange(1), text, inputs)
    return kv, unembed(model, hidden, inputs.live & wanted).argmax(-1)


def read(model: Model, kv: RingKV, ids: list[int], start: int, wanted: bool) -> tuple[RingKV, list[int]]:
    text, guesses = np.array([ids + [0] * (kv.context - len(ids))], np.int32), []
    for at in range(start, len(ids), WIDTH):
        count = min(WIDTH, len(ids) - at)
        kv, best = predict(model, kv, text, at, count, wanted)
        guesses += best[:count].tolist()
    return kv, guesses


def rounds(agrees: list[bool]) -> int:
    """Returns how many rounds of `DRAFTS` drafts an answer takes."""
    count = at = 0
    while at < len(agrees):
        count, at = count + 1, at + [*agrees[at : at + DRAFTS], False].index(False) + 1
    return count


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.draft_window", description=__doc__)
    parser.add_argument("books", type=Path, nargs="+", help="a passage comes from the middle of each")
    parser.add_argument("--tokens", type=int, default=4096, help="in a passage")
    parser.add_argument("--sinks", type=int, nargs="+", default=[specjax.ModelDrafter.sinks])
    parser.add_argument("--windows", type=int, nargs="+", default=[192, 512, 1024, 2048])
    arguments = parser.parse_args()
    context, tokenizer = arguments.tokens + 2 * ANSWER, Source(MEDIUM).tokenizer
    engine = specjax.Engine(MEDIUM, method="suffix", max_context=context)
    small = load_sources([Source(SMALL)], Settings(dtype="bfloat16"), Rounding(INT8)).target.for_drafts()
    # The ring never wraps here, so one program serves every window by skipping more or less of the prompt.
    capacity, results = Capacity(1, context, PAGE_SIZE, WIDTH), collections.defaultdict(list)
    cases = [(sinks, window) for sinks in arguments.sinks for window in arguments.windows]
    for book in map(read_text, arguments.books):
        text = document(tokenizer, book, len(book) // 2, arguments.tokens).text
        prompts = [chat(tokenizer, text, question) for question in QUESTIONS]
        requests = [specjax.Request(prompt_token_ids=ids, max_tokens=ANSWER) for ids in prompts]
        answers = [engine.generate([request])[0].token_ids for request in requests]
        for sinks, window in [*cases, (arguments.sinks[0], context)]:
            skipped = max(0, len(prompts[0]) - sinks - window)
            kv = RingKV.allocate(small, capacity, sinks, context, WIDTH)
            kv = replace(kv, skipped=kv.skipped + skipped)
            kv, _ = read(small, kv, prompts[0][: arguments.tokens], skipped, wanted=False)
            for ids, answer in zip(prompts, answers, strict=True):
                kv, guesses = read(small, kv, ids + answer[:-1], arguments.tokens, wanted=True)
                results[sinks, window].append((np.array(guesses[-len(answer) :]) == answer).tolist())

    print_header("Sinks", "Prompt's last tokens", "Tokens", "Agreement", f"Tokens a round, of {DRAFTS} drafts")
    for (sinks, window), each in results.items():
        tokens, agreed = sum(map(len, each)), sum(map(sum, each))
        shown = "all" if window == context else window
        print_row(sinks, shown, tokens, f"{agreed / tokens:.3f}", f"{tokens / sum(map(rounds, each)):.2f}")


if __name__ == "__main__":
    main()
