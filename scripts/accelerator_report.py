"""Measures this machine's accelerator, with random weights at Qwen3-8B shapes and no network.

It runs the doctor, times our attention beside cuDNN's and XLA's and our rounded matmuls beside bfloat16's,
times each method's rounds in the engine's bursts, and times streamed history beside a full restore.
"""

import argparse
import dataclasses
import itertools
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parents[1] / folder) for folder in ("", "pallas_kernels", "train")]
import jax

from scripts.accelerators.attention import time_attention
from scripts.accelerators.matmul import time_matmul
from scripts.accelerators.rounds import auto_cases, round_cases, streaming_cases, time_cases
from scripts.accelerators.sizes import FULL, SMALL, Sizes
from scripts.common.random_models import model_config, random_model
from specjax.cli.doctor import show
from specjax.diagnostics.devices import diagnose
from specjax.utils.files import write_text
from specjax.utils.free_memory import link_speed
from specjax_kernels import Backend, select_backend

RESULT_VERSION = 2
SECTIONS = ("attention", "matmul", "auto", "streaming", "rounds")


def with_baselines(rows: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields every second row, with the time of the row before it as its baseline."""
    for baseline, row in zip(rows, rows, strict=True):
        before = baseline["milliseconds"]
        yield row | {"baseline_milliseconds": before, "round_speedup": before / row["milliseconds"]}


def measure(sections: Sequence[str], backend: Backend, sizes: Sizes) -> Iterator[tuple[str, dict[str, Any]]]:
    if "attention" in sections:
        yield from (("attention", row) for row in time_attention(backend, sizes))
    if "matmul" in sections:
        yield from (("matmul", row) for row in time_matmul(backend, sizes))
    makers = {"auto": auto_cases, "streaming": streaming_cases, "rounds": round_cases}
    cases = {section: list(make(sizes)) for section, make in makers.items() if section in sections}
    if not cases:
        return
    models = [random_model(model_config(name, sizes.layers), backend) for name in sizes.models]
    rows = time_cases([case for own in cases.values() for case in own], models)
    for section, own in cases.items():
        measured = itertools.islice(rows, len(own))
        yield from ((section, row) for row in (measured if section == "rounds" else with_baselines(measured)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("accelerator_report.json"))
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script on a CPU")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    arguments = parser.parse_args()
    if jax.default_backend() == "cpu" and not arguments.small:
        parser.error("JAX sees no accelerator; install the cuda or tpu extra, or pass --small")
    if not arguments.out.parent.is_dir():
        parser.error(f"the folder {arguments.out.parent} does not exist")
    sizes, backend, start = SMALL if arguments.small else FULL, select_backend(), time.perf_counter()

    found = diagnose()
    show(found)
    report: dict[str, Any] = {
        "version": RESULT_VERSION,
        "models": sizes.models,
        "doctor": dataclasses.asdict(found),
        "link_gigabytes_per_second": link_speed() / 1e9,
    }
    for section, row in measure(arguments.only, backend, sizes):
        shown = (
            f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in row.items()
        )
        print(f"{section}:", *shown, flush=True)
        report.setdefault(section, []).append(row)
        # It is written after every row, so that a run which is cut short keeps what it has measured.
        write_text(arguments.out, json.dumps(report | {"seconds": time.perf_counter() - start}, indent=1))
    print(f"Wrote {arguments.out} after {time.perf_counter() - start:.0f} s")
    sys.exit(not all(check.passed for check in found.checks))


if __name__ == "__main__":
    main()
