"""Reads how a checkpoint's matrices are quantized from its config.json."""

from dataclasses import dataclass

from specjax.models.json_files import Json
from specjax.utils.errors import SpecjaxError


@dataclass(frozen=True)
class Format:
    name: str


def parse_format(config: Json) -> Format | None:
    for key in ("quantization_config", "compression_config", "quantization"):
        if config.get(key):
            raise SpecjaxError(f"{key} is not supported; use the unquantized model.")
    return None
