"""Rounds a model's matrices on the devices that hold them, one layer at a time."""

import functools
from dataclasses import replace
from typing import TypeVar

import jax

from specjax.models.canary import Canary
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


def with_canary(model: Model) -> Model:
    """Marks a model whose matrices, or whose copy of them, have just been rounded."""
    drafts = model.for_drafts()
    sample = drafts.layers[0].qkv, drafts.layers[-1].down, drafts.output_head
    return replace(model, canary=make_canary(model.parallel, [each.weight.levels for each in sample]))


@jax.jit(static_argnums=0)
def make_canary(parallel: TensorParallel, codes: list[jax.Array]) -> Canary:
    return parallel.per_device(Canary.of, (SHARDED,), SHARDED)(codes)


def with_draft_weights(model: Model, quantization: str | Quantization = INT4) -> Model:
    """Adds to a model a copy of its matrices in "int4" or "int8", with which every self-drafter then drafts.

    It takes the place of any earlier copy, and drops a smaller head that was rounded with that one.
    """
    if not isinstance(model, Model):
        raise SpecjaxError(f"with_draft_weights takes a model from load_model, not {describe(model)}")
    if isinstance(model.weight_dtype, Quantization):
        raise SpecjaxError(f"this model is already in {model.weight_dtype.name}, so a copy would be no faster")
    if not isinstance(quantization, Quantization):
        if not (isinstance(quantization, str) and quantization in QUANTIZATIONS):
            raise SpecjaxError(f'a copy can be "int4" or "int8", not {quoted(quantization)}')
        quantization = QUANTIZATIONS[quantization]
    whole = DraftWeights(model.layers, model.output_head)
    copy = quantize_piece(model.parallel, model.backend, quantization, whole)
    head = model.likely_head if model.draft_weights is None else None
    return with_canary(replace(model, draft_weights=copy, likely_head=head))
