"""Makes the tables and the plot of docs/choosing.md, with real weights. Repeat the command to resume."""

import argparse
import gc
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from scripts.common.smollm2 import LARGE
from scripts.compare_methods import checks, report
from scripts.compare_methods.ceilings import measure_ceilings
from scripts.compare_methods.heats import BOOKS, HEATS
from scripts.compare_methods.running import Bench, run_heat
from specjax.engine.rounding import Rounding
from specjax.engine.settings import Settings
from specjax.engine.source import load_sources
from specjax.evaluation.machine import describe_machine
from specjax.evaluation.records import Record
from specjax.utils.files import read_text, write_text
from specjax_kernels import INT4

ROOT = Path(__file__).resolve().parents[2]
PAGE, PLOT = ROOT / "docs/choosing.md", ROOT / "docs/choosing.svg"
TABLES = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)", re.DOTALL)
CHECKS = {"first-token": checks.first_token, "needles": checks.needles}
SECTIONS = "first-token", *HEATS, "needles"


def train_adaptor(data: Path, out: Path) -> None:
    recipe = "--config", ROOT / "configs/memory-quick.yaml", "--data", data / "books/frankenstein.txt"
    subprocess.run(
        [sys.executable, "-m", "specjax", "train", "memory", *map(str, recipe), "--out", "memory"],
        check=True,
        cwd=out,
    )


def measure(section: str, done: list[Record], data: Path, out: Path) -> Iterator[Record]:
    """Yields the section's records that are not `done` yet."""
    if section in CHECKS:
        yield from () if done else [CHECKS[section](Bench(LARGE, data, out))]
        return
    heat, found = HEATS[section], {(each["context"], each["turn"]) for each in done}
    every = [(context, turn) for context, turns in heat.contexts.items() for turn in range(turns)]
    if not (missing := [each for each in every if each not in found]):
        return
    if "memory" in heat.methods:
        train_adaptor(data, out)
    bench = Bench(heat.model, data, out)
    for record in run_heat(bench, heat, missing):
        if heat.has_cap:
            copy = INT4 if all("int4" in each.settings for each in heat.methods.values()) else None
            record["ceilings"] = measure_ceilings(
                load_sources([bench.target], Settings(), Rounding(copy=copy)).target
            )
        yield record


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.compare_methods", description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder")
    parser.add_argument("--out", type=Path, default=Path("runs/methods"), help="for the prefills and results")
    parser.add_argument("--only", nargs="*", choices=SECTIONS, default=SECTIONS, help="the sections to measure")
    arguments = parser.parse_args()
    data, out = arguments.data.resolve(), arguments.out.resolve()
    if missing := [name for book in BOOKS if not (data / (name := f"books/{book}.txt")).is_file()]:
        parser.error(f"{data} lacks {', '.join(missing)}")
    out.mkdir(parents=True, exist_ok=True)

    paths = {section: out / f"{section}.json" for section in SECTIONS}
    results: dict[str, list[Record]] = {
        section: json.loads(read_text(path)) if path.exists() else [] for section, path in paths.items()
    }
    for section in arguments.only:
        for record in measure(section, results[section], data, out):
            results[section].append(record | {"machine": describe_machine()})
            write_text(paths[section], json.dumps(results[section]))
        gc.collect()  # The next section needs the memory of this one's engines.
        print(report.tables({section: results[section]}), flush=True)
    write_text(PAGE, TABLES.sub(lambda _: f"\n{report.tables(results)}\n", read_text(PAGE)))
    write_text(PLOT, report.plot(results))


if __name__ == "__main__":
    main()
