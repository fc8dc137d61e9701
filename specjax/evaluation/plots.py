"""A report's plots, as SVG."""

import io
import textwrap
import warnings
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from specjax.evaluation.columns import label
from specjax.evaluation.records import Record

STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
LABEL_WIDTH = 40  # characters
MEASURES = {
    "speedup": "decode speed-up over plain",
    "mean_accepted_length": "accepted length",
    "score": "score",
    "total_tokens_per_second": "tokens a second,\nprefill included",
}
# For each sweep: what its axis shows, that axis's name, and the key that tells its rows of panels apart.
SWEEPS = {
    "context": ("mean_prompt_tokens", "mean prompt tokens", "batch_size"),
    "batch size": ("batch_size", "batch size", "asked_context"),
}


def colour(index: int) -> tuple[float, ...]:
    return matplotlib.colormaps["tab20"](2 * index % 20 + index // 10 % 2)


def wrapped(name: str) -> str:
    """Wraps a method's name over lines. It is never cut, since variants often differ only at their ends."""
    return textwrap.fill(name, LABEL_WIDTH)


def plot_cell(rows: Sequence[Record]) -> str:
    """Plots each method's speed-up with its range over batches, and its acceptance rate by draft position."""
    names = [wrapped(label(row)) for row in rows]
    height = 0.1 + 0.15 * max(len(name.splitlines()) for name in names)
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10, 1.6 + height * len(rows)), layout="constrained")
        speeds, positions = figure.subplots(1, 2)
        for index, row in enumerate(rows):
            if speedup := row.get("speedup"):
                least, most = row["speedup_range"]
                speeds.barh(index, speedup, xerr=[[speedup - least], [most - speedup]], color=colour(index))
            rates = row.get("acceptance_by_position", [])
            positions.plot(range(1, len(rates) + 1), rates, marker="o", markersize=4, color=colour(index))
        speeds.axvline(1, color="black", linewidth=0.8)
        speeds.set_yticks(range(len(rows)), names)
        speeds.set(xlabel=MEASURES["speedup"], ylim=(len(rows) - 0.5, -0.5))
        positions.set(xlabel="position in the draft", ylabel="share of rounds accepting it", ylim=(0, 1.02))
        positions.xaxis.set_major_locator(MaxNLocator(integer=True))
        return to_svg(figure)


def plot_sweep(rows: Sequence[Record], sweep: str) -> str:
    """Plots each measure along contexts or batch sizes, with a row of panels for each value of the other."""
    along, axis_name, other = SWEEPS[sweep]
    measures = [key for key in MEASURES if any(row[key] is not None for row in rows)]
    values, methods = (list(dict.fromkeys(row[key] for row in rows)) for key in (other, "method"))
    names = [wrapped(label(next(row for row in rows if row["method"] == each))) for each in methods]
    legend = 0.3 + 0.2 * sum(len(name.splitlines()) for name in names) / 2
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10, legend + 2.5 * len(values)), layout="constrained")
        grid = figure.subplots(len(values), len(measures), squeeze=False, sharey="col")
        for panels, value in zip(grid, values, strict=True):
            own = [row for row in rows if row[other] == value]
            for axes, measure in zip(panels, measures, strict=True):
                draw_lines(axes, own, methods, along, measure)
                axes.set(xlabel=axis_name, ylabel=MEASURES[measure])
            if value:
                title = f"batch {value}" if sweep == "context" else f"up to {own[0]['context']:,} tokens"
                panels[0].set_title(title, loc="left")
        for axes in grid[0]:
            axes.set_ylim(0, max(1, 1.05 * axes.get_ylim()[1]))
        figure.legend(grid[0, 0].lines, names, loc="outside lower center", ncols=3, frameon=False)
        return to_svg(figure)


def draw_lines(axes: Axes, rows: Sequence[Record], methods: Sequence[str], along: str, measure: str) -> None:
    for index, method in enumerate(methods):
        own = [row for row in rows if row["method"] == method and row[measure] is not None]
        points = [row[along] for row in own], [row[measure] for row in own]
        axes.plot(*points, marker="o", markersize=4, color=colour(index))
    ticks = sorted({round(row[along]) for row in rows})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks], rotation=45 if len(ticks) > 4 else 0)
    axes.minorticks_off()


def to_svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings(action="ignore"):  # The browser has glyphs that Matplotlib's font lacks.
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]
