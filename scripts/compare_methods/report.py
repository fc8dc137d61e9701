"""Turns the records into the tables and the plot of docs/choosing.md."""

from collections.abc import Iterable, Mapping, Sequence

import matplotlib
from matplotlib.figure import Figure

from scripts.common.timing import Ratio
from scripts.compare_methods.ceilings import Ceilings
from scripts.compare_methods.heats import HEATS, Heat
from specjax import TopPageDrafter, TopTokenDrafter
from specjax.engine.results import accepted_length
from specjax.evaluation.plots import STYLE, to_svg
from specjax.evaluation.records import Record

PLOTTED = "self-drafts", "draft-model", "16-bit", "streamed", "3B", "small"
SHARES = {"sparsespec-l": TopTokenDrafter.share, "aspire": TopPageDrafter.share}


def markdown(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (headings, ["---"] * len(headings), *rows))


def total(records: Iterable[Record], name: str, key: str) -> float:
    return sum(each["methods"][name][key] for each in records)


def per_token(records: Sequence[Record], name: str, key: str) -> float:
    return total(records, name, key) / total(records, name, "emitted")


def speedup(records: Sequence[Record], name: str, baseline: str = "plain") -> Ratio:
    return Ratio.of(*([per_token([each], side, "seconds") for each in records] for side in (baseline, name)))


def by_context(records: Sequence[Record]) -> dict[int, list[Record]]:
    contexts = sorted({each["context"] for each in records})
    return {context: [each for each in records if each["context"] == context] for context in contexts}


def heat_table(heat: Heat, records: Sequence[Record]) -> str:
    groups = by_context(records)
    *shorter, longest = groups.values()

    def row(name: str, baseline: str | None) -> list[object]:
        ratio = speedup(longest, name)
        lengths = (
            accepted_length(*(int(total(each, name, key)) for key in ("accepted", "rounds")))
            for each in groups.values()
        )
        read = "host_bytes_read" if total(longest, name, "host_bytes_read") else "kv_bytes_read"
        return [
            name,
            *(f"{speedup(each, name).median:.2f}" for each in shorter),
            f"**{ratio.median:.2f}** ({ratio.lowest:.2f} to {ratio.highest:.2f})",
            f"{speedup(longest, name, baseline).median:.2f} over {baseline}" if baseline else "",
            ", ".join(f"{each:.2f}" for each in lengths),
            f"{per_token(longest, name, read) / per_token(longest, 'plain', 'kv_bytes_read'):.2f}",
            f"{total(records, name, 'same')} of {len(records)}",
        ]

    plain = ", ".join(f"{1 / per_token(each, 'plain', 'seconds'):.1f}" for each in groups.values())
    headings = "Method", *(f"{each:,}" for each in groups), "Baseline", "Accepted length", "KV read", "Same"
    rows = (row(name, each.baseline) for name, each in heat.methods.items())
    return f"**{heat.title}.** `plain` makes {plain} tokens a second.\n\n{markdown(headings, rows)}"


def cap_rows(heat: Heat, records: Sequence[Record]) -> Iterable[list[object]]:
    fastest = map(min, zip(*(each["ceilings"] for each in records), strict=True))  # Load only slows a pass.
    ceilings, context = Ceilings(*fastest), records[-1]["context"]
    for name, method in heat.methods.items():
        accepted, rejections = (total(records, name, key) for key in ("accepted", "rejections"))
        rate, share = accepted / (accepted + rejections), SHARES[method.settings["method"]]
        most = ceilings.drafting_speed(heat.batch, context, share, rate)
        cap, speed = most / ceilings.plain_speed(heat.batch, context), 1 / per_token(records, name, "seconds")
        yield [
            name,
            f"{rate:.0%}",
            f"{cap:.2f}",
            f"{speedup(records, name).median:.2f}",
            f"{most:.1f}",
            f"{speed:.1f}",
        ]


def tables(results: Mapping[str, Sequence[Record]]) -> str:
    heats = [(heat, results[name]) for name, heat in HEATS.items() if results.get(name)]
    parts = [heat_table(*each) for each in heats]
    if rows := [row for heat, records in heats if heat.has_cap for row in cap_rows(heat, records)]:
        headings = (
            "Method",
            "Drafts accepted",
            "Speed-up at the ceilings",
            "measured",
            "Tokens a second at the ceilings",
            "measured",
        )
        parts.append(f"**The cap in a batch of 3.**\n\n{markdown(headings, rows)}")
    for found in results.get("needles", ()):
        kept = sum(map(min, found["plain"], found["dustin"]))
        parts.append(
            f"**What `dustin` loses.** Of {len(found['plain'])} numbers hidden in 7,680 tokens, 1.7B recalls "
            f"{sum(found['plain'])}. Under `dustin` it recalls {kept} of those, "
            f"and {sum(found['dustin'])} in all.\n"
        )
    for run in results.get("first-token", ()):
        parts.append(
            f"**A stored document.** At 7,680 tokens 1.7B's first token takes {run['cold']:.0f} s, "
            f"and in a second engine {run['warm']:.1f} s, "
            f"which is {run['cold'] / run['warm']:.0f} times sooner. "
            f"The tokens are {'the same' if run['same'] else 'not the same'}.\n"
        )
    machines = "; ".join(sorted({each["machine"] for records in results.values() for each in records}))
    return "\n".join([f"Measured on {machines}.\n", *parts])


def plot(results: Mapping[str, Sequence[Record]]) -> str:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        names = [name for name in PLOTTED if results.get(name)]
        rows = max(1, -(-len(names) // 2))
        figure = Figure(figsize=(9, 3 * rows), layout="constrained")
        for name, axes in zip(names, figure.subplots(rows, 2, sharey=True).flat, strict=False):
            groups = by_context(results[name])
            for method in HEATS[name].methods:
                ratios = [speedup(each, method) for each in groups.values()]
                (line,) = axes.plot(
                    list(groups), [each.median for each in ratios], marker="o", markersize=4, label=method
                )
                bounds = [each.lowest for each in ratios], [each.highest for each in ratios]
                axes.fill_between(list(groups), *bounds, color=line.get_color(), alpha=0.1, linewidth=0)
            axes.axhline(1, color="black", linewidth=0.8)
            axes.set_title(HEATS[name].title, loc="left")
            axes.set_xticks(list(groups), [f"{each:,}" for each in groups])
            axes.legend(frameon=False, loc="upper left")
            axes.set_ylim(0, 3.2)
        figure.supxlabel("tokens of context")
        figure.supylabel("decode speed over plain")
        return to_svg(figure)
