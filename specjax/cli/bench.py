"""`specjax bench`."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from specjax.cli import options as shared
from specjax.cli.output import write_json
from specjax.cli.rows import Row, context_for, read_requests, tokenized
from specjax.engine import Engine, Request
from specjax.engine.source import Source
from specjax.errors import SpecjaxError
from specjax.evaluation.timing import Result, compare
from specjax.presets import PRESETS
from specjax.progress import stderr_console
from specjax.settings import Settings

RESULT_VERSION = 1
PROMPTS = (
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "A train covers 180 km in 2.5 hours. At that speed, how long do 450 km take? Show each step.",
)


def bench(
    model: shared.ModelFlag = None,
    draft_model: shared.DraftModelFlag = None,
    method: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="May repeat. Default: all but the sparse ones.")
    ] = None,
    drafter: shared.DrafterFlag = None,
    draft_length: shared.DraftLengthFlag = None,
    kv_budget: shared.KvBudgetFlag = None,
    input_file: shared.InputFlag = None,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens a prompt (default 64).")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Rows decoded together (default 1).")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed passes over the prompts.")] = 3,
    dtype: shared.DtypeFlag = None,
    tensor_parallel: shared.TensorParallelFlag = None,
    config: shared.ConfigFlag = None,
    assignments: shared.SetFlag = None,
    as_json: shared.JsonFlag = False,
) -> None:
    """Time methods against plain decoding, on a few built-in prompts or your own."""
    flags = {key: value for key, value in locals().items() if key in shared.KEYS and key != "method"}
    options = shared.gather(config, assignments, flags)
    settings = dict(options.settings)
    defaults: dict[str, Any] = {"max_tokens": 64} | options.defaults
    configured = settings.pop("method", None)
    trained = options.trained_for
    # The built-in prompts are too short for sparse methods to differ from dense ones.
    runnable = [
        name
        for name, preset in PRESETS.items()
        if name == trained
        or not (preset.is_sparse or preset.is_trained or (preset.uses_draft_model and not options.draft_model))
    ]
    methods = dict.fromkeys(["plain", *(method or ([configured] if configured else runnable))])
    if kv_budget is not None and not any(PRESETS[name].is_sparse for name in methods if name in PRESETS):
        raise SpecjaxError("--kv-budget is for sparse methods; name one with --method, or leave it out")

    shared.join(options)
    target, small = Source(options.model), Source(options.draft_model) if options.draft_model else None
    rows = load_rows(input_file, defaults, Settings(**settings).batch_size)
    # Several engines must fit in memory together.
    settings.setdefault("max_context", context_for(rows, target))
    drafters = {name: options.drafter for name, preset in PRESETS.items() if preset.is_trained}
    engines = {
        name: Engine(target, draft_model=small, drafter=drafters.get(name), method=name, **settings)
        for name in methods
    }
    requests = all_good(rows, engines["plain"])

    console = stderr_console()
    with Progress(console=console, disable=not console.is_terminal, transient=True) as bar:
        task = bar.add_task("Timing", total=repeats * len(engines))
        results = compare(engines, requests, repeats, on_trial=lambda: bar.advance(task))
    if as_json:
        for result in results:
            write_json({"version": RESULT_VERSION, "method": result.method, **dataclasses.asdict(result)})
    else:
        Console().print(to_table(results))


def load_rows(path: Path | None, defaults: dict[str, Any], batch: int) -> list[Row]:
    prompts = itertools.islice(itertools.cycle(PROMPTS), max(len(PROMPTS), batch))
    built_in = [Row(None, "built-in prompt", Request(prompt, **defaults)) for prompt in prompts]
    return read_requests(path, defaults) if path else built_in


def all_good(rows: Sequence[Row], engine: Engine) -> list[Request]:
    requests = []
    for row in (tokenized(row, engine) for row in rows):
        if isinstance(row.request, SpecjaxError):
            raise SpecjaxError(f"{row.place}: {row.request}")
        requests.append(row.request)
    return requests


def to_table(results: Sequence[Result]) -> Table:
    table = Table("method", box=None)
    for heading in ("prefill tok/s", "decode tok/s", "total tok/s", "accepted length", "speed-up"):
        table.add_column(heading, justify="right")
    for result in results:
        table.add_row(
            result.method if result.lossless else f"{result.method} (lossy)",
            f"{result.prefill_tokens_per_second:.0f}",
            f"{result.decode_tokens_per_second:.1f}",
            f"{result.total_tokens_per_second:.1f}",
            f"{result.mean_accepted_length:.2f}",
            f"{result.speedup:.2f}x",
        )
    return table
