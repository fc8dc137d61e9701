"""The count of a round's waits and launches, on dumps cut down from real programs."""

import textwrap

import pytest

from scripts.compilation.launches import Counts, count_round

BURST = """\
001: kCopy         [source | next=002 (1)] kCopy
002: kWhile        [prev=001 (1) | sink ]
condition:
    003: kCustomKernel [source | sink] kernel=loop_and_fusion
  body:
    000: kCommandBuffer [source | next=006 (1)]
        004: kCustomKernel [source | next=005 (1)] kernel=gemm_fusion_dot
        005: kCustomKernel [prev=004 (1) | sink] kernel=specjax_attention
    006: kWhile        [prev=000 (1) | next=009 (1)]
condition:
        007: kCustomKernel [source | sink] kernel=wrapped_compare
      body:
        008: kCustomKernel [source | sink] kernel=wrapped_add
    009: kConditional  [prev=006 (1) | sink]
      false_branch:
        010: kConditional  [source | sink]
          false_branch:
            011: kCopy [source | sink] kCopy
          true_branch:
      true_branch:
        012: kCustomKernel [source | sink] kernel=input_reduce_fusion
"""


def test_each_predicate_outside_a_graph_is_a_wait():
    counted = count_round(BURST)
    assert counted.least == Counts(waits=3, launches=4, kernels=5)
    assert counted.once == Counts(waits=4, launches=6, kernels=7)
    assert counted.figures == {"Waits": "3-4", "Launches": "4-6", "All kernels": "5-7"}
    assert all(counted.faults.values())


def test_a_burst_inside_one_graph_needs_the_host_for_no_round():
    inside = textwrap.indent(BURST, "    ", lambda line: line != "condition:\n")
    counted = count_round(f"000: kCommandBuffer [source | sink]\n{inside}")
    assert counted.once == Counts(waits=0, launches=0, kernels=7)
    assert not any(counted.faults.values())


def test_a_dump_with_no_loop_is_refused():
    with pytest.raises(ValueError, match="no loop of rounds"):
        count_round(BURST.splitlines()[0])
