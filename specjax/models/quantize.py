"""Rounds a model's matrices on the devices that hold them, one layer at a time."""

import functools
from dataclasses import replace
from typing import TypeVar

import jax

from specjax.models.parallel import SHARDED, TensorParallel
from specjax.models.transformer import DraftWeights, Linear, Model
from specjax_kernels import INT4, Backend, Quantization, Weight

Piece = TypeVar("Piece")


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


def with_draft_weights(model: Model, quantization: Quantization = INT4) -> Model:
    """Adds to a model a rounded copy of its matrices, with which every self-drafter then drafts."""
    whole = DraftWeights(model.layers, model.output_head)
    return replace(model, draft_weights=quantize_piece(model.parallel, model.backend, quantization, whole))
