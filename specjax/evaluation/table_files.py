"""Writes a table as CSV and as LaTeX. Names come from users' files, and stay text in both."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from specjax.evaluation.ownership import CSV_HEADINGS, LATEX_MARK
from specjax.evaluation.records import VERSION
from specjax.evaluation.tables import KINDS, Table
from specjax.utils.errors import printable

TABLES = "tables"
TABLE_PATHS = tuple(f"{TABLES}/{name}.{suffix}" for name in KINDS for suffix in ("csv", "tex"))
FORMULA_STARTS = ("=", "+", "-", "@")
LATEX_SPECIALS = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # The `\\` before a row would take them as its own.
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",  # The default text font has only curly ones.
        "\N{EN DASH}": r"\textendash{}",
    }
)


def table_files(tables: Iterable[Table]) -> dict[str, str]:
    """Returns each file's text, by its path in the evaluation's folder."""
    return {
        f"{TABLES}/{table.name}.{suffix}": write(table)
        for table in tables
        for suffix, write in {"csv": to_csv, "tex": to_latex}.items()
    }


def spelt_out(text: str) -> str:
    """Spells out control characters and lone surrogates, which no file of text can hold."""
    return printable(text.encode(errors="backslashreplace").decode())


def csv_text(text: str) -> str:
    """Puts an apostrophe before what a spreadsheet would run as a formula."""
    return "'" * text.lstrip().startswith(FORMULA_STARTS) + spelt_out(text)


def to_csv(table: Table) -> str:
    rows: list[Sequence[object]] = [(*CSV_HEADINGS, *table.methods)]
    rows += [(VERSION, table.title, *labels, *figures) for *labels, figures in table.lines]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([csv_text(each) if isinstance(each, str) else each for each in row] for row in rows)
    return text.getvalue()


def latex_text(text: str) -> str:
    escaped = " ".join(spelt_out(text).split()).translate(LATEX_SPECIALS)
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # Doubled, they would be joined into a dash or a quote.


def to_latex(table: Table) -> str:
    """Returns a float that shrinks to the page's width. Headings have a word on each line, as some are long."""
    headings, rows = table.cells()
    stacks = (r"\shortstack[r]{" + r"\\".join(map(latex_text, each.split())) + "}" for each in headings)
    alignment = "l" * (len(headings) - len(table.methods)) + "r" * len(table.methods)
    lines = [
        f"{LATEX_MARK}, version {VERSION}. It needs graphicx. Each run writes it again, so edit a copy.",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{latex_text(' '.join([f'{table.title}.', *table.notes]))}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\hline",
        " & ".join(stacks) + r" \\",
        r"\hline",
        *(" & ".join(map(latex_text, row)) + r" \\" for row in rows),
        r"\hline",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
