"""Tensor parallelism: each device holds a smaller model, with a share of the heads, MLP and vocabulary.

Every array of a split model, and every KV pool, is the devices' own arrays joined along the first axis. So one
partition spec fits them all, whatever layout a backend packs its weights in.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from specjax.models.config import ModelConfig
from specjax.utils.errors import SpecjaxError
from specjax.utils.structs import part

AXIS = "model"
SHARDED, REPLICATED = PartitionSpec(AXIS), PartitionSpec()
BY_HEAD = PartitionSpec(None, None, AXIS)  # for arrays whose third axis is of heads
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


def make_mesh(devices: int) -> Mesh | None:
    """No mesh for one device."""
    if not 1 <= devices <= jax.device_count():
        raise SpecjaxError(
            f"tensor_parallel is {devices}, but JAX sees {jax.device_count()} device(s); lower it"
        )
    if jax.process_count() > 1 and devices != jax.device_count():
        raise SpecjaxError(f"across hosts every device takes part; set tensor_parallel to {jax.device_count()}")
    if devices == 1:
        return None
    if devices < jax.device_count():
        return Mesh(np.array(jax.devices()[:devices]), (AXIS,))
    return jax.make_mesh((devices,), (AXIS,), (jax.sharding.AxisType.Auto,))  # In the order of their links.


@part
class TensorParallel:
    """How one model is shared out. Any number of devices works: a share that comes up short gets zeros."""

    config: ModelConfig
    mesh: Mesh | None = None

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def heads(self, device: int = 0) -> tuple[Share, Share]:
        """A device's query heads and KV heads."""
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

    def vocabulary(self, device: int = 0) -> Share:
        return even_share(self.config.vocab_size, self.devices, device)

    def per_device(self, function: Function, takes: Any, gives: Any) -> Function:
        """Runs `function` on each device's SHARDED arrays and the REPLICATED ones."""
        if self.mesh is None:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=takes, out_specs=gives, check_vma=False)

    def device(self) -> Int[Array, ""] | int:
        return 0 if self.mesh is None else lax.axis_index(AXIS)

    def own_heads(self, x: Float[Array, "batch width heads *rest"]) -> Float[Array, "batch width own *rest"]:
        """From a part that every device computes whole."""
        return self._own(x, 0)

    def own_kv_heads(self, x: Float[Array, "batch width heads *rest"]) -> Float[Array, "batch width own *rest"]:
        return self._own(x, 1)

    def all_heads(self, x: Float[Array, "batch width own *rest"]) -> Float[Array, "batch width heads *rest"]:
        """Undoes `own_heads`."""
        if self.mesh is None:
            return x
        shares, gathered = [self.heads(device)[0] for device in range(self.devices)], lax.all_gather(x, AXIS)
        return jnp.concatenate(
            [gathered[i, :, :, : each.stop - each.start] for i, each in enumerate(shares)], 2
        )

    def _own(self, x: Array, kind: int) -> Array:
        if self.mesh is None:
            return x
        starts = jnp.array([self.heads(device)[kind].start for device in range(self.devices)])
        return jnp.take(x, starts[self.device()] + jnp.arange(self.heads()[kind].size), axis=2, mode="clip")

    def total(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return x if self.mesh is None else lax.psum(x, AXIS)

    def joined(self, x: Float[Array, "*rows share"]) -> Float[Array, "*rows whole"]:
        if self.mesh is None:
            return x
        # Gathered along the last axis, a TPU would make that the major one and pad the rows to 128 lanes.
        return jnp.concatenate(jnp.unstack(lax.all_gather(x, AXIS)), axis=-1)
