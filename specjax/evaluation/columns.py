"""A summary's rows as text, for the terminal and for the report."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from specjax.evaluation.heats import Record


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
    Column("total_tokens_per_second", "total tok/s", "{:.1f}".format, True),
    Column("ttft_seconds", "TTFT", duration, True),
    Column("tpot_seconds", "time a token", duration, True),
    Column("kv_bytes_held", "KV held", size),
    Column("host_bytes_held", "on the host", lambda count: size(count) if count else ""),
    Column("kv_bytes_per_token", "KV read a token", size),
    Column("compile_seconds", "compile", lambda seconds: duration(seconds) if seconds else ""),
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


def place(row: Record) -> str:
    context = f", {row['context']:,} tokens" if row["context"] else ""
    return f"{row['data']}{context}, batch {row['batch_size']}"


def sections(summary: Sequence[Record]) -> Iterator[tuple[str, list[Record]]]:
    return ((title, list(rows)) for title, rows in itertools.groupby(summary, place))
