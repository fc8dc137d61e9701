"""Reads how a checkpoint's matrices are quantized from its config.json."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
from jax.typing import DTypeLike

from specjax.models.json_files import Json
from specjax.utils.errors import SpecjaxError, quoted
from specjax_kernels import LEAST_GROUP, MOST_GROUP, Prequantized

KEYS = "quantization_config", "compression_config", "quantization"


@dataclass(frozen=True)
class Format:
    """`name` says which tensors hold a matrix, as formats.py lists them.

    A block of `outputs` by `inputs` weights shares a scale, where None stands for all of them.
    """

    name: Literal["fp8", "float-quantized", "pack-quantized", "awq", "gptq", "gptq_v2"]
    outputs: int | None
    inputs: int | None
    zero_points: bool = False
    # Projections that are not quantized, and other matrices that are. `Weights` finds them in the files.
    exceptions: tuple[str, ...] = ()

    @property
    def bits(self) -> int:
        return 8 if self.name in ("fp8", "float-quantized") else 4

    def covers(self, name: str) -> bool:
        """Whether a tensor, named as in a Llama checkpoint, is quantized."""
        return name.endswith("_proj.weight") != (name in self.exceptions)

    def in_memory(self, dtype: DTypeLike, share: int = 0) -> Prequantized:
        """Returns how a matrix is kept. A scale is repeated if it spans many inputs, or two `share`s."""
        group = math.gcd(self.inputs or 0, MOST_GROUP, share)
        return Prequantized(self.bits, group, self.zero_points, jnp.dtype(dtype))


def parse_format(config: Json) -> Format | None:
    """Activations are never rounded, so what a config says of them is not read."""
    if (key := next(filter(config.get, KEYS), None)) is None:
        return None
    given = _section(config, key)
    parsers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "awq": _awq, "gptq": _gptq}
    guess = "bitsandbytes" if "load_in_4bit" in given or "load_in_8bit" in given else None
    method = _one_of(given, "quant_method", *parsers, default="mlx" if key == "quantization" else guess)
    for scheme in ("kv_cache_scheme", "kv_cache_quant_algo"):
        _absent(given, scheme, "a quantized KV cache")
    return parsers[method](given)


def _fp8(given: Json) -> Format:
    _one_of(given, "fmt", "e4m3", default="e4m3")
    return Format(
        "fp8", *(_block(given, "weight_block_size") if given.get("weight_block_size") else (None, None))
    )


def _compressed_tensors(given: Json) -> Format:
    name = _one_of(given, "format", "float-quantized", "naive-quantized", "pack-quantized")
    _one_of(given, "quantization_status", "compressed", "frozen", default="compressed")
    _absent(given, "transform_config", "rotated weights")
    if given.get("sparsity_config"):
        _one_of(_section(given, "sparsity_config"), "format", "dense")
    groups = _section(given, "config_groups")
    formats = {_weights(name, _section(_section(groups, each), "weights")) for each in groups}
    if len(formats) != 1:
        raise _refusal("config_groups that quantize weights in different ways")
    return formats.pop()


def _weights(name: str, given: Json) -> Format:
    is_int4 = name == "pack-quantized"
    _one_of(given, "type", "int" if is_int4 else "float", default="int")
    _one_of(given, "num_bits", 4 if is_int4 else 8, default=8)
    if given.get("actorder") not in (None, False, "weight", "static"):  # These two leave the inputs in order.
        raise _refusal(f"activation order (actorder {quoted(given['actorder'])})")
    strategy = _one_of(given, "strategy", "group", "channel", *(() if is_int4 else ("tensor", "block")))
    inputs = _group(given) if strategy == "group" else None
    if is_int4:
        return Format("pack-quantized", 1, inputs, not _one_of(given, "symmetric", True, False, default=True))
    _one_of(given, "symmetric", True, default=True)
    if strategy == "block":
        return Format("float-quantized", *_block(given, "block_structure"))
    return Format("float-quantized", None if strategy == "tensor" else 1, inputs)


def _awq(given: Json) -> Format:
    given = {"bits": given.get("w_bit"), "group_size": given.get("q_group_size", 128), **given}
    _one_of(given, "bits", 4, default=4)
    for key in ("version", "format"):
        _one_of(given, key, "gemm", default="gemm")
    if str(given.get("backend")).lower() == "llm-awq":
        raise _refusal("backend 'llm-awq'")
    _one_of(given, "zero_point", True, default=True)
    return Format("awq", 1, _group(given), zero_points=True)


def _gptq(given: Json) -> Format:
    _one_of(given, "bits", 4)
    _one_of(given, "pack_dtype", "int32", default="int32")
    _absent(given, "is_marlin_format", "Marlin's layout")
    _absent(given, "adapter", "a low-rank adapter")
    _absent(given, "rotation", "a rotation of the weights")
    overrides = _section(given, "dynamic") if given.get("dynamic") else {}
    if not all(pattern.startswith("-:") for pattern in overrides):  # Those only leave a module unquantized.
        raise _refusal("dynamic, with settings for some modules,")
    name = _one_of(given, "format", "gptq", "gptq_v2", default="gptq")
    name = _one_of(given, "checkpoint_format", "gptq", "gptq_v2", default=name)
    group = _group({"group_size": 128, **given})
    if group and not given.get("static_groups"):
        _absent(given, "desc_act", "activation order")
    return Format(name, 1, group, zero_points=not _one_of(given, "sym", True, False, default=True))


def _group(given: Json) -> int | None:
    size = given.get("group_size")
    if size != -1 and not _is_multiple(size, LEAST_GROUP):
        raise _refusal(f"group_size {quoted(size)}", f"a multiple of {LEAST_GROUP} or -1")
    return None if size == -1 else size


def _block(given: Json, key: str) -> tuple[int, int]:
    match given.get(key):
        case [outputs, inputs] if _is_multiple(outputs, 1) and _is_multiple(inputs, LEAST_GROUP):
            return outputs, inputs
    raise _refusal(f"{key} {quoted(given.get(key))}", f"two sizes, the second a multiple of {LEAST_GROUP}")


def _is_multiple(size: Any, of: int) -> bool:
    return type(size) is int and size > 0 and size % of == 0


def _section(given: Json, key: str) -> Json:
    if not (isinstance(section := given.get(key), dict) and section):
        raise _refusal(f"{key} {quoted(section)}", "an object")
    return section


def _one_of(given: Json, key: str, *known: Any, default: Any = None) -> Any:
    value = default if given.get(key) is None else given[key]
    if (value := value.lower() if isinstance(value, str) else value) not in known:
        raise _refusal(f"{key} {quoted(value)}", " or ".join(map(str, known)))
    return value


def _absent(given: Json, key: str, meaning: str) -> None:
    if given.get(key):
        raise _refusal(f"{meaning} ({key})")


def _refusal(what: str, known: str = "") -> SpecjaxError:
    only = f", only {known}" if known else ""
    return SpecjaxError(f"{what} is not supported in quantization_config{only}; use another checkpoint.")
