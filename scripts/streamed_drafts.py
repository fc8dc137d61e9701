"""Counts the tokens that a round gives, and the KV that it reads, with history resident and in host memory.

Nothing is timed. Each variant answers the same questions about a passage, which is prefilled only once.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from scripts.common.documents import chat, document
from scripts.common.smollm2 import SMALL
from scripts.common.tables import print_header, print_row
from scripts.draft_window import ANSWER, QUESTIONS
from specjax import Engine, Request
from specjax.cli.options import SETTING_KEYS, assigned
from specjax.engine.source import Source
from specjax.utils.files import read_text

VARIANTS = ("sparsespec-l draft_length=8", "sparsespec-l draft_length=8 offload=always")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.streamed_drafts", description=__doc__)
    parser.add_argument("book", type=Path, help="the passage comes from its middle")
    parser.add_argument("variants", nargs="*", default=VARIANTS, help="each is a method and its settings")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--tokens", type=int, default=4096, help="in the passage")
    arguments = parser.parse_args()
    book, source, first = read_text(arguments.book), Source(arguments.model), None
    text = document(source.tokenizer, book, len(book) // 2, arguments.tokens).text
    prompts = [chat(source.tokenizer, text, question) for question in QUESTIONS]
    # Without a penalty a small model repeats itself, which any drafter predicts.
    requests = [Request(prompt_token_ids=ids, max_tokens=ANSWER, repetition_penalty=1.2) for ids in prompts]
    print_header("Variant", "Tokens a round", "By question", "Drafts a round", "Host MB a token", "Same tokens")
    with tempfile.TemporaryDirectory() as folder:
        for variant in arguments.variants:
            method, *assignments = variant.split()
            settings: dict[str, Any] = {"prompt_cache": folder, "max_context": arguments.tokens + 2 * ANSWER}
            engine = Engine(source, method=method, **settings | assigned(assignments, SETTING_KEYS))
            done = [engine.generate(request) for request in requests]
            rounds, drafted, accepted, moved = (
                sum(getattr(each.stats, key) for each in done)
                for key in ("rounds", "drafted", "accepted", "host_bytes_read")
            )
            first = first or [each.token_ids for each in done]
            print_row(
                f"`{variant}`",
                f"{1 + accepted / rounds:.2f}",
                ", ".join(f"{each.stats.mean_accepted_length:.2f}" for each in done),
                f"{drafted / rounds:.1f}",
                f"{moved / 1e6 / (rounds + accepted):.1f}",
                "yes" if first == [each.token_ids for each in done] else "no",
            )


if __name__ == "__main__":
    main()
