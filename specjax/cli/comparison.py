"""What `eval` and `bench` share: their methods, and their table."""

import functools
import shlex
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

from specjax.cli import options as shared
from specjax.cli.output import write_json
from specjax.engine.source import Source
from specjax.errors import SpecjaxError
from specjax.evaluation import columns
from specjax.evaluation.heats import BASELINE, Record
from specjax.evaluation.methods import Variant
from specjax.presets import PRESETS
from specjax.text.tokenizer import check_same_tokens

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
            raise SpecjaxError(f"a method is NAME, or 'NAME KEY=VALUE ...', not {label!r}") from error
        methods[label] = Variant.of(name, common, shared.assigned(assignments, VARIANT_KEYS), source)
    target = source(options.model)
    for small in {each.draft_model for each in methods.values() if each.draft_model}:
        check_same_tokens(target.tokenizer, small.tokenizer)
    return target, methods


def show(summary: Sequence[Record], as_json: bool) -> None:
    if as_json:
        for row in summary:
            write_json(row)
        return
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    for title, rows in columns.sections(summary):
        table, shown = Table("method", box=None), [each for each in columns.filled(rows) if each.is_brief]
        for column in shown:
            table.add_column(column.heading, justify="right")
        for row in rows:
            table.add_row(columns.label(row), *(column.of(row) for column in shown))
        console.print(title, table, sep="\n")
        for row in (row for row in rows if "error" in row):
            console.print(f"{row['method']} failed: {row['error']}")
