"""One HTML page that needs no other file and runs no script."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import jinja2

from specjax.evaluation import columns
from specjax.evaluation.heats import Record
from specjax.evaluation.plots import plot_cell, plot_sweep
from specjax.models.json_files import Json

EXAMPLES = 3  # for a section: so many of its first requests, and so many more that differ from plain


def render(description: Json, summary: Sequence[Record], records: Iterable[Record]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    text = page.render(
        run=description["run"],
        about=description["about"],
        sweeps=list(sweeps(summary)),
        sections=list(columns.sections(summary)),
        examples=choose_examples(records),
        columns=columns,
        plot_cell=plot_cell,
    )
    return text.encode(errors="backslashreplace").decode()  # An id may hold a lone surrogate.


def sweeps(summary: Sequence[Record]) -> Iterator[tuple[str, str]]:
    for data, group in itertools.groupby(summary, lambda row: row["data"]):
        rows = list(group)
        for along, other in itertools.permutations(["batch_size", "context"]):
            if len({row[along] for row in rows}) > 1:
                yield f"{data}, by {along.replace('_', ' ')}", plot_sweep(rows, along, other)


def choose_examples(records: Iterable[Record]) -> dict[str, list[dict[str, Record]]]:
    """For each section, a few requests as every method answered them."""
    chosen: dict[str, list[dict[str, Record]]] = collections.defaultdict(list)
    for record in (each for each in records if each["repeat"] == 0):
        trials = {trial["method"]: trial["requests"] for trial in record["trials"] if "requests" in trial}
        kept = chosen[columns.place(record)]
        for answers in zip(*trials.values(), strict=True):
            if len(kept) < EXAMPLES * (1 + any("difference" in each for each in answers)):
                kept.append(dict(zip(trials, answers, strict=True)))
    return chosen
