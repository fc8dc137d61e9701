"""The tables that papers print: one figure each, with a row for each task and a column for each method."""

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from specjax.evaluation import columns
from specjax.evaluation.columns import Section, section_of
from specjax.evaluation.ratios import WHOLE, Place, Ratios, tasks_of
from specjax.evaluation.records import BASELINE, Record

Tasks: TypeAlias = Mapping[Section, Sequence[str]]
ALL_TASKS, MEAN, MISSING = "(all)", "(mean)", "\N{EN DASH}"
SPEEDUP, OVER_BASELINE = "speedup", "speedup_over_baseline"
# Each table's title, and how it writes a figure.
KINDS = {
    SPEEDUP: ("Decode speed-up over plain", "{:.2f}x"),
    OVER_BASELINE: ("Decode speed-up over {}", "{:.2f}x"),
    "throughput_over_baseline": ("Throughput, prefill included, over {}", "{:.2f}x"),
    "accepted_length_over_baseline": ("Accepted length over {}", "{:.2f}x"),
    "score": ("Score, out of 100", "{:.2f}"),
    "accepted_length": ("Accepted length", "{:.2f}"),
    "decode_rate": ("Decoded tokens a second, for each request", "{:.1f}"),
    "throughput": ("Tokens a second, for the whole batch, prefill included", "{:.1f}"),
}


class Line(NamedTuple):
    data: str
    context: int | None  # the longest prompt
    batch_size: int
    task: str
    figures: Sequence[float | None]  # for each method


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    title: str
    methods: Sequence[str]
    lines: Sequence[Line]
    notes: Sequence[str]

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """Returns the headings and the rows as text. Columns that would say nothing are left out."""
        labels = {
            "data": [line.data for line in self.lines],
            "context": [f"{line.context:,}" if line.context else "" for line in self.lines],
            "batch": [str(line.batch_size) for line in self.lines],
        }
        if any(line.task for line in self.lines):
            labels["task"] = [line.task or ALL_TASKS for line in self.lines]
        labels = {heading: texts for heading, texts in labels.items() if any(texts)}
        write = KINDS[self.name][1].format
        return [*labels, *self.methods], [
            [*texts, *(MISSING if figure is None else write(figure) for figure in line.figures)]
            for line, *texts in zip(self.lines, *labels.values(), strict=True)
        ]


def tabulate(summary: Sequence[Record], records: Callable[[], Iterable[Record]], baseline: str) -> list[Table]:
    """Returns every table that has a figure. `records` is called for each pass, since they may be many."""
    tasks, over_plain = tasks_in(records()), Ratios.over(BASELINE, summary, records())
    over_baseline = over_plain if baseline == BASELINE else Ratios.over(baseline, summary, records())
    lengths = figures_of(summary, "mean_accepted_length")
    figures = {
        SPEEDUP: over_plain.decode,
        "throughput_over_baseline": over_baseline.throughput,
        "score": figures_of(summary, "score"),
        "accepted_length": lengths,
        "decode_rate": figures_of(summary, "decode_tokens_per_second"),
        "throughput": figures_of(summary, "total_tokens_per_second"),
    }
    if baseline != BASELINE:
        figures[OVER_BASELINE] = over_baseline.decode
        figures["accepted_length_over_baseline"] = {
            place: length / base
            for place, length in lengths.items()
            if (base := lengths.get(place._replace(method=baseline)))
        }
    labels = {row["method"]: row["method"] for row in summary}
    labels |= {row["method"]: columns.label(row) for row in summary if "lossless" in row}
    return [
        Table(
            name,
            title.format(baseline),
            list(labels.values()),
            list(lines_of(summary, tasks, list(labels), figures[name])),
            list(notes_on(summary, name)),
        )
        for name, (title, _) in KINDS.items()
        if figures.get(name)
    ]


def tasks_in(records: Iterable[Record]) -> Tasks:
    """Returns each section's tasks, or none if all of its requests have the same."""
    found: dict[Section, set[tuple[str, ...]]] = collections.defaultdict(set)
    for record in records:
        requests = (request for trial in record["trials"] for request in trial.get("requests", ()))
        found[record["data"], record["context"], record["batch_size"]].update(
            tuple(tasks_of(request)) for request in requests
        )
    return {
        section: sorted(set(itertools.chain(*each)) - {WHOLE})
        for section, each in found.items()
        if len(each) > 1
    }


def figures_of(summary: Sequence[Record], key: str) -> dict[Place, float]:
    """A cell with a failed batch has no figures, since they would be of other requests than its neighbours'."""
    return {
        Place(section_of(row), task, row["method"]): part[key]
        for row in summary
        if "error" not in row
        for task, part in (row["groups"] | {WHOLE: row}).items()
        if part.get(key) is not None
    }


def lines_of(
    summary: Sequence[Record], tasks: Tasks, methods: Sequence[str], figures: Mapping[Place, float]
) -> Iterator[Line]:
    """Yields each section's tasks and its whole, then the means of data sets at one context and batch size."""
    wholes: dict[tuple[int, int], list[Line]] = collections.defaultdict(list)
    for section, context in {section_of(row): row["context"] for row in summary}.items():
        data, asked, batch = section
        for task in (*tasks.get(section, ()), WHOLE):
            line = Line(data, context, batch, task, [figures.get(Place(section, task, m)) for m in methods])
            if has_figures(line):
                yield line
        wholes[asked or 0, batch].append(line)
    for (_, batch), lines in sorted(wholes.items()):
        by_method = zip(*(line.figures for line in lines), strict=True)
        means = [None if None in each else statistics.fmean(each) for each in by_method]
        mean = Line(MEAN, max(line.context or 0 for line in lines) or None, batch, WHOLE, means)
        if len(lines) > 1 and has_figures(mean):
            yield mean


def has_figures(line: Line) -> bool:
    return any(figure is not None for figure in line.figures)


def notes_on(summary: Sequence[Record], name: str) -> Iterator[str]:
    if name == "score":
        yield from columns.score_caveats(summary)
    elif not name.startswith("accepted_length"):
        if len({(row["machine"], row["timing"]) for row in summary if "machine" in row}) > 1:
            yield "The cells were not all timed on one machine and version."
        if name == "throughput" and any(row.get("cached_tokens") for row in summary):
            yield "Some prompts were cached, so part of their prefill is left out."
    if failed := dict.fromkeys(row["method"] for row in summary if "error" in row):
        yield f"Some batches failed, so figures may be missing, for: {'; '.join(failed)}."
