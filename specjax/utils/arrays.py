"""Checks arrays that users pass: their dtypes and shapes always, and their values unless they are traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from specjax.utils.errors import SpecjaxError, quoted


class Domain(NamedTuple):
    """The values that an argument may hold."""

    wording: str
    dtypes: tuple[type, ...] = (jnp.integer, jnp.floating)
    holds: Callable[[np.ndarray], np.ndarray] = np.isfinite

    @classmethod
    def integers(cls, low: int, high: int, wording: str = "whole numbers") -> "Domain":
        return cls(f"{wording} from {low} to {high}", (jnp.integer,), lambda x: (x >= low) & (x <= high))

    def has_dtype(self, array: Array | np.ndarray) -> bool:
        return any(jnp.issubdtype(array.dtype, each) for each in self.dtypes)


INTEGERS = Domain("whole numbers", (jnp.integer,))


def describe(value: object) -> str:
    if isinstance(value, jax.Array | np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    is_plain = isinstance(value, str | int | float | np.generic | list | None)
    return quoted(value) if is_plain else f"a {type(value).__name__}"


def as_array(value: Any) -> Array | np.ndarray:
    """Returns a value as an array, without moving it to a device or casting it.

    A value that is no array, such as a ragged list, gets the dtype `object`.
    """
    if isinstance(value, jax.Array):
        return value
    try:
        is_traced = isinstance(value, list | tuple) and not all(map(is_known, jax.tree.leaves(value)))
        return jnp.asarray(value) if is_traced else np.asarray(value)
    except (TypeError, ValueError):
        return np.array(None)


def is_known(value: object) -> bool:
    """Whether this process can read the value now, which it cannot if it is traced or on another host."""
    if isinstance(value, jax.core.Tracer):
        return False
    return not isinstance(value, jax.Array) or value.is_fully_addressable or value.is_fully_replicated


def check_values(name: str, array: Array | np.ndarray, domain: Domain) -> None:
    if domain.has_dtype(array) and is_known(array):
        values = np.asarray(jax.device_get(array))
        if (wrong := values[~domain.holds(values)]).size:
            raise SpecjaxError(f"{name} takes {domain.wording}, not {wrong[0]}")


def checked(name: str, value: Any, domain: Domain) -> Array | np.ndarray:
    if not domain.has_dtype(array := as_array(value)):
        raise SpecjaxError(f"{name} takes {domain.wording}, not {describe(value)}")
    check_values(name, array, domain)
    return array


def checked_rows(name: str, value: Any, domain: Domain, batch: int) -> Array | np.ndarray:
    """Checks that an argument is one value, or one for each row, and returns it as an array."""
    if (array := checked(name, value, domain)).shape not in ((), (1,), (batch,)):
        raise SpecjaxError(
            f"{name} must be one value or one a row, of shape [{batch}], not {list(array.shape)}"
        )
    return array
