"""Two kinds of frozen dataclass: pytrees of arrays, and parts that are static under `jit`."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Marks a field of a `pytree` as metadata rather than data."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree(cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def part(cls: type[T]) -> type[T]:
    """A hashable value with no leaves, so `jit` needs no `static_argnums` for it."""
    frozen: Any = dataclasses.dataclass(frozen=True)(cls)
    return jax.tree_util.register_static(frozen)
