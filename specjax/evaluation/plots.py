"""A section's plots, as SVG to put in a page."""

import io
import warnings
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from specjax.evaluation.columns import label
from specjax.evaluation.heats import Record

STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def colour(index: int) -> tuple[float, ...]:
    return matplotlib.colormaps["tab20"](2 * index % 20 + index // 10 % 2)


def plot_cell(rows: Sequence[Record]) -> str:
    """Each method's speed-up with the range of its heats, and how far into a draft acceptance reaches."""
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10, 1.6 + 0.25 * len(rows)), layout="constrained")
        speeds, positions = figure.subplots(1, 2)
        for index, row in enumerate(rows):
            if speedup := row.get("speedup"):
                least, most = row["speedup_range"]
                speeds.barh(index, speedup, xerr=[[speedup - least], [most - speedup]], color=colour(index))
            rates = row.get("acceptance_by_position", [])
            positions.plot(range(1, len(rates) + 1), rates, marker="o", markersize=4, color=colour(index))
        speeds.axvline(1, color="black", linewidth=0.8)
        speeds.set_yticks(range(len(rows)), [label(row)[:40] for row in rows])
        speeds.set(xlabel="decode speed-up over plain", ylim=(len(rows) - 0.5, -0.5))
        positions.set(xlabel="position in the draft", ylabel="share of rounds accepting it", ylim=(0, 1.02))
        positions.xaxis.set_major_locator(MaxNLocator(integer=True))
        return to_svg(figure)


def plot_sweep(rows: Sequence[Record], along: str, other: str) -> str:
    """Throughput along batch sizes or contexts, with a panel for each value of the other."""
    panels, methods = (list(dict.fromkeys(row[key] for row in rows)) for key in (other, "method"))
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10, 3.2), layout="constrained")
        for axes, value in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
            for index, method in enumerate(methods):
                own = [
                    row for row in rows if (row[other], row["method"]) == (value, method) and "requests" in row
                ]
                points = [row[along] for row in own], [row["total_tokens_per_second"] for row in own]
                axes.plot(*points, marker="o", markersize=4, color=colour(index), label=method[:40])
            ticks = sorted({row[along] for row in rows})
            axes.set_xscale("log", base=2)
            axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
            title = f"{other.replace('_', ' ')} {value:,}" if value else ""
            axes.set(xlabel=along.replace("_", " "), ylabel="tokens a second", title=title, ylim=(0, None))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
        return to_svg(figure)


def to_svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings(action="ignore"):  # The browser has glyphs that Matplotlib's font lacks.
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]
