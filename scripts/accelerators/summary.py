"""Writes a report as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from scripts.accelerators.jobs import Row
from scripts.accelerators.methods import ACCEPTANCE
from scripts.accelerators.stored import Report

SCRIPTED = (
    "**Scripted acceptance.** The weights are random, so a die decides which drafts are kept, at the rates in "
    "the last table. A round's cost is measured. Tokens a second hold only for those rates."
)
OUTCOMES = {"error": "failed", "does_not_fit": "does not fit", "missing": "not timed"}
TRIALS = {"loops_in_graphs": "Loops inside CUDA graphs", "zero_copy": "Zero copy"}


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if value < 999 else f"{value:,.0f}"
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    if lines := [[*map(shown, row), *[""] * (len(headings) - len(row))] for row in rows]:
        body = (f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *lines))
        yield "\n".join([f"### {title}", "", *body])


def trouble(row: Row) -> str | None:
    return next((outcome for key, outcome in OUTCOMES.items() if key in row), None)


def over(value: float | None, baseline: float | None) -> float | None:
    return value / baseline if value and baseline else None


def attention(report: Report) -> Iterator[str]:
    copy = report.rows.get("doctor", {}).get("copy_gigabytes_per_second")
    times = report.rows.get("torch", {}).get("times", [])
    torch = {(each["context"], each["queries"]): each["microseconds"] for each in times}

    def cells(row: Row) -> list[Any]:
        key, share = (row["context"], row["queries"]), over(row.get("gigabytes_per_second"), copy)
        others = (row.get(f"{name}_microseconds") for name in ("cudnn", "xla", "int8", "with_scores"))
        ours = trouble(row) or row["specjax_microseconds"]
        return [*key, ours, share and f"{share:.0%}", torch.get(key, "not timed"), *others]

    headings = "Context", "Queries", "specjax", "Of copy", "PyTorch", "cuDNN", "XLA", "int8 KV", "With scores"
    yield from table("Attention, in microseconds a layer", headings, map(cells, report.table("attention")))


def prefill(report: Report) -> Iterator[str]:
    def lines(row: Row) -> Iterator[list[Any]]:
        if trouble(row):
            yield [row["model"], None, trouble(row)]
        for each in row.get("prompts", ()):
            tokens, seconds = each["tokens"], each["seconds"]
            yield [row["model"], tokens, seconds or "does not fit", over(tokens, seconds)]

    rows = (line for row in report.table("prefill") for line in lines(row))
    yield from table("Prefill", ("Model", "Prompt", "Seconds", "Tokens a second"), rows)


def rounds(report: Report) -> Iterator[str]:
    def cells(row: Row, plain: Row) -> list[Any]:
        if trouble(row):
            return [row["method"], trouble(row)]
        time, speed = row["milliseconds"], row["scripted_tokens_per_second"]
        measured = time, over(time, plain.get("milliseconds")), row["drafts"]
        scripted = row["scripted_accepted_length"], speed, over(speed, plain.get("scripted_tokens_per_second"))
        return [row["method"] + " (lossy)" * (not row["lossless"]), *measured, *scripted]

    groups: dict[tuple[str, int, int], list[Row]] = {}
    for row in report.table("rounds"):
        groups.setdefault((row["model"], row["context"], row["batch"]), []).append(row)
    if groups:
        yield SCRIPTED
    measured = "Method", "ms a round", "Cost over `plain`", "Drafts"
    scripted = "Scripted: tokens a round", "tokens a second", "over `plain`"
    for (model, context, batch), rows in groups.items():
        plain = next((row for row in rows if row["method"] == "plain"), {})
        title = f"{model} at {context:,} tokens, batch {batch}"
        yield from table(title, (*measured, *scripted), (cells(row, plain) for row in rows))


def matmul(report: Report) -> Iterator[str]:
    def cells(row: Row) -> list[Any]:
        names = "int8_microseconds", "int4_microseconds", "int4_gigabytes_per_second", "int4_error"
        first = trouble(row) or row["bfloat16_microseconds"]
        return [f"{row['columns']} x {row['depth']}", row["rows"], first, *map(row.get, names)]

    headings = "Matrix", "Rows", "bfloat16", "int8", "int4", "int4: GB/s", "error"
    yield from table("Matmuls, in microseconds", headings, map(cells, report.table("matmul")))


def training(report: Report) -> Iterator[str]:
    def cells(row: Row) -> list[Any]:
        if trouble(row):
            return [row["method"], row["model"], trouble(row)]
        step, speed = (
            f"{row['sequences']} x {row['length']:,}",
            row["sequences"] * row["length"] / row["seconds"],
        )
        return [row["method"], row["model"], step, row["seconds"], speed, row["gigabytes"]]

    headings = "Method", "Model", "Tokens in the step", "Seconds", "Tokens a second", "GB"
    yield from table("A step of training", headings, map(cells, report.table("training")))


def version_2(report: Report) -> Iterator[str]:
    for name in ("attention", "matmul", "auto", "streaming", "rounds"):
        rows = (report.version_2 or {}).get(name, [])
        keys = list(dict.fromkeys(key for row in rows for key in row))
        yield from table(f"From version 2, unscripted: {name}", keys, ([*map(row.get, keys)] for row in rows))


def gaps(report: Report) -> Iterator[str]:
    reasons = (
        (name, outcome, " ".join(row[kind].replace("|", " ").split())[:200])
        for name, row in report.rows.items()
        for kind, outcome in OUTCOMES.items()
        if kind in row
    )
    yield from table("Rows with no figure", ("Row", "Outcome", "Why"), reasons)


def rates(report: Report) -> Iterator[str]:
    headings = "Method", "Rate for each draft", "From an accepted length of", "With drafts, at most", "Source"
    rows = ((name, each.rate, *each) for name, each in ACCEPTANCE.items() if report.table("rounds"))
    yield from table("Scripted rates, from real weights on a CPU", headings, rows)


def summarize(report: Report) -> str:
    opening = f"Measured on {report.device}, with {'tiny models and ' * report.small}random weights."
    if "versions" in (doctor := report.rows.get("doctor", {})):
        copy, link = (shown(doctor[f"{each}_gigabytes_per_second"]) for each in ("copy", "link"))
        opening += f" It ran jax {doctor['versions']['jax']}."
        opening += f" A copy runs at {copy} GB/s, and one from the host at {link}."
    verdicts = (f" {name}: {run[key]}." for key, name in TRIALS.items() for run in report.runs if run.get(key))
    opening += "".join(dict.fromkeys(verdicts))
    sections = attention, prefill, rounds, matmul, training, version_2, gaps, rates
    return "\n\n".join([opening, *(text for section in sections for text in section(report))])
