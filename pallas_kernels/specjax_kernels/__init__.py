"""specjax's kernels: one interface, `Backend`, with an implementation for each platform.

This package is internal. Programs import `specjax`.
"""

from specjax_kernels.blockwise import Reduce
from specjax_kernels.dense import attend_block, contract
from specjax_kernels.experts import EXPERT_COLUMNS
from specjax_kernels.pages import PAGE_SIZE, Pool, Selection, from_stored, select_heads, write
from specjax_kernels.partial import Partial, Running, Scoring, merge
from specjax_kernels.quantized import INT4, INT8, LEAST_GROUP, MOST_GROUP, Prequantized, Quantization, Quantized
from specjax_kernels.reference import Backend, RmsNorm, Weight
from specjax_kernels.rows import NO_PAGE, Rows, select_pages, skip_pages
from specjax_kernels.selection import BACKENDS, select_backend

__all__ = [
    "BACKENDS",
    "EXPERT_COLUMNS",
    "INT4",
    "INT8",
    "LEAST_GROUP",
    "MOST_GROUP",
    "NO_PAGE",
    "PAGE_SIZE",
    "Backend",
    "Partial",
    "Pool",
    "Prequantized",
    "Quantization",
    "Quantized",
    "Reduce",
    "RmsNorm",
    "Rows",
    "Running",
    "Scoring",
    "Selection",
    "Weight",
    "attend_block",
    "contract",
    "from_stored",
    "merge",
    "select_backend",
    "select_heads",
    "select_pages",
    "skip_pages",
    "write",
]
