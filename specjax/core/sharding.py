"""Runs a function of a batch on the caller's mesh, so that each device computes only its own rows."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh
from jaxtyping import Array, Int

from specjax.core.state import Params
from specjax.models.parallel import AXIS, REPLICATED
from specjax.models.transformer import Model
from specjax.utils.errors import SpecjaxError

if TYPE_CHECKING:
    from specjax.core.arguments import Requests

SPARE_AXIS = "specjax_spare"
Tree = TypeVar("Tree")
Axes: TypeAlias = tuple[str, ...]
# Each row of the result depends only on the weights and on the same row of the requests.
RowWise: TypeAlias = Callable[[Params, "Requests"], Tree]


def data_parallel(run: RowWise[Tree]) -> RowWise[Tree]:
    """Wraps `run` in one `shard_map`, which divides the rows over every axis that does not split the model.

    Each copy of the model then loops until its own rows end, and never waits for another copy. The wrapper
    also turns off `check_vma` for `run`, whose loops start from constants that the check would refuse.
    """

    def on_mesh(params: Params, requests: "Requests") -> Tree:
        if (mesh := find_mesh(params, requests)) is None:
            return run(params, requests)
        model_axes = (AXIS,) if params.target.parallel.devices > 1 else ()
        if free := free_axes(mesh):
            axes = tuple(axis for axis in free if axis not in model_axes)
            result = divide_rows(run, mesh, axes, params, requests)
        elif mesh.are_all_axes_manual and not is_vma_checked():
            result = run(params, requests)
        else:
            result = on_spare_axis(run, mesh, params.target.parallel.mesh)(params, requests)
        varying = tuple(axis for axis in varying_axes((params, requests)) if axis not in model_axes)
        return lax.pcast(result, varying, to="varying")

    return on_mesh


def divide_rows(
    run: RowWise[Tree], mesh: Mesh | AbstractMesh, axes: Axes, params: Params, requests: "Requests"
) -> Tree:
    """Pads the batch until it divides over the mesh's `axes`, and runs each device's rows."""
    batch, by_row = len(requests.lengths), jax.P(axes or None)
    padded = with_idle_rows(requests, -batch % math.prod(mesh.shape[axis] for axis in axes))
    padded = with_row_axes(padded, tuple(axis for axis in axes if axis in mesh.explicit_axes), mesh)
    specs = jax.tree.map(lambda node: weight_spec(node, mesh), params, is_leaf=is_model), by_row
    per_device = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=by_row, check_vma=False)
    return jax.tree.map(lambda leaf: leaf[:batch], replicated(per_device(params, padded)))


def on_spare_axis(
    function: Callable[..., Tree], mesh: Mesh | AbstractMesh, placed: Mesh | None = None
) -> Callable[..., Tree]:
    """Wraps `function` in a `shard_map` without `check_vma`, even if the caller has taken every axis.

    Only a `shard_map` can turn that check off, and it needs an axis. One of size 1 compiles to nothing. Without
    the devices of `placed`, JAX would lower it for the mesh from `jax.set_mesh`, which lacks that axis.
    """
    own = mesh.abstract_mesh
    names, kinds = (*own.axis_names, SPARE_AXIS), (*own.axis_types, AxisType.Auto)
    wider: Mesh | AbstractMesh = own.update(axis_sizes=(*own.axis_sizes, 1), axis_names=names, axis_types=kinds)
    if placed is not None:
        wider = Mesh(placed.devices[..., None], names, kinds)
    unchecked = jax.shard_map(function, mesh=wider, in_specs=REPLICATED, out_specs=REPLICATED, check_vma=False)

    def call(*args: Any) -> Tree:
        with jax.sharding.use_abstract_mesh(wider.abstract_mesh):
            result = unchecked(*args)
        return jax.reshard(result, jax.NamedSharding(own, REPLICATED))

    return call


def find_mesh(params: Params, requests: "Requests") -> Mesh | AbstractMesh | None:
    """Returns the mesh that is in force or that the arguments lie on, and checks that the model fits it."""
    parallel, context = params.target.parallel, jax.sharding.get_abstract_mesh()
    meshes = [context, *(jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((requests, params)))]
    if (mesh := next((each for each in meshes if not each.empty), None)) is None:
        return parallel.mesh
    parallel.check_mesh(mesh)
    if parallel.devices > 1 and AXIS in varying_axes(requests):
        raise SpecjaxError(f"the model is split over the {AXIS!r} axis, so shard the rows over other axes")
    for model in filter(is_model, jax.tree.leaves(params, is_leaf=is_model)):
        if AXIS in mesh.manual_axes and len(model.norm) != model.config.hidden_size:
            raise SpecjaxError(
                "each device in shard_map must get only its own share of the model; pass params as an "
                "argument, with jax.tree.map(lambda x: x.sharding.spec, params) in in_specs"
            )
    return parallel.mesh if context.empty and parallel.mesh is not None else mesh


def check_stepwise(params: Params, requests: "Requests") -> None:
    """Checks that `prefill` and `step` can run here. Unlike `generate`, they have no `shard_map` round them."""
    find_mesh(params, requests)
    if varying_axes((params, requests)):
        raise SpecjaxError("prefill and step need check_vma=False inside shard_map; generate does not")


def free_axes(mesh: Mesh | AbstractMesh) -> Axes:
    """Returns the axes that a new `shard_map` would take, which a caller's `shard_map` or `vmap` has not."""
    taken: list[str] = []

    def look() -> None:
        taken.extend(jax.sharding.get_abstract_mesh().manual_axes)

    # JAX has no other public way to tell which explicit axes a `vmap` is mapping over.
    jax.eval_shape(on_spare_axis(look, mesh))
    return tuple(axis for axis in mesh.axis_names if axis in taken and axis not in mesh.manual_axes)


def is_model(node: object) -> bool:
    return isinstance(node, Model)


def weight_spec(node: object, mesh: Mesh | AbstractMesh) -> jax.P:
    """Returns the partition spec of some weights.

    A model may be split, unless the caller's `shard_map` has done that. All other weights are replicated.
    """
    return node.parallel.spec if isinstance(node, Model) and AXIS not in mesh.manual_axes else REPLICATED


def with_idle_rows(requests: "Requests", count: int) -> "Requests":
    """Appends rows of length 0, which generate nothing."""
    if count == 0:
        return requests
    padded = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf[-1:].repeat(count, axis=0)]), requests)
    return padded._replace(lengths=jnp.pad(requests.lengths, (0, count)))


def first_row(rows: Any, seed: Any, batch: int) -> Int[Array, ""] | None:
    """Inside a caller's `shard_map`, returns how many rows on other devices come first and share the seed.

    With `check_vma`, the types say along which axes the rows differ and the seed does not. Without it, that is
    assumed of every axis but `model`.
    """
    if is_vma_checked():
        axes = tuple(axis for axis in varying_axes(rows) if axis not in varying_axes(seed))
    else:
        axes = tuple(axis for axis in jax.sharding.get_abstract_mesh().manual_axes if axis != AXIS)
    return lax.axis_index(axes) * batch if axes else None


def is_vma_checked() -> bool:
    """Whether this is inside a `shard_map` with `check_vma`, where a device's index is typed as varying."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return bool(manual and varying_axes(lax.axis_index(manual)))


def varying_axes(tree: Any) -> Axes:
    """Returns the manual axes along which `check_vma` knows that some leaf differs between devices."""
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(axis for axis in manual if any(axis in each.manual_axis_type.varying for each in types))


def row_axes(array: Any) -> Axes:
    """Returns the explicit mesh axes that an array's first axis is sharded over."""
    first = jax.typeof(array).sharding.spec[0] if isinstance(array, jax.Array) else None
    return (first,) if isinstance(first, str) else first or ()


def with_row_axes(tree: Tree, axes: Axes, mesh: Mesh | AbstractMesh | None = None) -> Tree:
    """Shards each array's first axis over these explicit axes. The mesh is by default the arrays' own."""
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    if not (axes or any(any(each.spec) for each in shardings)):
        return tree
    mesh = mesh or next(each.mesh for each in shardings if not each.mesh.empty)
    sharding = jax.NamedSharding(mesh, jax.P(axes) if axes else REPLICATED)
    return jax.tree.map(lambda leaf: jax.reshard(leaf, sharding) if isinstance(leaf, jax.Array) else leaf, tree)


def replicated(tree: Tree) -> Tree:
    """Gathers arrays that are sharded over explicit axes, so that code that knows no mesh can combine them."""
    return with_row_axes(tree, ())
