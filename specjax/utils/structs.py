"""Frozen dataclasses: pytrees of arrays, and parts that are static under `jit`."""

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
def checked_pytree(cls: type[T]) -> type[T]:
    """Makes a pytree dataclass whose `__post_init__` runs only when a user constructs one.

    JAX skips it when it rebuilds the pytree, since the leaves may then be anything.
    """
    frozen: Any = dataclasses.dataclass(frozen=True)(cls)
    names = [field.name for field in dataclasses.fields(frozen)]

    def flatten(instance: T) -> tuple[list[Any], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(instance, name)) for name in names], None

    def unflatten(_: None, children: Any) -> T:
        instance = object.__new__(frozen)
        vars(instance).update(zip(names, children, strict=True))
        return instance

    jax.tree_util.register_pytree_with_keys(frozen, flatten, unflatten)
    return frozen


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def part(cls: type[T]) -> type[T]:
    """Makes a frozen dataclass that is a pytree with no leaves, so `jit` needs no `static_argnums` for it."""
    frozen: Any = dataclasses.dataclass(frozen=True)(cls)
    return jax.tree_util.register_static(frozen)
