"""The tensors of a checkpoint: which ones a config implies, and reading them from safetensors files."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from jaxtyping import Int
from safetensors import SafetensorError, safe_open

from specjax.models import formats
from specjax.models.config import ModelConfig
from specjax.models.json_files import refuse_lfs_pointer
from specjax.models.layouts import fused_rows, stored_name
from specjax.utils.errors import SpecjaxError, quoted
from specjax_kernels import Prequantized, Quantized

Shape = tuple[int, ...]

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
DERIVED = "rotary_emb.inv_freq"  # a table that older checkpoints store, and that is no weight
DTYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype(np.float16), "F32": np.dtype(np.float32)}
# Quantized checkpoints have some of these, and so do drafters' tables of token ids.
OTHER_DTYPES = {"F8_E4M3": np.dtype(np.uint8), "BOOL": np.dtype(np.bool_), "F64": np.dtype(np.float64)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)
}
_ALL = slice(None)
_VALUES_IN_A_BLOCK = 1 << 22
# PyTorch puts these in the names of a module that it has compiled, distributed or checkpointed.
WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def tensor_shapes(config: ModelConfig) -> dict[str, Shape]:
    """Returns each tensor's shape, by its name in a Llama checkpoint. Matrices are [outputs, inputs]."""
    hidden = config.hidden_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def linear(name: str, outputs: int, inputs: int, bias: bool) -> dict[str, Shape]:
        return {f"{name}.weight": (outputs, inputs), **({f"{name}.bias": (outputs,)} if bias else {})}

    def mlp(name: str, inner: int) -> dict[str, Shape]:
        sizes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        parts = (linear(f"{name}.{part}_proj", *size, config.mlp_bias) for part, size in sizes.items())
        return {name: shape for part in parts for name, shape in part.items()}

    dense, sparse = mlp("mlp", config.intermediate_size), dict[str, Shape]()
    if config.experts:
        sparse["mlp.gate.weight"] = (config.experts.count, hidden)
        for expert in range(config.experts.count):
            sparse |= mlp(f"mlp.experts.{expert}", config.experts.size)
    layer: dict[str, Shape] = {
        "input_layernorm.weight": (hidden,),
        **linear("self_attn.q_proj", queries, hidden, config.qkv_bias),
        **linear("self_attn.k_proj", keys, hidden, config.qkv_bias),
        **linear("self_attn.v_proj", keys, hidden, config.qkv_bias),
        **linear("self_attn.o_proj", hidden, queries, config.output_bias),
        "post_attention_layernorm.weight": (hidden,),
    }
    if config.qk_norm:
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (config.head_dim,)

    shapes: dict[str, Shape] = {EMBEDDING: (config.vocab_size, hidden), "model.norm.weight": (hidden,)}
    for index in range(config.num_layers):
        own = layer | (sparse if config.experts_in(index) else dense)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in own.items()}
    if not config.tied_head:
        shapes[HEAD] = (config.vocab_size, hidden)
    return shapes


def stored_shapes(config: ModelConfig) -> dict[str, Shape]:
    """Returns each tensor's shape, by the checkpoint's own name.

    A fused tensor has the rows of all its parts.
    """
    shapes: dict[str, Shape] = {}
    for name, (rows, *columns) in tensor_shapes(config).items():
        stored = stored_name(config, name)
        shapes[stored] = (shapes.get(stored, (0,))[0] + rows, *columns)
    return shapes


class Header(NamedTuple):
    path: Path
    name: str
    dtype: str
    shape: Shape
    offset: int  # of its bytes in the file


class Weights:
    """Safetensors files that hold exactly the tensors of a config. Safe to read from several threads.

    Callers use the names of `tensor_shapes`. Errors use the checkpoint's own. If a config ties the head,
    but one that differs from the embedding is stored, that one was trained, and `config` is untied. The files
    also decide which matrices `config.format` covers.
    """

    def __init__(self, paths: Sequence[Path], config: ModelConfig) -> None:
        head, embedding = stored_name(config, HEAD), stored_name(config, EMBEDDING)
        self._headers = read_headers(paths)
        if config.tied_head and head in self._headers:
            # Some tools save a tied matrix under both names, and some under the head's alone.
            self._headers.setdefault(embedding, self._headers[head])
            if _same_values(self._headers[head], self._headers[embedding]):
                del self._headers[head]
            else:
                config = replace(config, tied_head=False)
        self._quantized: dict[str, tuple[list[formats.Part], dict[str, Header]]] = {}
        self.config = self._set_aside_quantized(config) if config.format else config
        plain = {
            name: shape for name, shape in stored_shapes(self.config).items() if name not in self._quantized
        }
        check_headers(self._headers, plain, paths[0].parent, head)

    def _set_aside_quantized(self, config: ModelConfig) -> ModelConfig:
        """Checks the tensors of each quantized matrix, and moves their headers from the plain ones."""
        form, modules = config.format, dict[str, dict[str, Header]]()
        assert form is not None
        for name, header in self._headers.items():
            module, _, last = name.rpartition(".")
            modules.setdefault(module, {})[last] = header
        self._shapes = shapes = stored_shapes(replace(config, tied_head=False))
        for name, shape in shapes.items():
            held = modules.get(module := name.removesuffix(".weight"), {})
            if len(shape) != 2 or (scales := formats.scales_name(form, held)) not in held:
                continue
            own = formats.parts(form, scales, *shape)
            _check_parts(module, held, own, np.arange(shape[1]) // (form.inputs or shape[1]))
            self._quantized[name], spare = (own, held), [*formats.SPARE]
            # AutoGPTQ gives every module a bias.
            if "bias" in held and f"{module}.bias" not in shapes and not _mapped(held["bias"]).any():
                spare.append("bias")
            for last in (*(part.name for part in own), *spare):
                self._headers.pop(f"{module}.{last}", None)
        if stored_name(config, HEAD) in self._quantized:
            config = replace(config, tied_head=False)
        found = {name: stored_name(config, name) in self._quantized for name in tensor_shapes(config)}
        exceptions = tuple(name for name in found if found[name] != name.endswith("_proj.weight"))
        return replace(config, format=replace(form, exceptions=exceptions))

    @property
    def matrix_dtypes(self) -> set[np.dtype]:
        return {DTYPES[header.dtype] for header in self._headers.values() if len(header.shape) > 1}

    def dtype(self, name: str) -> np.dtype:
        stored = stored_name(self.config, name)
        return DTYPES["F32" if stored in self._quantized else self._headers[stored].dtype]

    def read(self, name: str, rows: slice = _ALL, columns: slice = _ALL) -> np.ndarray:
        """Returns a copy of a tensor, or of a block of it, in `dtype(name)`. Slices clamp as NumPy's do."""
        if (form := self.config.format) and form.covers(name):
            return formats.dequantized(self.read_quantized(name, form.in_memory(np.float32), rows))[:, columns]
        header, own_rows = self._headers[stored_name(self.config, name)], fused_rows(self.config, name)
        if own_rows is None:
            return read_block(header, rows, columns)
        return np.concatenate([read_block(header, run, columns) for run in _runs(own_rows[rows])])

    def read_quantized(
        self, name: str, kind: Prequantized, rows: slice = _ALL, columns: slice = _ALL
    ) -> Quantized:
        """Returns a block of a matrix that `config.format` covers, in the reference layout."""
        stored, own_rows, form = (
            stored_name(self.config, name),
            fused_rows(self.config, name),
            self.config.format,
        )
        assert form is not None
        (own, held), (outputs, inputs) = self._quantized[stored], self._shapes[stored]
        runs = [range(outputs)[run] for run in ([rows] if own_rows is None else _runs(own_rows[rows]))]
        try:
            blocks = [
                formats.read_quantized(
                    form, own, lambda last: _mapped(held[last]), run, range(inputs)[columns], kind
                )
                for run in runs
            ]
        except SpecjaxError as error:
            raise SpecjaxError(
                f"{stored} in {held[own[0].name].path} {error}; use another checkpoint."
            ) from error
        return blocks[0] if len(blocks) == 1 else formats.stacked(blocks)

    def read_rows(self, name: str, rows: Int[np.ndarray, " rows"]) -> np.ndarray:
        """Reads some rows of the embedding, or of the output head, whether or not the two are tied."""
        return self.read(EMBEDDING if self.config.tied_head else name, slice(rows.max() + 1))[rows]


def _check_parts(
    module: str, held: Mapping[str, Header], own: Sequence[formats.Part], groups: Int[np.ndarray, " inputs"]
) -> None:
    remedy = "check that config.json belongs to these weights"
    for part in own:
        if (header := held.get(part.name)) is None:
            raise SpecjaxError(f"The weights lack {module}.{part.name}; {remedy}.")
        # Writers differ in whether they keep an axis of one.
        sizes = [[size for size in each.shape if size != 1] for each in (header, part)]
        if header.dtype not in part.dtypes or sizes[0] != sizes[1]:
            raise SpecjaxError(
                f"{header.name} in {header.path} is {header.dtype} of shape {quoted(header.shape)}, "
                f"not {' or '.join(part.dtypes)} of shape {part.shape}; {remedy}."
            )
    for header in filter(None, map(held.get, ("g_idx", "weight_g_idx"))):
        if not np.array_equal(_mapped(header), groups):
            raise SpecjaxError(
                f"{header.name} in {header.path} has activation order, which is not supported; "
                "use another checkpoint."
            )


def _mapped(header: Header) -> np.ndarray:
    """Maps a tensor into memory, since safetensors gives NumPy neither FP8 nor a slice of a scalar."""
    if (dtype := (DTYPES | OTHER_DTYPES).get(header.dtype)) is None:
        raise SpecjaxError(f"{header.name} in {header.path} has dtype {header.dtype}, which is not supported.")
    return np.asarray(np.memmap(header.path, dtype, "r", header.offset, header.shape or (1,)))


def _same_values(first: Header, second: Header) -> bool:
    if first == second:
        return True
    if first.shape != second.shape or not {first.dtype, second.dtype} <= DTYPES.keys():
        return False
    for ours, theirs in zip(read_in_blocks(first), read_in_blocks(second), strict=True):
        same_bits = ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes()
        if not (same_bits or np.array_equal(ours.astype(np.float32), theirs.astype(np.float32))):
            return False
    return True


def check_headers(
    headers: Mapping[str, Header], expected: Mapping[str, Shape], folder: Path, head: str = ""
) -> None:
    remedy = "check that config.json belongs to these weights"
    for name, header in headers.items():
        if name in expected and header.dtype not in DTYPES:
            raise SpecjaxError(
                f"{name} in {header.path} has dtype {header.dtype}; "
                "without scales and a quantization_config, use bfloat16, float16 or float32."
            )
        if name in expected and header.shape != expected[name]:
            raise SpecjaxError(
                f"{name} in {header.path} has shape {quoted(header.shape)}, not {expected[name]}; {remedy}."
            )
    missing, unused = expected.keys() - headers.keys(), headers.keys() - expected.keys()
    if missing == {head}:
        remedy = "set tie_word_embeddings in config.json if the head is the embedding"
    elif missing and (renamed := {name for name in unused if name.endswith(min(missing))}):
        remedy = f"they hold {summarize(renamed)}, so save them without that prefix"
    if missing:
        raise SpecjaxError(f"The weights in {folder} lack {summarize(missing)}; {remedy}.")
    if unused:
        raise SpecjaxError(
            f"The weights in {folder} hold {summarize(unused)}, which the model would not use; {remedy}."
        )


def _runs(rows: Int[np.ndarray, " rows"]) -> list[slice]:
    """Splits `rows` into slices of consecutive rows. There is always at least one slice."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [slice(run[0], run[-1] + 1) if run.size else slice(0) for run in runs]


def read_block(header: Header, rows: slice = _ALL, columns: slice = _ALL) -> np.ndarray:
    if header.dtype not in DTYPES or not header.shape:
        tensor = _mapped(header)
        return tensor[(rows, columns)[: tensor.ndim]].copy()
    block = [range(size)[part] for size, part in zip(header.shape, (rows, columns), strict=False)]
    if not all(block):
        return np.empty([len(axis) for axis in block], DTYPES[header.dtype])
    # Mapped pages count as resident until the file closes, so it is open for one read only.
    with _open(header.path) as file:
        return file.get_slice(header.name)[tuple(slice(a.start, a.stop, a.step) for a in block)]


def read_in_blocks(header: Header) -> Iterator[np.ndarray]:
    """Reads a whole tensor, a few megabytes of rows at a time."""
    rows, *rest = header.shape or (1,)
    step = max(1, _VALUES_IN_A_BLOCK // max(1, math.prod(rest)))
    return (read_block(header, slice(start, start + step)) for start in range(0, rows, step))


def read_headers(paths: Sequence[Path]) -> dict[str, Header]:
    headers: dict[str, Header] = {}
    for path in paths:
        with _open(path) as file:
            offsets = _offsets(path)
            for stored in file.offset_keys():
                name = ".".join(part for part in stored.split(".") if part not in WRAPPERS)
                if name in headers:
                    raise SpecjaxError(
                        f"{quoted(name)} is in {headers[name].path} and in {path}; download them again."
                    )
                if not name.endswith(DERIVED):
                    tensor = file.get_slice(stored)
                    headers[name] = Header(
                        path, stored, tensor.get_dtype(), tuple(tensor.get_shape()), offsets[stored]
                    )
    return headers


def _offsets(path: Path) -> dict[str, int]:
    """Reads where each tensor begins, in a file that safetensors has already checked."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(size))
    return {
        name: 8 + size + each["data_offsets"][0] for name, each in entries.items() if name != "__metadata__"
    }


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as raw:
            refuse_lfs_pointer(path, raw.read(64))
        file = safe_open(path, framework="numpy")
    except OSError as error:
        raise SpecjaxError(f"Cannot read {path} ({error.strerror or error}); check the file.") from error
    except SafetensorError as error:
        # In the hub's cache the file is a link, and deleting only the link would bring the same bytes back.
        raise SpecjaxError(
            f"{path.name} is truncated or corrupt ({error!s:.100}); "
            f"delete {path.resolve()} and download it again."
        ) from error
    with file:
        yield file


def summarize(names: Collection[str]) -> str:
    return min(names)[:100] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
