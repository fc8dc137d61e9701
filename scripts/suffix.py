"""Counts the tokens a round of `suffix` and `ngram`: on Spec-Bench, and on requests like an earlier one."""

import argparse
import inspect
import statistics
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from scripts.common.smollm2 import LARGE
from scripts.common.spec_bench import read_groups
from scripts.common.tables import print_header, print_row
from specjax import Completion, Engine
from specjax.engine.results import accepted_length
from specjax.engine.source import Source

CONTEXT = 4096


def edits(task: str, function: Callable[..., Any], old: str, new: str) -> tuple[str, str]:
    """Asks for the same edit of a function from Python's library, and of a copy with one name changed."""
    code = inspect.getsource(function)
    first, second = (f"{task}\n\n```python\n{each}```" for each in (code, code.replace(old, new)))
    return first, second


def variants(template: str, first: str, second: str) -> tuple[str, str]:
    return template.format(first), template.format(second)


def similar_requests() -> dict[str, list[tuple[str, str]]]:
    """An edit can also copy from its own prompt. The other answers can gain only from the earlier output."""
    rename = "Rename `{}` to `{}` in this function, and print the whole function again."
    return {
        "The same edit of changed code": [
            edits(rename.format("prefix", "lead"), textwrap.indent, "text", "source"),
            edits(rename.format("data", "values"), statistics.median_low, "median_low", "lower_middle"),
            edits("Add type hints to this function, and print it again.", statistics.median, "data", "sample"),
        ],
        "The same task with a changed detail": [
            variants("Write a Python class `{}` with enqueue, dequeue and size methods.", "Queue", "JobQueue"),
            variants(
                "Write a Python function that reads a CSV file and sums its `{}` column.", "price", "weight"
            ),
            variants("Write a SQL table for {}, and a query for the ten newest rows.", "orders", "invoices"),
        ],
    }


def tokens_a_round(completions: Sequence[Completion]) -> str:
    stats = [each.stats for each in completions]
    return f"{accepted_length(sum(each.accepted for each in stats), sum(each.rounds for each in stats)):.2f}"


def compared(ngram: Sequence[Completion], suffix: Sequence[Completion]) -> list[str]:
    """Returns both methods' figures, and whether they wrote the same tokens."""
    same = [each.token_ids for each in ngram] == [each.token_ids for each in suffix]
    return [tokens_a_round(ngram), tokens_a_round(suffix), "yes" if same else "no"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.suffix", description=__doc__)
    parser.add_argument("questions", nargs="?", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--per-group", type=int, default=3, help="prompts from each of Spec-Bench's groups")
    parser.add_argument("--max-tokens", type=int, default=128)
    arguments = parser.parse_args()
    # The batch is 1, since `suffix` drafts less in a larger one.
    model, options = Source(arguments.model), {"max_tokens": arguments.max_tokens}
    ngram, suffix = (Engine(model, method=method, max_context=CONTEXT) for method in ("ngram", "suffix"))

    print_header("Request", "`suffix`, the earlier one", "`ngram`", "`suffix`", "Same tokens")
    for kind, pairs in similar_requests().items():
        # Each pair has a scope of its own.
        both = [suffix.generate(list(pair), cache_salt=pair[0], **options) for pair in pairs]
        earlier, later = zip(*both, strict=True)
        baseline = ngram.generate([second for _, second in pairs], **options)
        print_row(kind, tokens_a_round(earlier), *compared(baseline, later))

    if arguments.questions:
        print()
        print_header("Spec-Bench, with no earlier outputs", "`ngram`", "`suffix`", "Same tokens")
        for group, prompts in read_groups(arguments.questions, arguments.per_group).items():
            runs = (engine.generate(prompts, share_output=False, **options) for engine in (ngram, suffix))
            print_row(group, *compared(*runs))


if __name__ == "__main__":
    main()
