"""How many weights each device holds of a model, and how many bytes they take, from its config alone."""

import dataclasses
import math

import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.models.parallel import TensorParallel
from specjax.models.shards import input_alignment
from specjax.models.weights import tensor_shapes
from specjax_kernels import Prequantized, Quantization


def weight_bytes(parallel: TensorParallel, dtype: DTypeLike | Quantization) -> int:
    """Returns the size of the weights that each device holds. Those of a quantized checkpoint count as kept."""
    experts = parallel.config.experts
    return _bytes(parallel, dtype, _tensor_sizes(parallel, experts.count if experts else 0))


def active_bytes(parallel: TensorParallel, dtype: DTypeLike | Quantization) -> int:
    """Returns the part of `weight_bytes` that one token needs: all but the experts that it does not choose."""
    return _bytes(parallel, dtype, _tensor_sizes(parallel))


def active_weights(parallel: TensorParallel) -> int:
    return sum(_tensor_sizes(parallel).values())


def routed_share(parallel: TensorParallel) -> float:
    """Returns the share of `active_weights` that is in experts."""
    return 1 - sum(_tensor_sizes(parallel, 0).values()) / active_weights(parallel)


def draft_weight_bytes(parallel: TensorParallel, quantization: Quantization) -> int:
    """Returns the size of a model's `draft_weights` on each device. They hold a head, but no embedding."""
    tied = dataclasses.replace(parallel.config, tied_head=True)
    return weight_bytes(TensorParallel(tied, parallel.mesh), quantization)


def _tensor_sizes(parallel: TensorParallel, count: int | None = None) -> dict[str, int]:
    """Counts one device's weights, with `count` experts, or by default those that a token chooses."""
    (queries, keys), experts = parallel.heads(), parallel.config.experts
    if experts:  # One expert as wide as all of them has their weights, in far fewer tensors.
        width = (experts.chosen if count is None else count) * parallel.expert().size
        experts = dataclasses.replace(experts, count=1, size=width)
    own = dataclasses.replace(
        parallel.config,
        num_heads=queries.size,
        num_kv_heads=keys.size,
        intermediate_size=parallel.mlp().size,
        vocab_size=parallel.vocabulary().size,
        experts=experts,
    )
    return {name: math.prod(shape) for name, shape in tensor_shapes(own).items()}


def _bytes(parallel: TensorParallel, dtype: DTypeLike | Quantization, sizes: dict[str, int]) -> int:
    dtype = dtype.dtype if isinstance(dtype, Prequantized) else dtype
    plain, form = dtype if isinstance(dtype, Quantization) else jnp.dtype(dtype), parallel.config.format
    # Rounding takes FP8 along with the plain matrices.
    if form is None or (isinstance(plain, Quantization) and form.bits == 8):
        return math.ceil(sum(sizes.values()) * plain.itemsize)
    whole, split = (form.in_memory(jnp.float32, share) for share in (0, input_alignment(parallel)))

    def itemsize(name: str) -> float:
        by_inputs = name.endswith(("o_proj.weight", "down_proj.weight"))
        return (plain if not form.covers(name) else split if by_inputs else whole).itemsize

    return math.ceil(sum(size * itemsize(name) for name, size in sizes.items()))
