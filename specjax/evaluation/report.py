"""Writes the report: one HTML page that needs no other file and runs no script. Plots and tables get files."""

import collections
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import jinja2

from specjax.evaluation import columns
from specjax.evaluation.journal import REPORT
from specjax.evaluation.ownership import PLOT_MARK
from specjax.evaluation.plots import plot_cell, plot_sweep
from specjax.evaluation.records import Record
from specjax.evaluation.table_files import table_files
from specjax.evaluation.tables import Table
from specjax.models.json_files import Json

EXAMPLES = 3  # for a section: so many of its first requests, and so many more that differ from plain


def render(
    run: Json,
    notes: Sequence[str],
    summary: Sequence[Record],
    tables: Sequence[Table],
    records: Iterable[Record],
) -> dict[str, str]:
    """Returns each file's text, by its path in the evaluation's folder."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    examples, swept = choose_examples(records), list(sweeps(summary))
    sections = [(title, rows, plot_cell(rows)) for title, rows in columns.sections(summary)]
    files = {
        REPORT: page.render(
            run=run,
            notes=notes,
            machines=dict.fromkeys(row["machine"] for row in summary if "machine" in row),
            summary=summary,
            tables=tables,
            sweeps=swept,
            sections=[(*each, examples[columns.section_of(each[1][0])]) for each in sections],
            columns=columns,
        )
    }
    files |= table_files(tables)
    files |= {plot_path(data, f"by {sweep}"): PLOT_MARK + plot for data, sweep, plot in swept}
    for _, rows, plot in sections:
        data, context, batch = columns.section_of(rows[0])
        files[plot_path(data, f"up to {context} " * bool(context) + f"batch {batch}")] = PLOT_MARK + plot
    # An id may hold a lone surrogate.
    return {name: text.encode(errors="backslashreplace").decode() for name, text in files.items()}


def plot_path(data: str, what: str) -> str:
    """Returns a plot's file name. A hash in it keeps apart data sets whose names end alike."""
    digest = hashlib.sha256(ascii(data).encode()).hexdigest()[:6]
    words = re.findall(r"[^\W_]+", f"{Path(data).stem[-40:]} {digest} {what}")
    return f"plots/{'-'.join(words)}.svg"


def sweeps(summary: Sequence[Record]) -> Iterator[tuple[str, str, str]]:
    for data, group in itertools.groupby(
        (row for row in summary if "requests" in row), lambda row: row["data"]
    ):
        rows = list(group)
        for sweep, key in {"batch size": "batch_size", "context": "asked_context"}.items():
            if len({row[key] for row in rows}) > 1:
                yield data, sweep, plot_sweep(rows, sweep)


def choose_examples(records: Iterable[Record]) -> dict[columns.Section, list[dict[str, Record]]]:
    """Picks a few requests for each section, with every method's answer to them."""
    chosen: dict[columns.Section, list[dict[str, Record]]] = collections.defaultdict(list)
    for record in (each for each in records if each["repeat"] == 0):
        trials = {trial["method"]: trial["requests"] for trial in record["trials"] if "requests" in trial}
        kept = chosen[record["data"], record["context"], record["batch_size"]]
        for answers in zip(*trials.values(), strict=True):
            if len(kept) < EXAMPLES * (1 + any("difference" in each for each in answers)):
                kept.append(dict(zip(trials, answers, strict=True)))
    return chosen
