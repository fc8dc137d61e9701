"""Measures this machine's accelerator, with random weights at 8B models' shapes and no network.

It saves each row at once, resumes from that file, and prints Markdown. See docs/accelerator_report.md.
"""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parents[1] / folder) for folder in ("", "pallas_kernels", "train")]
import jax

from scripts.accelerators.attention import time_torch
from scripts.accelerators.jobs import INTERRUPTED, Job, Row, run_wave
from scripts.accelerators.parts import DOCTOR, PARTS, WAVES, jobs_by_part
from scripts.accelerators.sizes import FULL, SMALL
from scripts.accelerators.stored import Report, read_report
from scripts.accelerators.summary import summarize, trouble
from specjax import SpecjaxError
from specjax.cli.environment import defaults
from specjax.diagnostics import graphs
from specjax.diagnostics.zero_copy import try_zero_copy
from specjax.engine.compilation import enable_compilation_cache
from specjax.utils.cards import first_card
from specjax.utils.progress import say
from specjax.utils.verdicts import ZERO_COPY
from specjax_kernels import select_backend


def parse(given: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("accelerator_report.json"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--minutes", type=float, default=25, help="start no row that should end later than this"
    )
    parser.add_argument("--again", action="store_true", help="measure the rows that the file already has too")
    parser.add_argument("--summary", action="store_true", help="only print the file as Markdown")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try it on a CPU; implies --again")
    arguments = parser.parse_args(given)
    if not arguments.out.parent.is_dir():
        parser.error(f"the folder {arguments.out.parent} does not exist")
    if not arguments.minutes > 0:
        parser.error("--minutes must be over 0")
    return arguments


def set_up_card(streams: bool) -> Row:
    """Runs `specjax doctor`'s trials, and sets XLA up as the command does. JAX must not have started."""
    run, card = {"jax": jax.__version__}, first_card(os.environ)
    checkout = {"PYTHONPATH": os.pathsep.join(sys.path)}  # A trial's process has to find the packages too.
    if card:
        is_known = graphs.TRIAL.has_passed(card) and graphs.are_open(os.environ.get("XLA_FLAGS", ""))
        run["loops_in_graphs"] = "on" if is_known else graphs.try_flags(card, os.environ | checkout)
    os.environ.update(defaults(os.environ, decodes=True))
    if card and streams and not ZERO_COPY.has_passed(card):
        run["zero_copy"] = try_zero_copy(card, os.environ | checkout)
    return {**run, "variables": {name: value for name, value in os.environ.items() if name.startswith("XLA_")}}


def measure(arguments: argparse.Namespace) -> int:
    start, path, small = time.monotonic(), arguments.out, arguments.small
    stored = read_report(path) if path.exists() else None
    sizes, again, torch = SMALL if small else FULL, arguments.again or small, None
    if "attention" in arguments.only and (again or not stored or "times" not in stored.rows.get("torch", {})):
        torch = time_torch(sizes, "cpu" if small else "cuda")
    run = set_up_card("streaming" in arguments.only)
    if jax.default_backend() == "cpu" and not small:
        raise SpecjaxError("JAX sees no accelerator; install the cuda or tpu extra, or pass --small")
    report = stored or Report(jax.devices()[0].device_kind, small)
    report.check_same(jax.devices()[0].device_kind, small, path)
    report.runs.append(run)
    if torch:
        report.rows["torch"] = {"table": "torch"} | torch
    if not small:
        enable_compilation_cache()  # A run that is killed then keeps its programs.

    def record(job: Job, row: Row) -> None:
        report.rows[job.name] = {"table": job.table} | job.key | row
        run["seconds"] = time.monotonic() - start
        report.write(path)
        if row.get("error") != INTERRUPTED:
            say(f"{run['seconds']:4.0f} s  {job.name}: {trouble(row) or 'done'}")

    parts = {
        name: jobs for name, jobs in jobs_by_part(sizes, select_backend()).items() if name in arguments.only
    }
    waves = [[DOCTOR], *([job for name in wave for job in parts.get(name, ())] for wave in WAVES)]
    waves = [list({job.name: job for job in wave}.values()) for wave in waves]
    wanted = list({job.name: job for wave in waves for job in wave}.values())
    for job in wanted * again:
        report.rows.pop(job.name, None)
    # What failed in an earlier run goes last, since it may end this one too.
    failed, deadline = report.failed(wanted), start + 60 * arguments.minutes
    for wave in waves:
        run_wave(report.untried(wave), record, deadline)
    run_wave(failed, record, deadline)

    print(summarize(report))
    if left := [f"{len(jobs)} of {name}" for name, own in parts.items() if (jobs := report.untried(own))]:
        say(f"There was no time for these rows: {', '.join(left)}. Run it again to go on.")
    return int(bool(report.failed(wanted) or "error" in (torch or {}) or (small and left)))


def main(given: Sequence[str] | None = None) -> int:
    arguments = parse(given)
    try:
        if not arguments.summary:
            return measure(arguments)
        print(summarize(read_report(arguments.out)))
        return 0
    except SpecjaxError as error:
        say(f"error: {error}")
        return 2


if __name__ == "__main__":
    sys.exit(main())
