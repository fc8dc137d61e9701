"""Tensor parallelism: each device on a mesh's `model` axis holds a share of the heads, MLP and vocabulary.

Every array of such a model, and every KV pool, is the devices' own arrays joined along the first axis. So one
partition spec fits them all, whatever layout a backend packs its weights in. The mesh's other axes hold copies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from specjax.models.config import ModelConfig
from specjax.utils.arrays import describe
from specjax.utils.errors import SpecjaxError
from specjax.utils.hosts import host_count
from specjax.utils.structs import part

AXIS = "model"
SHARDED, REPLICATED = PartitionSpec(AXIS), PartitionSpec()
BY_HEAD = PartitionSpec(None, None, AXIS)  # for arrays whose third axis is of heads
BY_KV_HEAD = PartitionSpec(None, AXIS)  # for one layer's scores
Function = TypeVar("Function", bound=Callable[..., Any])


class Share(NamedTuple):
    """A device takes `[start, stop)` of an axis, and pads it with zeros up to `size`."""

    start: int
    stop: int
    size: int

    def times(self, factor: int) -> "Share":
        return Share(self.start * factor, self.stop * factor, self.size * factor)


def even_share(total: int, parts: int, index: int) -> Share:
    size = -(-total // parts)
    return Share(min(index * size, total), min((index + 1) * size, total), size)


def chosen_devices(tensor_parallel: int, mesh: Mesh | None) -> int | Mesh:
    """Returns whichever of a loader's two options the caller gave."""
    if mesh is None:
        return tensor_parallel
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise SpecjaxError(f"mesh must be a Mesh of devices, as from jax.make_mesh, not {describe(mesh)}")
    if tensor_parallel != 1:
        raise SpecjaxError(f"give mesh or tensor_parallel, not both; a mesh's {AXIS!r} axis splits the model")
    return mesh


def make_mesh(devices: int | Mesh) -> Mesh | None:
    """Puts a number of devices on a `model` axis. One device needs no mesh, and a mesh is returned as it is."""
    if isinstance(devices, Mesh):
        return devices
    if not 1 <= devices <= jax.device_count():
        raise SpecjaxError(
            f"tensor_parallel is {devices}, but JAX sees {jax.device_count()} device(s); lower it"
        )
    if host_count() > 1 and devices != jax.device_count():
        raise SpecjaxError(f"across hosts every device takes part; set tensor_parallel to {jax.device_count()}")
    if devices == 1:
        return None
    if devices < jax.device_count():
        return Mesh(np.array(jax.devices()[:devices]), (AXIS,))
    return jax.make_mesh((devices,), (AXIS,), (AxisType.Auto,))  # In the order of their links.


def describe_mesh(mesh: Mesh | AbstractMesh) -> str:
    axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
    return ", ".join(f"{name}={size} ({kind.name})" for name, size, kind in axes)


@part
class TensorParallel:
    """How one model is divided among devices. Any number works, since a short share is padded with zeros."""

    config: ModelConfig
    mesh: Mesh | None = None

    @property
    def devices(self) -> int:
        """The number of devices that share one copy of the model."""
        return 1 if self.mesh is None else self.mesh.shape.get(AXIS, 1)

    @property
    def spec(self) -> PartitionSpec:
        """How the model's weights lie on the mesh."""
        return REPLICATED if self.devices == 1 else SHARDED

    def check_mesh(self, mesh: Mesh | AbstractMesh) -> None:
        """Refuses any mesh but the model's own, on which a `shard_map` may have made some axes manual."""
        if self.mesh is None:
            return
        kinds = zip(mesh.axis_types, self.mesh.axis_types, strict=False)
        same_kinds = all(theirs in (ours, AxisType.Manual) for theirs, ours in kinds)
        if mesh.shape_tuple != self.mesh.shape_tuple or not same_kinds:
            raise SpecjaxError(
                f"the model was loaded on the mesh {describe_mesh(self.mesh)}, but is used on "
                f"{describe_mesh(mesh)}; pass that mesh to load_model as mesh="
            )

    def heads(self, device: int = 0) -> tuple[Share, Share]:
        """Returns a device's share of the query heads, and its share of the KV heads."""
        kv_heads, group = self.config.num_kv_heads, self.config.num_heads // self.config.num_kv_heads
        copies = self.devices // kv_heads
        if copies <= 1:
            share = even_share(kv_heads, self.devices, device)
            return share.times(group), share
        # With too few KV heads, each is copied to several devices, which share out its queries.
        kv = even_share(kv_heads, kv_heads, device // copies)
        within = even_share(group, copies, device % copies)
        start, stop = (kv.start * group + each * (kv.stop - kv.start) for each in within[:2])
        return Share(start, stop, within.size), kv

    def mlp(self, device: int = 0) -> Share:
        return even_share(self.config.intermediate_size, self.devices, device)

    def expert(self, device: int = 0) -> Share:
        """Returns a device's share of each expert's MLP."""
        return even_share(self.config.experts.size if self.config.experts else 0, self.devices, device)

    def vocabulary(self, device: int = 0) -> Share:
        return even_share(self.config.vocab_size, self.devices, device)

    def per_device(self, function: Function, takes: Any, gives: Any) -> Function:
        """Makes `function` run on each device's own share of its arguments, whose specs are `takes`.

        Inside a `shard_map` over the `model` axis, as in `generate`, all code already sees only its device's
        share. So whatever combines the heads of several devices must use a collective from this class.
        """
        context = jax.sharding.get_abstract_mesh()
        if self.mesh is None or AXIS in context.manual_axes or (self.devices == 1 and context.manual_axes):
            return function
        if self.devices == 1:
            takes = gives = REPLICATED
        mesh = self.mesh if context.empty else context
        return jax.shard_map(function, mesh=mesh, in_specs=takes, out_specs=gives, check_vma=False)

    def device(self) -> Int[Array, ""] | int:
        return 0 if self.devices == 1 else lax.axis_index(AXIS)

    def own_heads(self, x: Float[Array, "batch width heads *rest"]) -> Float[Array, "batch width own *rest"]:
        """Takes this device's query heads from an array that holds all of them."""
        return self._own(x, 0)

    def own_kv_heads(self, x: Float[Array, "batch width heads *rest"]) -> Float[Array, "batch width own *rest"]:
        return self._own(x, 1)

    def all_heads(self, x: Float[Array, "batch width own *rest"]) -> Float[Array, "batch width heads *rest"]:
        """Gathers every device's query heads, which undoes `own_heads`."""
        if self.devices == 1:
            return x
        shares, gathered = [self.heads(device)[0] for device in range(self.devices)], lax.all_gather(x, AXIS)
        return jnp.concatenate(
            [gathered[i, :, :, : each.stop - each.start] for i, each in enumerate(shares)], 2
        )

    def _own(self, x: Array, kind: int) -> Array:
        if self.devices == 1:
            return x
        starts = jnp.array([self.heads(device)[kind].start for device in range(self.devices)])
        return jnp.take(x, starts[self.device()] + jnp.arange(self.heads()[kind].size), axis=2, mode="clip")

    def without_padding(
        self, x: Float[Array, "..."], share: Callable[[int], Share], axis: int
    ) -> Float[Array, "..."]:
        """Zeroes what a short share's padding gave, which `jax.tree.map` may have filled with other weights."""
        counts = [each.stop - each.start for each in map(share, range(self.devices))]
        if min(counts) == share(0).size:
            return x
        places = lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim)
        return jnp.where(places < jnp.array(counts, jnp.int32)[self.device()], x, 0)

    def total(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return x if self.devices == 1 else lax.psum(x, AXIS)

    def largest(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return x if self.devices == 1 else lax.pmax(x, AXIS)

    def joined(self, x: Float[Array, "*rows share"]) -> Float[Array, "*rows whole"]:
        if self.devices == 1:
            return x
        # Gathered along the last axis, a TPU would make that the major one and pad the rows to 128 lanes.
        return jnp.concatenate(jnp.unstack(lax.all_gather(x, AXIS)), axis=-1)
