"""specjax's kernels: one interface, `Backend`, with an implementation for each platform.

This package is internal. Programs import `specjax`.
"""

from specjax_kernels.pages import Pool, Rows, stored_dtype, write
from specjax_kernels.partial import Partial, merge
from specjax_kernels.reference import Backend, Weight
from specjax_kernels.selection import select_backend

__all__ = ["Backend", "Partial", "Pool", "Rows", "Weight", "merge", "select_backend", "stored_dtype", "write"]
