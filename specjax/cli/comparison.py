"""What `eval` and `bench` share: their methods, their data, and their table."""

import functools
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from specjax.cli import options as shared
from specjax.cli.output import write_json
from specjax.cli.user_code import Importer, names_code
from specjax.engine.preset import Preset
from specjax.engine.presets import PRESETS
from specjax.engine.source import Source
from specjax.evaluation import columns, tables
from specjax.evaluation.datasets import Dataset
from specjax.evaluation.methods import Variant
from specjax.evaluation.problems import Reader
from specjax.evaluation.records import BASELINE, Record
from specjax.evaluation.table_files import spelt_out
from specjax.text.tokenizer import check_same_tokens
from specjax.utils.errors import SpecjaxError, printable
from specjax.utils.progress import say

VARIANT_KEYS = {"draft_model": str, "drafter": str} | {
    key: kind for key, kind in shared.SETTING_KEYS.items() if key not in ("method", "batch_size")
}


def open_methods(options: shared.Options, named: Iterable[str]) -> tuple[Source, dict[str, Variant]]:
    """Returns the target, and `plain` followed by the methods that are named or else by the default ones."""
    source, importer, common = functools.cache(Source), Importer(), dict(options.settings)
    common |= {"draft_model": options.draft_model, "drafter": options.drafter}
    configured, methods = common.pop("method", None), {}
    for label in [BASELINE, *(list(named) or ([configured] if configured else default_methods(options)))]:
        name, assignments = shared.split_label(label)
        own = shared.assigned(assignments, VARIANT_KEYS)
        method = importer.decoder(name, source(options.model).config) if names_code(name) else name
        methods[label] = Variant.of(method, common, own, source)
    target = source(options.model)
    for small in {each.draft_model for each in methods.values() if each.draft_model}:
        check_same_tokens(target.tokenizer, small.tokenizer)
    return target, methods


def default_methods(options: shared.Options) -> list[str]:
    """The presets that are not sparse, and that can run with the given weights and settings."""
    trained, is_lossy = options.trained_for, options.settings.get("verifier") == "dustin"

    def can_run(preset: Preset) -> bool:
        lacks_weights = preset.needs.trained or (preset.needs.draft_model and not options.draft_model)
        return not (lacks_weights or (is_lossy and preset.offload != "never")) and takes_settings(preset)

    def takes_settings(preset: Preset) -> bool:
        try:
            preset.settings(**options.settings)
        except SpecjaxError:
            return False
        return True

    dense = (preset for preset in PRESETS.values() if not (preset.is_sparse or preset.verifier))
    return [preset.name for preset in dense if preset.name in (trained, "auto") or can_run(preset)]


def methods_called(name: str, labels: Collection[str]) -> list[str]:
    """Returns the method with this label, or else those that have this name and settings of their own."""
    return [name] if name in labels else [each for each in labels if shared.split_label(each)[0] == name]


def open_dataset(name: str, folder: Path, reader: Reader, target: Source, limit: int | None) -> Dataset:
    dataset = Dataset.open(name, folder, reader, target, limit)
    for note in dataset.notes:
        say(note)
    return dataset


def open_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    return console


def show_table(table: tables.Table) -> None:
    headings, rows = table.cells()
    shown = Table(*(Column(spelt_out(each), overflow="fold") for each in headings), box=None)
    for row in rows:
        shown.add_row(*map(spelt_out, row))
    open_console().print(spelt_out(table.title), shown, sep="\n")


def show(summary: Sequence[Record], as_json: bool) -> None:
    if as_json:
        for row in summary:
            write_json(row)
        return
    console = open_console()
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
