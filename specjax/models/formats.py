"""The tensors in which each quantized format stores a matrix, and how they become a `Quantized`."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax
import ml_dtypes
import numpy as np
from jaxtyping import Float, Int32, UInt8

from specjax.models.quantization_config import Format
from specjax.utils.errors import SpecjaxError
from specjax_kernels import Prequantized, Quantized

# Gives one of a module's tensors by the last word of its name. Only what is indexed is read from the disk.
Tensors: TypeAlias = Callable[[str], np.ndarray]

FLOATS = "BF16", "F16", "F32"
AWQ_PLACES = 0, 4, 1, 5, 2, 6, 3, 7  # the nibble of a word that holds each of its outputs
# What a module may hold besides: the rounding of its activations, and what its config already says.
SPARE = "input_scale", "input_zero_point", "activation_scale", "weight_shape", "g_idx", "weight_g_idx"


class Part(NamedTuple):
    name: str
    dtypes: tuple[str, ...]
    shape: tuple[int, int]


def scales_name(form: Format, held: Collection[str]) -> str:
    """Returns the name of the scales, given those of a module's tensors. A module without them is plain."""
    if form.name == "fp8" and "weight_scale" not in held:
        return "weight_scale_inv"  # Despite its name, it multiplies.
    return "scales" if form.name in ("awq", "gptq", "gptq_v2") else "weight_scale"


def parts(form: Format, scales: str, outputs: int, inputs: int) -> list[Part]:
    """Returns the tensors of one matrix: its levels, its scales and any zeros."""
    blocks, groups = math.ceil(outputs / (form.outputs or outputs)), math.ceil(inputs / (form.inputs or inputs))
    output_words, input_words, word = math.ceil(outputs / 8), math.ceil(inputs / 8), ("I32",)
    if form.bits == 8:
        return [Part("weight", ("F8_E4M3",), (outputs, inputs)), Part(scales, FLOATS, (blocks, groups))]
    if form.name == "pack-quantized":
        zeros = [Part("weight_zero_point", word, (output_words, groups))] * form.zero_points
        return [
            Part("weight_packed", word, (outputs, input_words)),
            Part(scales, FLOATS, (outputs, groups)),
            *zeros,
        ]
    return [
        Part("qweight", word, (inputs, output_words) if form.name == "awq" else (input_words, outputs)),
        Part(scales, FLOATS, (groups, outputs)),
        Part("qzeros", word, (groups, output_words)),
    ]


def read_quantized(
    form: Format, own: list[Part], tensors: Tensors, rows: range, columns: range, kind: Prequantized
) -> Quantized:
    """Reads a block of a matrix into the reference layout. Its `columns` begin at a multiple of the group."""
    levels, scales, *zeros = (tensors(part.name).reshape(part.shape) for part in own)
    starts = np.arange(columns.start, columns.stop, kind.group)
    groups = starts // form.inputs if form.inputs else np.zeros_like(starts)
    outputs, zero_levels = slice(rows.start, rows.stop), None
    in_bytes = slice(columns.start * form.bits // 8, math.ceil(columns.stop * form.bits / 8))
    if form.bits == 8:
        levels = levels.view(np.uint8)[outputs, in_bytes]
        scales = scales[np.array(rows, int) // (form.outputs or own[0].shape[0])]
        if ((levels & 0x7F) == 0x7F).any():
            raise SpecjaxError("holds NaN")
    elif form.name == "pack-quantized":
        levels, scales = levels.view(np.uint8)[outputs, in_bytes], scales[outputs]
        zero_levels = _nibbles(zeros[0].T, rows).T if zeros else None
    elif form.name == "awq":
        inputs = _nibbles(levels[columns.start : columns.stop], rows, AWQ_PLACES)
        levels, scales = (inputs[::2] | inputs[1::2] << 4).T, scales[:, outputs].T
        zero_levels = _nibbles(zeros[0], rows, AWQ_PLACES).T
    else:
        words = levels[columns.start // 8 : math.ceil(columns.stop / 8), outputs]
        levels, scales = np.ascontiguousarray(words.T).view(np.uint8), scales[:, outputs].T
        zero_levels = (
            _nibbles(zeros[0], rows).T + (form.name == "gptq") & 15
        )  # The first version stores one less.
        if not form.zero_points and (zero_levels != 8).any():
            raise SpecjaxError("has zero points, though config.json says that it is symmetric")
    whole = np.zeros((len(rows), len(starts) * kind.group * kind.bits // 8), np.uint8)
    whole[:, : levels.shape[1]] = levels
    return Quantized(
        whole,
        np.ascontiguousarray(scales[:, groups], np.float32),  # type: ignore[arg-type]
        np.ascontiguousarray(zero_levels[:, groups]) if form.zero_points else None,  # type: ignore[arg-type, index]
        kind,
        len(rows),
        len(columns),
    )


def _nibbles(
    words: Int32[np.ndarray, "rows words"], wanted: range, places: tuple[int, ...] = tuple(range(8))
) -> UInt8[np.ndarray, "rows wanted"]:
    """Unpacks a range of the values that lie eight to a word along each row."""
    pairs = np.ascontiguousarray(words[:, wanted.start // 8 : math.ceil(wanted.stop / 8)]).view(np.uint8)
    values = np.stack([pairs[:, place // 2 :: 4] >> place % 2 * 4 & 15 for place in places], axis=-1)
    return values.reshape(len(words), 2 * pairs.shape[1])[:, wanted.start % 8 :][:, : len(wanted)]


def stacked(blocks: Sequence[Quantized]) -> Quantized:
    """Joins the rows of blocks in the reference layout. Each row has its own scales, so any blocks fit."""
    columns = sum(block.columns for block in blocks)
    return jax.tree.map(lambda *own: np.concatenate(own), *(replace(each, columns=columns) for each in blocks))


def resized(weight: Quantized, columns: int, depth: int) -> Quantized:
    """Pads a matrix in the reference layout with zeros, by scales of zero."""
    kind = weight.quantization
    assert isinstance(kind, Prequantized)
    groups = math.ceil(depth / kind.group)

    def pad(leaf: Any, width: int) -> Any:
        padding = (0, columns - len(leaf)), (0, width - leaf.shape[1])
        return np.pad(leaf, padding) if np.any(padding) else leaf

    levels, zeros = pad(weight.levels, groups * kind.group * kind.bits // 8), weight.zeros
    return Quantized(
        levels, pad(weight.scales, groups), zeros if zeros is None else pad(zeros, groups), kind, columns, depth
    )


def dequantized(weight: Quantized) -> Float[np.ndarray, "columns depth"]:
    """Returns the weights of what `read_quantized` gave, without leaving the host."""
    if weight.quantization.bits == 8:
        levels = weight.levels.view(ml_dtypes.float8_e4m3fn)
    else:
        levels = np.stack([weight.levels & 15, weight.levels >> 4], axis=-1)
    groups = levels.astype(np.float32).reshape(*weight.scales.shape, weight.quantization.group)
    if weight.quantization.bits == 4:
        groups -= 8 if weight.zeros is None else weight.zeros[..., None]
    values = groups * weight.scales[..., None]
    return values.reshape(weight.columns, math.prod(groups.shape[1:]))[:, : weight.depth]
