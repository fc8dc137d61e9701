"""Reads facts from the text of a compiled program, whose instructions stand in the order that they run."""

import math
import re
from collections.abc import Collection


def is_attention(line: str) -> bool:
    return "custom-call(" in line and "specjax_attention" in line


def count_calls(text: str, *kernels: str) -> int:
    """Counts the calls of these kernels, or of all of ours, in a compiled or a lowered program."""
    return len(re.findall(rf"custom[-_]call.*specjax_(?:{'|'.join(kernels)})", text))


def sorted_lengths(text: str) -> set[int]:
    """The last axes of the floats that a compiled or a lowered program sorts, or takes the top k of."""
    sorts = filter(
        re.compile(r' sort\(| topk\(|hlo\.top_k|target="[^"]*(?:Sort|TopK)').search, text.splitlines()
    )
    shapes = re.findall(r"f\d\d\[(?:\d+,)*(\d+)\]|(\d+)xb?f\d\d>", "\n".join(sorts))
    return {int(compiled or lowered) for compiled, lowered in shapes}


def most_converted(lowered: str) -> int:
    """The most integers that one operation of a lowered program turns into floats, outside its kernels."""
    shapes = re.findall(r"stablehlo\.convert .*\(tensor<([\dx]+)xu?i\d+>\) -> tensor<[\dx]+xb?f\d+>", lowered)
    return max((math.prod(map(int, shape.split("x"))) for shape in shapes), default=0)


def copies_any(text: str, sizes: Collection[int]) -> bool:
    """Whether it copies a bfloat16 array with one of these numbers of elements.

    A pool is never the result of a concatenation, though two joined matrices may happen to have its size.
    """
    copied = re.findall(r"= \(?bf16\[([\d,]+)\]\S* (?:copy|transpose|reshape)\((?!%concatenate)", text)
    return any(math.prod(map(int, shape.split(","))) in sizes for shape in copied)


def count_reading_host(text: str, kernel: str) -> int:
    """Counts the calls of one of our kernels that have an operand in host memory, which is memory space 5."""
    on_host = set(re.findall(r"(%\S+) = \w+\[[\d,]*\]\{[^}]*S\(5\)\}", text))
    calls = re.findall(rf"custom-call\(([^)]*)\).*specjax_{kernel}", text)
    return sum(not on_host.isdisjoint(re.findall(r"%[^\s,]+", operands)) for operands in calls)


def count_fetches(text: str) -> int:
    """Counts the slices and the copies that are started on an array in host memory."""
    return len(re.findall(r"%(?:dynamic-slice|slice|copy)-start\S* = .*S\(5\)", text))


def computes_on_host(text: str) -> bool:
    """XLA marks so any operation of its own on an array in host memory, other than a transfer."""
    return '_xla_compute_type="host"' in text


def count_overlapped_kernels(text: str) -> int:
    """Counts the kernels between the start and the end of a transfer from the host, memory space 5."""
    in_flight: set[str] = set()
    overlapped = 0
    for line in text.splitlines():
        if started := re.match(r"\s*(%\S+) = .*S\(5\).* (?:dynamic-slice|fusion|async)-start\(", line):
            in_flight.add(started[1])
        elif ended := re.search(r"-done\((%[^\s,)]+)", line):
            in_flight.discard(ended[1])
        overlapped += is_attention(line) and bool(in_flight)
    return overlapped
