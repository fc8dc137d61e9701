"""Exports functions that call `generate`, through `jax.export`.

JAX can serialize only the pytree types that are registered with it, and a trained drafter's are Flax's while a
user's own drafter may have any. So an exported function takes a flat list of arrays. The list is filed under a
digest of the pytrees that it came from, so that a call with another model or other kernels can be refused.
"""

import hashlib
import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any

import jax

from specjax.core.generate import Generation
from specjax.utils.arrays import describe
from specjax.utils.errors import SpecjaxError
from specjax_kernels.cpu.build import HANDLERS

# JAX refuses these custom calls by default, since their interfaces may change between versions.
KERNELS = (*HANDLERS, "__gpu$xla.gpu.triton", "triton_kernel_call_ffi")

jax.export.register_pytree_node_serialization(
    Generation,
    serialized_name="specjax.Generation",
    serialize_auxdata=lambda _: b"1",
    deserialize_auxdata=lambda _: (),
)


def export(
    function: Callable[..., Any], *args: Any, platforms: Sequence[str] | None = None
) -> jax.export.Exported:
    """Traces `function(*args)` into a program that can be serialized. Run it with `call_exported`.

    Args:
        function: It returns a `Generation` or arrays. Give it the weights as an argument, or the program will
            hold a copy of them.
        args: Examples of its arguments. A `jax.ShapeDtypeStruct` may stand for any array.
        platforms: As for `jax.export.export`.
    """
    key, leaves = flattened(args)
    structure = jax.tree.structure(args)
    checks = [jax.export.DisabledSafetyCheck.custom_call(name) for name in KERNELS]
    flat = jax.jit(lambda arguments: function(*jax.tree.unflatten(structure, arguments[key])))
    return jax.export.export(flat, platforms=platforms, disabled_checks=checks)({key: leaves})


def call_exported(exported: jax.export.Exported, *args: Any) -> Any:
    """Calls a program from `export`, with arguments of the structure, shapes and dtypes of its examples."""
    if not isinstance(exported, jax.export.Exported):
        raise SpecjaxError(f"pass the result of export or of jax.export.deserialize, not {describe(exported)}")
    key, leaves = flattened(args)
    expected: object = exported.in_tree
    if expected != jax.tree.structure((({key: leaves},), {})):
        raise SpecjaxError(
            "this program was exported for other arguments or by another version of specjax; load the same "
            "kind of model with the same options, or export it again"
        )
    return exported.call({key: leaves})


def flattened(args: tuple[Any, ...]) -> tuple[str, list[Any]]:
    """Returns a digest of all that is static in the arguments and of specjax's version, and their arrays."""
    leaves, structure = jax.tree.flatten(args)
    description = f"specjax {importlib.metadata.version('specjax')} {structure}"
    return hashlib.sha256(description.encode()).hexdigest(), leaves
