"""Counts what the host does in one round of a burst that is compiled for a GPU.

It reads the thunks that XLA dumps once it has gathered them into command buffers, which run as CUDA graphs.
Outside one, the host launches each kernel, and waits to read back each loop's and each conditional's
predicate. The dump does not show a loop's constant trip count, which needs no wait, so such loops count too.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

MOST_WAITS = 3  # in a greedy round


class Thunk(NamedTuple):
    kind: str
    parts: list[list["Thunk"]]  # a loop's condition and body, a conditional's branches, or a graph's contents


class Counts(NamedTuple):
    waits: int = 0
    launches: int = 0  # of kernels and of graphs, by the host
    kernels: int = 0  # and copies, in a graph or not


class Round(NamedTuple):
    """Every conditional takes its smallest branch, as it does for greedy rows with no penalties."""

    least: Counts  # if no loop inside the round turns
    once: Counts  # if each turns once

    @property
    def figures(self) -> dict[str, object]:
        spans = (
            str(low) if low == high else f"{low}-{high}"
            for low, high in zip(self.least, self.once, strict=True)
        )
        return dict(zip(("Waits", "Launches", "All kernels"), spans, strict=True))

    @property
    def faults(self) -> dict[str, bool]:
        return {
            "waits too often": self.once.waits > MOST_WAITS,
            "waits for each draft": self.once.waits > self.least.waits,
        }


def read_dump(folder: Path) -> str:
    """Returns the thunks of the one program that was compiled with this folder as `xla_dump_to`."""
    (path,) = folder.glob("*thunk_sequence_after_thunk_passes.txt")
    return path.read_text()


def parse(dump: str) -> list[Thunk]:
    """A thunk belongs to the last one that is indented less. A label begins that one's next part."""
    program = Thunk("Program", [[]])
    enclosing = [(-1, program)]
    for indent, kind, label in re.findall(r"^( *)(?:\d+: k(\w+)|(\w+): *$)", dump, re.MULTILINE):
        while label != "condition" and enclosing[-1][0] >= len(indent):  # That label is never indented.
            enclosing.pop()
        parts = enclosing[-1][1].parts
        if label or not parts:
            parts.append([])
        if kind:
            parts[-1].append(Thunk(kind, []))
            enclosing.append((len(indent), parts[-1][-1]))
    return program.parts[0]


def total(counts: Iterable[Counts]) -> Counts:
    return Counts(*map(sum, zip(*counts, strict=True)))


def size(thunks: Iterable[Thunk]) -> int:
    return sum((thunk.kind != "CommandBuffer") + sum(map(size, thunk.parts)) for thunk in thunks)


def count(thunks: Iterable[Thunk], turns: int, on_host: bool) -> Counts:
    def one(thunk: Thunk) -> Counts:
        parts = [min(thunk.parts, key=size)] if thunk.kind == "Conditional" else thunk.parts
        inside = [count(part, turns, on_host and thunk.kind != "CommandBuffer") for part in parts]
        if thunk.kind == "While":
            condition, body = inside
            return total([Counts(waits=on_host), condition] * (turns + 1) + [body] * turns)
        if thunk.kind == "Conditional":
            return total([Counts(waits=on_host), *inside])
        if thunk.kind == "CommandBuffer":
            return total([Counts(launches=on_host), *inside])
        return total(inside) if inside or thunk.kind.endswith("Done") else Counts(0, on_host, 1)

    return total(map(one, thunks))


def outer_loops(thunks: Iterable[Thunk], on_host: bool = True) -> Iterator[tuple[Thunk, bool]]:
    for thunk in thunks:
        if thunk.kind == "While":
            yield thunk, on_host
        elif thunk.kind == "CommandBuffer":
            yield from outer_loops(thunk.parts[0], False)


def count_round(dump: str) -> Round:
    """Counts one turn of the burst's loop, which is the largest of the outer ones."""
    loops = list(outer_loops(parse(dump)))
    if not loops:
        raise ValueError("the dump has no loop of rounds; it is not a burst's, or XLA has changed its format")
    loop, on_host = max(loops, key=lambda found: size(found[:1]))
    thunks = [thunk for part in loop.parts for thunk in part]
    least, once = (total([Counts(waits=on_host), count(thunks, turns, on_host)]) for turns in (0, 1))
    return Round(least, once)
