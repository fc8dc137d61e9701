"""A summary's rows as text, for the terminal and for the report."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from specjax.evaluation.longbench import EVEN_GROUP
from specjax.evaluation.records import OLD_TIMING, Record

Section: TypeAlias = tuple[str, int | None, int]  # the data, the context that was asked for, and the batch size


def size(count: float) -> str:
    return next(
        f"{count / unit:.3g} {name}"
        for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B"))
        if count >= unit or unit == 1
    )


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


class Column(NamedTuple):
    key: str
    heading: str
    write: Callable[[float], str]
    is_brief: bool = False  # it also goes to the terminal

    def of(self, row: Record) -> str:
        return "" if row.get(self.key) is None else self.write(row[self.key])


COLUMNS = (
    Column("requests", "requests", str),
    Column("mean_rows_decoding", "mean rows", "{:.1f}".format, True),
    Column("total_tokens_per_second", "total tok/s", "{:.1f}".format, True),
    Column("ttft_seconds", "TTFT", duration, True),
    Column("tpot_seconds", "time a token", duration, True),
    Column("kv_bytes_held", "KV held", size),
    Column("host_bytes_held", "on the host", lambda count: size(count) if count else ""),
    Column("kv_bytes_per_token", "KV read a token", size),
    Column("compile_seconds", "compile", lambda seconds: duration(seconds) if seconds else ""),
    Column("cut_answers", "cut", lambda count: str(count) if count else "", True),
    Column("score", "score", "{:.2f}".format, True),
    Column("agreement", "same as plain", "{:.0%}".format, True),
    Column("largest_logit_gap", "logit gap", "{:.3g}".format),
    Column("total_speedup", "with prefill", "{:.2f}x".format, True),
    Column("mean_accepted_length", "accepted length", "{:.2f}".format, True),
    Column("speedup", "speed-up", "{:.2f}x".format, True),
)


def filled(rows: Sequence[Record]) -> list[Column]:
    return [column for column in COLUMNS if any(map(column.of, rows))]


def label(row: Record) -> str:
    return row["method"] + ("" if row.get("lossless", True) else " (lossy)")


def section_of(row: Record) -> Section:
    return row["data"], row["asked_context"], row["batch_size"]


def title(rows: Sequence[Record]) -> str:
    """Returns a section's title: its data, the lengths that its prompts really had, and its batch size."""
    (data, asked, batch), lengths = section_of(rows[0]), ""
    if asked:
        ends = [end for row in rows for end in row.get("prompt_tokens_range", ())] or [asked]
        lengths = ", " + f"{min(ends):,} to " * (min(ends) < max(ends)) + f"{max(ends):,} tokens"
    return f"{data}{lengths}, batch {batch}"


def sections(summary: Sequence[Record]) -> Iterator[tuple[str, list[Record]]]:
    for _, group in itertools.groupby(summary, section_of):
        rows = list(group)
        yield title(rows), rows


def prompt_caveat(rows: Sequence[Record]) -> Iterator[str]:
    if any(row.get("own_prompts") for row in rows):
        yield (
            "These scores differ from published ones, since the prompts are not LongBench's own; "
            "set `templates` to use those."
        )


def score_caveats(rows: Sequence[Record]) -> Iterator[str]:
    yield from prompt_caveat(rows)
    with_even = (row for row in rows if EVEN_GROUP in row.get("groups", ()))
    if any(row["groups"][EVEN_GROUP]["requests"] < row["requests"] for row in with_even):
        yield "The score leaves out LongBench-E, which has groups of its own."


def caveats(rows: Sequence[Record]) -> Iterator[str]:
    """Yields what a reader must know before comparing a section's figures with others."""
    yield from score_caveats(rows)
    if any(row.get("cached_tokens") for row in rows):
        yield "Some prompts were cached, so TTFT and total tok/s leave out part of their prefill."
    if copies := max(row.get("copies", 0) for row in rows):
        yield f"Rows that had no request and ran a copy of another, which is timed but not scored: {copies}."
    if split := next((row for row in rows if row.get("other_timings")), None):
        yield (
            f"Times are of {split['timed_requests']} of the {split['requests']} requests; "
            "the others ran on another machine or version, and are kept apart."
        )
    if any(row.get("timing") == OLD_TIMING for row in rows):
        yield "These times are from an older specjax, which may have decoded fewer rows at once than the batch."
