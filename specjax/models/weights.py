"""The tensors of a checkpoint: which ones a config implies, and reading them from safetensors files."""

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

from specjax.models.config import ModelConfig
from specjax.models.json_files import refuse_lfs_pointer
from specjax.models.layouts import fused_rows, stored_name
from specjax.utils.errors import SpecjaxError, quoted

Shape = tuple[int, ...]

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
DERIVED = "rotary_emb.inv_freq"  # a table that older checkpoints store, and that is no weight
DTYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype(np.float16), "F32": np.dtype(np.float32)}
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


class Weights:
    """Safetensors files that hold exactly the tensors of a config. Safe to read from several threads.

    Callers use the names of `tensor_shapes`. Errors use the checkpoint's own. If a config ties the head,
    but one that differs from the embedding is stored, that one was trained, and `config` is untied.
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
        self.config = config
        check_headers(self._headers, stored_shapes(config), paths[0].parent, head)

    @property
    def matrix_dtypes(self) -> set[np.dtype]:
        return {DTYPES[header.dtype] for header in self._headers.values() if len(header.shape) > 1}

    def dtype(self, name: str) -> np.dtype:
        return DTYPES[self._headers[stored_name(self.config, name)].dtype]

    def read(self, name: str, rows: slice = _ALL, columns: slice = _ALL) -> np.ndarray:
        """Returns a copy of a tensor, or of a block of it, in the stored dtype. Slices clamp as NumPy's do."""
        header, own_rows = self._headers[stored_name(self.config, name)], fused_rows(self.config, name)
        if own_rows is None:
            return read_block(header, rows, columns)
        return np.concatenate([read_block(header, run, columns) for run in _runs(own_rows[rows])])

    def read_rows(self, name: str, rows: Int[np.ndarray, " rows"]) -> np.ndarray:
        """Reads some rows of the embedding, or of the output head, whether or not the two are tied."""
        return self.read(EMBEDDING if self.config.tied_head else name, slice(rows.max() + 1))[rows]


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
                "use an unquantized model in bfloat16, float16 or float32."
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
            for stored in file.offset_keys():
                name = ".".join(part for part in stored.split(".") if part not in WRAPPERS)
                if name in headers:
                    raise SpecjaxError(
                        f"{quoted(name)} is in {headers[name].path} and in {path}; download them again."
                    )
                if not name.endswith(DERIVED):
                    tensor = file.get_slice(stored)
                    headers[name] = Header(path, stored, tensor.get_dtype(), tuple(tensor.get_shape()))
    return headers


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
