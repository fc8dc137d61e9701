"""What `eval` and `bench` share: their methods, their data, and their table."""

import functools
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

from specjax.cli import options as shared
from specjax.cli.output import write_json
from specjax.engine.presets import PRESETS
from specjax.engine.source import Source
from specjax.evaluation import columns
from specjax.evaluation.comparison import BASELINE
from specjax.evaluation.datasets import Dataset
from specjax.evaluation.methods import Variant
from specjax.evaluation.problems import Reader
from specjax.evaluation.records import Record
from specjax.text.tokenizer import check_same_tokens
from specjax.utils.errors import SpecjaxError, printable, quoted
from specjax.utils.progress import stderr_console

VARIANT_KEYS = {"draft_model": str, "drafter": str} | {
    key: kind for key, kind in shared.SETTING_KEYS.items() if key not in ("method", "batch_size")
}


def open_methods(options: shared.Options, named: Iterable[str]) -> tuple[Source, dict[str, Variant]]:
    """The target, and `plain` with the methods named, or by default with the dense ones that can run."""
    source, common = functools.cache(Source), dict(options.settings)
    common |= {"draft_model": options.draft_model, "drafter": options.drafter}
    configured, trained = common.pop("method", None), options.trained_for
    runnable = [
        name
        for name, preset in PRESETS.items()
        if name in (trained, "auto")
        or not (preset.is_sparse or preset.is_trained or (preset.uses_draft_model and not options.draft_model))
    ]
    methods = {}
    for label in [BASELINE, *(list(named) or ([configured] if configured else runnable))]:
        try:
            name, *assignments = shlex.split(label)
        except ValueError as error:
            raise SpecjaxError(f"a method is NAME, or 'NAME KEY=VALUE ...', not {quoted(label)}") from error
        methods[label] = Variant.of(name, common, shared.assigned(assignments, VARIANT_KEYS), source)
    target = source(options.model)
    for small in {each.draft_model for each in methods.values() if each.draft_model}:
        check_same_tokens(target.tokenizer, small.tokenizer)
    return target, methods


def open_dataset(name: str, folder: Path, reader: Reader, target: Source, limit: int | None) -> Dataset:
    dataset = Dataset.open(name, folder, reader, target, limit)
    for note in dataset.notes:
        stderr_console().print(f"specjax: {note}")
    return dataset


def show(summary: Sequence[Record], as_json: bool) -> None:
    if as_json:
        for row in summary:
            write_json(row)
        return
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    for title, rows in columns.sections(summary):
        table = Table(box=None, padding=(0, 0, 0, 1 + (console.width > 100)))
        shown = [each for each in columns.filled(rows) if each.is_brief]
        table.add_column("method", overflow="fold")  # Variants may differ only at their ends.
        for column in shown:
            words = [*column.heading.split(), *map(column.of, rows)]
            table.add_column(column.heading, justify="right", width=max(map(len, words)))
        for row in rows:
            table.add_row(printable(columns.label(row)), *(column.of(row) for column in shown))
        console.print(printable(title), table, sep="\n")
        failures = (f"{row['method']} failed: {row['error']}" for row in rows if "error" in row)
        for line in (*failures, *columns.caveats(rows)):
            console.print(printable(line))
