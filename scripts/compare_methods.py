"""Makes the tables and the plot of docs/choosing.md: every method and baseline, on real SmolLM2 weights.

For each table it trains the quick recipes, and then runs `specjax eval`. Repeat the command to resume.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from scripts.common.smollm2 import MEDIUM, SMALL
from specjax import load_tokenizer
from specjax.evaluation import columns
from specjax.evaluation.plots import STYLE, to_svg
from specjax.evaluation.records import Record
from specjax.utils.files import read_text, write_text

ROOT = Path(__file__).resolve().parents[1]
PAGE, PLOT = ROOT / "docs/choosing.md", ROOT / "docs/choosing.svg"
TABLES = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)", re.DOTALL)
QUESTIONS, BOOK = "gsm8k/test.jsonl", "books/sherlock_holmes.txt"
TRAINING = {"hspec": "gsm8k/train.jsonl", "dflash": "gsm8k/train.jsonl", "memory": "books/frankenstein.txt"}
PASSAGES, PASSAGE = 3, 3072
SYSTEMS = {"specstream", "hspec", "dustin", "sparsespec-l", "aspire", "memory"}
SHOWN = "speedup", "mean_accepted_length", "kv_bytes_per_token", "kv_bytes_held", "agreement"


class Panel(NamedTuple):
    title: str
    arguments: list[object]
    methods: list[str]
    to_train: list[str]


def specjax(*arguments: object, folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "specjax", *map(str, arguments)], check=True, cwd=folder)


def train(method: str, data: Path, out: Path) -> None:
    recipe = ["--config", ROOT / f"configs/{method}-quick.yaml", "--set", "responses_file=responses.jsonl"]
    specjax("train", method, *recipe, "--data", data / TRAINING[method], "--out", method, folder=out)


def summaries(book: Path) -> str:
    tokenizer = load_tokenizer(SMALL)
    ids = tokenizer.encode(read_text(book))
    starts = (len(ids) * at // (PASSAGES + 1) for at in range(1, PASSAGES + 1))
    passages = (tokenizer.decode(ids[start : start + PASSAGE]) for start in starts)
    return "".join(
        json.dumps({"prompt": f"{text}\n\nSummarise the passage above."}) + "\n" for text in passages
    )


def panels(data: Path) -> dict[str, Panel]:
    trained = [f"{name} drafter={name} draft_length=3" for name in ("dflash", "hspec")]
    streamed = "specstream offload=always offload_chunk=512"
    return {
        "long": Panel(
            f"360M with 135M, summarising {PASSAGE:,} tokens",
            ["--model", MEDIUM, "--draft-model", SMALL, "--data", "summaries.jsonl", "--max-tokens", 96],
            [
                *("draft", "memory drafter=memory", "dustin", f"{streamed} full_restore=true", streamed),
                *("window", "sparsespec-l", "aspire", "auto"),
            ],
            ["memory"],
        ),
        "short": Panel(
            "135M alone, on GSM8K",
            ["--model", SMALL, "--data", data / QUESTIONS, "--limit", 12, "--max-tokens", 128],
            ["ngram", *trained, "auto drafter=hspec"],
            ["hspec", "dflash"],
        ),
    }


def short_name(row: Record) -> str:
    name = "full restore" if "full_restore" in row["method"] else row["method"].split()[0]
    return columns.label(row | {"method": name})


def table(title: str, rows: list[Record]) -> str:
    shown = [column for key in SHOWN for column in columns.COLUMNS if column.key == key]
    lines = [["Method", "range", *(each.heading for each in shown)], ["---"] * (2 + len(shown))]
    for row in rows:
        spread = "{:.2f} to {:.2f}".format(*row["speedup_range"])
        lines.append([short_name(row), spread, *(each.of(row) for each in shown)])
    text = "".join(f"| {' | '.join([name, first, spread, *rest])} |\n" for name, spread, first, *rest in lines)
    return f"\n**{title}.** `plain` makes {rows[0]['decode_tokens_per_second']:.0f} tokens a second.\n\n{text}"


def plot(results: dict[str, list[Record]]) -> str:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        heights = [len(rows) for rows in results.values()]
        figure = Figure(figsize=(9, 1.4 + 0.27 * sum(heights)), layout="constrained")
        grid = figure.subplots(len(results), 2, sharex="col", sharey="row", height_ratios=heights)
        for (title, rows), (speeds, lengths) in zip(results.items(), grid, strict=True):
            for row in rows:
                name, speedup, (least, most) = short_name(row), row["speedup"], row["speedup_range"]
                colour = "tab:blue" if name.split()[0] in SYSTEMS else "darkgrey"
                speeds.barh(name, speedup, xerr=[[speedup - least], [most - speedup]], color=colour)
                lengths.barh(name, row["mean_accepted_length"], color=colour)
            speeds.axvline(1, color="black", linewidth=0.8)
            speeds.set_title(title, loc="left")
            speeds.invert_yaxis()
        speeds.set_xlabel("decode speed over plain, on two CPU cores")
        lengths.set_xlabel("accepted length")
        return to_svg(figure)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.compare_methods", description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder")
    parser.add_argument("--out", type=Path, default=Path("runs/methods"), help="for the drafters and results")
    arguments = parser.parse_args()
    data, out = arguments.data.resolve(), arguments.out.resolve()
    if missing := sorted(name for name in {QUESTIONS, BOOK, *TRAINING.values()} if not (data / name).is_file()):
        parser.error(f"{data} lacks {', '.join(missing)}")
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / "summaries.jsonl", summaries(data / BOOK))

    results = {}
    for name, panel in panels(data).items():
        for method in panel.to_train:
            train(method, data, out)
        methods = [word for method in panel.methods for word in ("--method", method)]
        specjax("eval", *panel.arguments, *methods, "--out", name, folder=out)
        results[panel.title] = list(map(json.loads, read_text(out / name / "summary.jsonl").splitlines()))
    tables = "".join(table(*each) for each in results.items())
    write_text(PAGE, TABLES.sub(f"{tables}\n", read_text(PAGE)))
    write_text(PLOT, plot(results))


if __name__ == "__main__":
    main()
