"""specjax's kernels: one interface, `Backend`, with an implementation for each platform.

This package is internal. Programs import `specjax`.
"""

from specjax_kernels.pages import (
    PAGE_SIZE,
    Pool,
    Rows,
    Selection,
    from_stored,
    select_heads,
    select_pages,
    skip_pages,
    write,
)
from specjax_kernels.partial import Partial, merge
from specjax_kernels.reference import Backend, Weight, attend_block, contract
from specjax_kernels.selection import BACKENDS, select_backend

__all__ = [
    "BACKENDS",
    "PAGE_SIZE",
    "Backend",
    "Partial",
    "Pool",
    "Rows",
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
