"""`specjax doctor`."""

import collections
import dataclasses
import os
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from specjax.cli.environment import defaults
from specjax.cli.output import write_json
from specjax.diagnostics.devices import Diagnosis, diagnose
from specjax.diagnostics.graphs import try_flags
from specjax.diagnostics.zero_copy import try_zero_copy
from specjax.utils.cards import first_card
from specjax.utils.progress import stderr_console

RESULT_VERSION = 1


def doctor(
    backend: Annotated[str, typer.Option(metavar="NAME", help="The kernels to check.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the devices and backends, then check and time each kernel. Exits with 1 if one is wrong."""
    graphs = zero_copy = None
    if card := first_card(os.environ):
        with stderr_console().status("Trying loops inside CUDA graphs"):
            graphs = try_flags(card, os.environ)
        with stderr_console().status("Trying attention on pinned host memory"):
            zero_copy = try_zero_copy(card, {**os.environ, **defaults(os.environ, decodes=True)})
    with stderr_console().status("Checking the kernels"):
        found = diagnose(backend)
    if as_json:
        trials = {"loops_in_graphs": graphs, "zero_copy": zero_copy}
        write_json({"version": RESULT_VERSION, **dataclasses.asdict(found), **trials})
    else:
        show(found, graphs, zero_copy)
    if not all(check.passed for check in found.checks):
        raise typer.Exit(1)


def show(found: Diagnosis, graphs: str | None = None, zero_copy: str | None = None) -> None:
    console, copy = Console(markup=False, highlight=False), found.copy_gigabytes_per_second
    devices = ", ".join(f"{count} x {kind}" for kind, count in collections.Counter(found.devices).items())
    console.print(f"jax {found.versions['jax']} on {devices}, {found.free_bytes / 1e9:.1f} GB free\n")
    backends = Table("backend", "", box=None, pad_edge=False)
    for name, status in found.backends.items():
        backends.add_row(name, "checked below" if name == found.backend else status)
    kernels = Table(
        f"kernel, {found.context} tokens", "result", "error", "GB/s", "of copy", box=None, pad_edge=False
    )
    kernels.add_row("plain copy", "", "", f"{copy:.1f}", "")
    for check in found.checks:
        speed = check.gigabytes_per_second
        result = "ok" if check.passed else "WRONG"
        kernels.add_row(check.kernel, result, f"{check.error:.0e}", f"{speed:.1f}", f"{speed / copy:.0%}")
    console.print(backends, "", kernels)
    if graphs:
        console.print(f"\nLoops inside CUDA graphs: {graphs}")
    if zero_copy:
        console.print(f"Zero-copy reads of host memory: {zero_copy}")
