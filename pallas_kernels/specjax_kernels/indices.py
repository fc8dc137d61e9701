"""The kernels index with int32, whatever JAX's default integer is."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

P = ParamSpec("P")
R = TypeVar("R")


def with_int32_indices(kernel: Callable[P, R]) -> Callable[P, R]:
    """Calls a kernel in 32-bit mode, with its int64 arguments narrowed.

    In 64-bit mode, `arange` and sums give int64, as do the constants inside a Pallas kernel.
    """

    def narrowed(leaf: Any) -> Any:
        return leaf.astype(np.int32) if getattr(leaf, "dtype", None) == np.int64 else leaf

    @functools.wraps(kernel)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        args, kwargs = jax.tree.map(narrowed, (args, kwargs))
        with jax.enable_x64(False):
            return kernel(*args, **kwargs)

    return call
