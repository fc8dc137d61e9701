"""Rounds a model's matrices on the devices that hold them, one layer at a time."""

import functools
from dataclasses import replace
from typing import TypeVar

import jax

from specjax.models.parallel import SHARDED, TensorParallel
from specjax.models.transformer import DraftWeights, Linear, Model
from specjax.utils.arrays import describe
from specjax.utils.errors import SpecjaxError, quoted
from specjax_kernels import INT4, INT8, Backend, Quantization, Weight

Piece = TypeVar("Piece")
QUANTIZATIONS = {each.name: each for each in (INT4, INT8)}


@jax.jit(static_argnums=(0, 1, 2))
def quantize_weight(
    parallel: TensorParallel, backend: Backend, quantization: Quantization, weight: Weight
) -> Weight:
    on_device = functools.partial(backend.quantize, quantization=quantization)
    return parallel.per_device(on_device, (SHARDED,), SHARDED)(weight)


def quantize_piece(
    parallel: TensorParallel, backend: Backend, quantization: Quantization, piece: Piece
) -> Piece:
    """Rounds each matrix in a piece of a model. The result shares the piece's other arrays."""

    def rounded(node: object) -> object:
        if not isinstance(node, Linear):
            return node
        return replace(node, weight=quantize_weight(parallel, backend, quantization, node.weight))

    return jax.tree.map(rounded, piece, is_leaf=lambda node: isinstance(node, Linear))


def with_draft_weights(model: Model, quantization: str | Quantization = INT4) -> Model:
    """Adds to a model a copy of its matrices in "int4" or "int8", with which every self-drafter then drafts."""
    if not isinstance(model, Model):
        raise SpecjaxError(f"with_draft_weights takes a model from load_model, not {describe(model)}")
    if isinstance(model.weight_dtype, Quantization):
        raise SpecjaxError(f"this model is already in {model.weight_dtype.name}, so a copy would be no faster")
    if not isinstance(quantization, Quantization):
        if not (isinstance(quantization, str) and quantization in QUANTIZATIONS):
            raise SpecjaxError(f'a copy can be "int4" or "int8", not {quoted(quantization)}')
        quantization = QUANTIZATIONS[quantization]
    whole = DraftWeights(model.layers, model.output_head)
    return replace(model, draft_weights=quantize_piece(model.parallel, model.backend, quantization, whole))
