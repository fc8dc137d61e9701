"""Rounds a model's matrices on the devices that hold them, one layer at a time."""

from dataclasses import replace
from typing import TypeVar

import jax

from specjax.models.canary import Canary
from specjax.models.config import ModelConfig
from specjax.models.parallel import SHARDED, TensorParallel
from specjax.models.transformer import DraftWeights, Linear, Model
from specjax.utils.arrays import describe
from specjax.utils.errors import SpecjaxError, quoted
from specjax_kernels import INT4, INT8, Backend, Prequantized, Quantization, Quantized, Weight

Piece = TypeVar("Piece")
QUANTIZATIONS = {each.name: each for each in (INT4, INT8)}


@jax.jit(static_argnums=(0, 1, 2))
def quantize_weight(
    parallel: TensorParallel, backend: Backend, quantization: Quantization, weight: Weight
) -> Weight:
    def on_device(own: Weight) -> Weight:
        return backend.quantize(backend.widened(own) if isinstance(own, Quantized) else own, quantization)

    return parallel.per_device(on_device, (SHARDED,), SHARDED)(weight)


def quantize_piece(
    parallel: TensorParallel, backend: Backend, quantization: Quantization, piece: Piece
) -> Piece:
    """Rounds each matrix in a piece of a model. The result shares the piece's other arrays.

    A matrix that came in 4 bits stays as it is, and nothing is rounded to a checkpoint's own format.
    """
    if isinstance(quantization, Prequantized):
        return piece

    def rounded(node: object) -> object:
        if not isinstance(node, Linear):
            return node
        if isinstance(node.weight, Quantized) and node.weight.quantization.bits == 4:
            return node
        return replace(node, weight=quantize_weight(parallel, backend, quantization, node.weight))

    return jax.tree.map(rounded, piece, is_leaf=lambda node: isinstance(node, Linear))


def with_canary(model: Model) -> Model:
    """Marks a model whose matrices, or whose copy of them, are quantized."""
    drafts = model.for_drafts()
    nodes = jax.tree.leaves((drafts.layers, drafts.output_head), lambda node: isinstance(node, Quantized))
    codes = [node.levels for node in nodes if isinstance(node, Quantized)]
    return replace(model, canary=make_canary(model.parallel, codes[:1] + codes[-2:])) if codes else model


@jax.jit(static_argnums=0)
def make_canary(parallel: TensorParallel, codes: list[jax.Array]) -> Canary:
    return parallel.per_device(Canary.of, (SHARDED,), SHARDED)(codes)


def refuses_copy(config: ModelConfig, copy: Quantization) -> str | None:
    """Says why a model cannot draft with such a copy of itself, if it cannot."""
    if config.format is None or config.format.bits > copy.bits:
        return None
    return f"this checkpoint is already in {config.format.bits} bits, so an {copy.name} copy would be no faster"


def with_draft_weights(model: Model, quantization: str | Quantization = INT4) -> Model:
    """Adds to a model a copy of its matrices in "int4" or "int8", with which every self-drafter then drafts.

    It takes the place of any earlier copy, and drops a smaller head that was rounded with that one.
    """
    if not isinstance(model, Model):
        raise SpecjaxError(f"with_draft_weights takes a model from load_model, not {describe(model)}")
    if isinstance(model.weight_dtype, Quantization) and model.weight_dtype.name != "fp8":
        raise SpecjaxError(f"this model is already in {model.weight_dtype.name}, so a copy would be no faster")
    if not isinstance(quantization, Quantization):
        if not (isinstance(quantization, str) and quantization in QUANTIZATIONS):
            raise SpecjaxError(f'a copy can be "int4" or "int8", not {quoted(quantization)}')
        quantization = QUANTIZATIONS[quantization]
    if reason := refuses_copy(model.config, quantization):
        raise SpecjaxError(reason)
    whole = DraftWeights(model.layers, model.output_head)
    copy = quantize_piece(model.parallel, model.backend, quantization, whole)
    head = model.likely_head if model.draft_weights is None else None
    return with_canary(replace(model, draft_weights=copy, likely_head=head))
