"""Which rows each part of the report has. The most important come first."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from scripts.accelerators.attention import attention_job
from scripts.accelerators.cells import Cell
from scripts.accelerators.jobs import Job, Row, unprepared
from scripts.accelerators.matmul import matmul_job
from scripts.accelerators.methods import IDLE_AUTO, OTHER_STREAMING, RESIDENT
from scripts.accelerators.prefill import prefill_job
from scripts.accelerators.rounds import round_job
from scripts.accelerators.sizes import Batch, Pair, Sizes
from scripts.accelerators.training import training_job
from specjax.diagnostics.devices import diagnose
from specjax.utils.free_memory import link_speed
from specjax_kernels import Backend

# The parts of a wave compile together, so that one with few programs does not leave the cores idle.
WAVES = (("attention", "prefill"), ("aims",), ("training", "matmul", "rounds"), ("qwen", "streaming", "auto"))
PARTS = tuple(itertools.chain(*WAVES))
AIMED = "plain", "sparsespec-l", "dustin", "draft"


def examine() -> Row:
    found = diagnose()
    wrong = [check.kernel for check in found.checks if not check.passed]
    row = dataclasses.asdict(found) | {"link_gigabytes_per_second": link_speed() / 1e9}
    return row | ({"error": f"these kernels gave wrong results: {', '.join(wrong)}"} if wrong else {})


DOCTOR = unprepared("doctor", {}, examine, seconds=0)


def jobs_by_part(sizes: Sizes, backend: Backend) -> dict[str, list[Job]]:
    """A row may be in several parts. Each has the rounds of `plain` that it is compared with."""

    def rounds(pair: Pair, methods: Iterable[str], batches: Sequence[Batch]) -> list[Job]:
        cells = (Cell(pair, *each) for each in itertools.product(methods, batches))
        return [round_job(cell, sizes, backend) for cell in cells]

    def everywhere(pair: Pair, methods: Sequence[str]) -> list[Job]:
        return rounds(pair, methods, sizes.batched) + rounds(pair, methods, sizes.alone)

    llama, qwen, for_qwen = sizes.llama, sizes.qwen, sizes.qwen_methods or (*RESIDENT, "specstream")
    others = ["plain", *(each for each in RESIDENT if each not in AIMED)]
    return {
        "attention": [
            attention_job(*each, sizes, backend) for each in itertools.product(sizes.contexts, sizes.widths)
        ],
        "prefill": [prefill_job(llama.target, sizes.prompts)],
        "aims": rounds(llama, AIMED, sizes.batched),
        "training": [training_job(each, backend) for each in sizes.training],
        "matmul": [
            matmul_job(*matrix, rows, sizes, backend) for matrix in sizes.matrices for rows in sizes.matmul_rows
        ],
        "rounds": everywhere(llama, others) + rounds(llama, AIMED, sizes.alone),
        "qwen": [*everywhere(qwen, for_qwen), prefill_job(qwen.target, sizes.prompts)],
        "streaming": everywhere(llama, ["plain", "specstream"])
        + rounds(llama, OTHER_STREAMING, sizes.restored),
        "auto": rounds(llama, ["plain", IDLE_AUTO], sizes.short),
    }
