"""Remembers on which cards a feature has passed `specjax doctor`'s trial.

A fault there can abort the process or spoil its CUDA context, so each trial has a process of its own.
"""

import contextlib
import importlib.metadata
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

from specjax.utils.cards import Card
from specjax_kernels.cache import BLOCK, Cache, checksum
from specjax_kernels.host import cache_folder

SECONDS = 180
PASSED = b"passed, version 1\n"


class Trial(NamedTuple):
    """A verdict holds for one kind of card, one driver, one jaxlib and these `conditions`."""

    name: str  # of its folder in the cache
    conditions: tuple[str, ...] = ()

    @property
    def verdicts(self) -> Cache:
        return Cache(cache_folder() / self.name, r"[0-9a-f]{16}\.verdict", 64 * BLOCK)

    def entry(self, card: Card) -> str:
        tried = card.name, card.driver, importlib.metadata.version("jaxlib"), self.conditions
        return f"{checksum(repr(tried).encode())}.verdict"

    def has_passed(self, card: Card) -> bool:
        return self.verdicts.read(self.entry(card)) == PASSED

    def run(self, module: str, card: Card, environment: Mapping[str, str]) -> str:
        """Runs a module that exits with 0 to pass, records the verdict and describes it.

        Call it before this process takes the card.
        """
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", module],
                env={**environment, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
                capture_output=True,
                text=True,
                errors="replace",
                timeout=SECONDS,
            )
            fault = (
                f"ended with status {done.returncode}: {last_line(done.stderr)}" if done.returncode else None
            )
        except subprocess.TimeoutExpired:
            fault = f"took over {SECONDS} seconds"
        with contextlib.suppress(OSError):
            self.verdicts.write(self.entry(card), b"failed\n" if fault else PASSED)
        if fault:
            return f"off, since the trial {fault}"
        if not self.has_passed(card):
            return f"off, since {self.verdicts.folder} cannot be written"
        return f"on: {figures}" if (figures := last_line(done.stdout)) else "on"


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]


ZERO_COPY = Trial("zero-copy")
