"""Builds a `Model` one layer and one device at a time, reading only what that device holds."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from specjax.models import formats
from specjax.models.parallel import Share, TensorParallel, even_share
from specjax.models.quantize import quantize_piece, with_canary
from specjax.models.transformer import Layer, Linear, Model
from specjax.utils.errors import SpecjaxError
from specjax_kernels import EXPERT_COLUMNS, LEAST_GROUP, Backend, Quantization, Quantized, Weight

# Reads a block of a tensor, given its name in a Llama checkpoint and a slice for each leading axis.
Read: TypeAlias = Callable[..., Any]
# A method of `Shard`. It takes a tensor's name or a layer's index, and returns that piece of a model.
Make: TypeAlias = Callable[["Shard", Any], Any]

LOADING_THREADS = 2


@dataclasses.dataclass(frozen=True)
class Shard:
    """Reads one device's share of each tensor, laid out as the backend wants it. `xp` does the work."""

    read: Read
    parallel: TensorParallel
    dtype: jnp.dtype
    backend: Backend
    device: int
    xp: Any = np
    read_quantized: Read | None = None  # as `Weights` has it, if the config has a `format`

    def vector(self, name: str) -> Any:
        return self.read(name).astype(np.float32)

    def vocabulary(self, name: str) -> Linear:
        return Linear(self._packed(self._matrix(name, self.parallel.vocabulary(self.device), 0)))

    def layer(self, index: int) -> Layer:
        config, prefix = self.parallel.config, f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        experts = config.experts_in(index)
        gate_up, down = self._experts(mlp, experts.count) if experts else self._mlp(mlp)
        queries, keys = (share.times(config.head_dim) for share in self.parallel.heads(self.device))
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        return Layer(
            attention_norm=self.vector(f"{prefix}.input_layernorm.weight"),
            qkv=self._by_outputs(qkv, config.qkv_bias),
            q_norm=self.vector(f"{attention}.q_norm.weight") if config.qk_norm else None,
            k_norm=self.vector(f"{attention}.k_norm.weight") if config.qk_norm else None,
            output=self._by_inputs(f"{attention}.o_proj", queries, config.output_bias),
            mlp_norm=self.vector(f"{prefix}.post_attention_layernorm.weight"),
            gate_up=gate_up,
            down=down,
            router=experts
            and self._packed(self._matrix(f"{mlp}.gate.weight", even_share(experts.count, 1, 0), 0)),
        )

    def _mlp(self, name: str) -> tuple[Linear, Linear]:
        inner, has_bias = self.parallel.mlp(self.device), self.parallel.config.mlp_bias
        gate_up = self._by_outputs({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, has_bias)
        return gate_up, self._by_inputs(f"{name}.down_proj", inner, has_bias)

    def _experts(self, name: str, count: int) -> tuple[Linear, Linear]:
        """Makes two tall matrices, as `Backend.grouped_linear` takes them."""
        inner = self.parallel.expert(self.device)

        def tall(parts: tuple[str, ...], axis: int) -> Linear:
            names = [[f"{name}.experts.{expert}.{each}.weight" for each in parts] for expert in range(count)]
            self._check_alike([each for own in names for each in own])
            blocks = []
            for own in names:
                block = self._stacked([self._matrix(each, inner, axis) for each in own])
                rows, depth = (block.columns, block.depth) if isinstance(block, Quantized) else block.shape
                blocks.append(self._resized(block, rows + -rows % EXPERT_COLUMNS, depth))
            return Linear(self._packed(self._stacked(blocks)))

        return tall(("gate_proj", "up_proj"), 0), tall(("down_proj",), 1)

    def _by_outputs(self, shares: dict[str, Share], has_bias: bool) -> Linear:
        """Fuses several projections of one input. Each device takes a share of their outputs."""
        self._check_alike([f"{name}.weight" for name in shares])
        matrix = self._stacked([self._matrix(f"{name}.weight", share, 0) for name, share in shares.items()])
        biases = (self._block(f"{name}.bias", share, 0, np.float32) for name, share in shares.items())
        return Linear(self._packed(matrix), self._stacked([*biases]) if has_bias else None)

    def _by_inputs(self, name: str, share: Share, has_bias: bool) -> Linear:
        """Reads a projection of which each device takes a share of the inputs, and the whole bias."""
        bias = self.vector(f"{name}.bias") if has_bias else None
        return Linear(self._packed(self._matrix(f"{name}.weight", share, 1)), bias)

    def _check_alike(self, names: list[str]) -> None:
        if (form := self.parallel.config.format) and len(
            kinds := {form.covers(each): each for each in names}
        ) > 1:
            raise SpecjaxError(
                f"{kinds[True]} is quantized and {kinds[False]} is not, but they run as one matrix; "
                "use a checkpoint that treats them alike."
            )

    def _matrix(self, name: str, share: Share, axis: int) -> Any:
        """Reads a share of a matrix: as a `Quantized` if the checkpoint has it so, or else as an array."""
        if not ((form := self.parallel.config.format) and form.covers(name)):
            return self._block(name, share, axis, self.dtype)
        assert self.read_quantized is not None
        kind = form.in_memory(self.dtype, input_alignment(self.parallel) if axis else 0)
        block = self.read_quantized(name, kind, *[slice(None)] * axis, slice(share.start, share.stop))
        return self._resized(block, *((block.columns, share.size) if axis else (share.size, block.depth)))

    def _stacked(self, blocks: list[Any]) -> Any:
        return formats.stacked(blocks) if isinstance(blocks[0], Quantized) else self.xp.concatenate(blocks)

    def _resized(self, matrix: Any, rows: int, depth: int) -> Any:
        if isinstance(matrix, Quantized):
            return formats.resized(matrix, rows, depth)
        return self._padded(matrix, (rows, depth))

    def _padded(self, array: Any, shape: Sequence[int]) -> Any:
        padding = [(0, size - held) for size, held in zip(shape, array.shape, strict=True)]
        return self.xp.pad(array, padding) if np.any(padding) else array

    def _packed(self, matrix: Any) -> Weight:
        return (
            self.backend.pack_quantized(matrix) if isinstance(matrix, Quantized) else self.backend.pack(matrix)
        )

    def _block(self, name: str, share: Share, axis: int, dtype: DTypeLike) -> Any:
        block = self.read(name, *[slice(None)] * axis, slice(share.start, share.stop)).astype(dtype, copy=False)
        return self._padded(block, (*block.shape[:axis], share.size, *block.shape[axis + 1 :]))


def input_alignment(parallel: TensorParallel) -> int:
    """Returns what divides the first input of each device's share of a matrix, or 0 if none is split."""
    config, starts = parallel.config, [0]
    has_dense = not all(map(config.experts_in, range(config.num_layers)))
    for device in range(1, parallel.devices):
        shares = parallel.heads(device)[0].times(config.head_dim), parallel.expert(device)
        starts += [
            each.start for each in (*shares, *[parallel.mlp(device)] * has_dense) if each.start < each.stop
        ]
    if uneven := [start for start in starts if start % LEAST_GROUP]:
        raise SpecjaxError(
            f"{parallel.devices} devices would split a quantized matrix at input {min(uneven)}, "
            f"inside a group of {LEAST_GROUP} that shares a scale; use another tensor_parallel"
        )
    return math.gcd(*starts)


def place(parallel: TensorParallel, make: Callable[[int], Any]) -> Any:
    """Puts `make(index)` on this process's devices at each index of the `model` axis, and joins the arrays."""
    if (mesh := parallel.mesh) is None:
        return jax.device_put(make(0), may_alias=True)
    sharding = jax.NamedSharding(mesh, parallel.spec)
    holders = collections.defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map((parallel.devices,)).items():
        assert index is not None
        holders[index[0].start or 0].append(device)

    def copies(index: int) -> list[Any]:
        arrays = make(index)
        return [jax.device_put(arrays, device, may_alias=True) for device in holders[index]]

    def join(*own: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays(
            (len(own[0]) * parallel.devices, *own[0].shape[1:]), sharding, own
        )

    return jax.tree.map(join, *(copy for index in holders for copy in copies(index)))


def build_model(
    read: Read,
    parallel: TensorParallel,
    dtype: jnp.dtype,
    backend: Backend,
    quantization: Quantization | None = None,
    read_quantized: Read | None = None,
) -> Model:
    """Builds a model from blocks that `read` brings to the host, and that the model may then keep."""

    def on_host(make: Make, which: str | int) -> Any:
        return place(
            parallel,
            lambda device: make(Shard(read, parallel, dtype, backend, device, np, read_quantized), which),
        )

    with ThreadPoolExecutor(LOADING_THREADS) as pool:
        return join_pieces(on_host, parallel, dtype, backend, quantization, pool.map)


def join_pieces(
    lay_out: Callable[[Make, str | int], Any],
    parallel: TensorParallel,
    dtype: jnp.dtype,
    backend: Backend,
    quantization: Quantization | None,
    map_layers: Callable[..., Iterable[Layer]] = map,
) -> Model:
    """Builds a model from the pieces that `lay_out` puts on the devices, and rounds each as it comes."""

    def piece(make: Make, which: str | int) -> Any:
        placed = lay_out(make, which)
        placed = quantize_piece(parallel, backend, quantization, placed) if quantization else placed
        return jax.block_until_ready(placed)  # Waiting keeps unpacked copies from piling up.

    # The largest tensors go first, while there is most room for their unpacked copies.
    embedding = piece(Shard.vocabulary, "model.embed_tokens.weight")
    head = None if parallel.config.tied_head else piece(Shard.vocabulary, "lm_head.weight")
    layers = tuple(map_layers(lambda index: piece(Shard.layer, index), range(parallel.config.num_layers)))
    norm = piece(Shard.vector, "model.norm.weight")
    model = Model(embedding, layers, norm, head, parallel, dtype=dtype, kv_dtype=dtype, backend=backend)
    return with_canary(model) if quantization or parallel.config.format else model
