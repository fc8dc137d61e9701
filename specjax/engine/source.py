"""A model as its user named it: config and tokenizer at once, weights on demand."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes

from specjax.calibration.cache import Calibrator
from specjax.engine.compilation import enable_compilation_cache
from specjax.models.checkpoint import open_checkpoint
from specjax.models.load import parse_backend, parse_dtype, read_model
from specjax.models.transformer import Model
from specjax.settings import Settings
from specjax.state import Params
from specjax.text.tokenizer import load_tokenizer
from specjax_kernels import Backend


class Source:
    """Engines that are given the same `Source` share its weights."""

    def __init__(self, name: str | Path) -> None:
        self.checkpoint = open_checkpoint(name)
        self.config = self.checkpoint.config
        self.tokenizer = load_tokenizer(name)
        self._models: dict[tuple[str, int, Backend], Model] = {}

    def check_weights(self) -> None:
        """Downloads them if need be, and reads their headers."""
        self.checkpoint.open_weights()

    def fingerprint(self) -> str:
        """The same under any name or dtype, and in every release: calibrations are stored under it."""
        weights, config = self.checkpoint.open_weights(), self.config
        # A fine-tune may leave the norms alone, but hardly its queries.
        queries = weights.read(f"model.layers.{config.num_layers - 1}.self_attn.q_proj.weight", slice(0, 8))
        sample = (
            each.astype(ml_dtypes.bfloat16).tobytes() for each in (weights.read("model.norm.weight"), queries)
        )
        shape = f"{config.num_layers} {config.num_heads} {config.num_kv_heads} "
        return hashlib.sha256(shape.encode() + b"".join(sample)).hexdigest()[:12]

    def is_loaded(self, settings: Settings) -> bool:
        return any(key[:2] == (settings.dtype, settings.tensor_parallel) for key in self._models)

    def load(self, settings: Settings, backend: Backend) -> Model:
        dtype, devices, _ = key = settings.dtype, settings.tensor_parallel, backend
        if key not in self._models:
            self._models[key] = read_model(self.checkpoint, parse_dtype(dtype), backend, devices)
        return self._models[key]


def as_source(model: str | Path | Source) -> Source:
    return model if isinstance(model, Source) else Source(model)


def load_sources(sources: Sequence[Source], settings: Settings) -> Params:
    for source in sources:
        source.check_weights()  # All of them, before the slow steps.
    enable_compilation_cache()
    backend = parse_backend(settings.backend, [source.config for source in sources], settings.page_size)
    return Params(*(source.load(settings, backend) for source in sources))


def make_calibrator(sources: Sequence[Source], params: Params, **options: Any) -> Calibrator:
    return Calibrator(params, sources[0].tokenizer, [source.fingerprint() for source in sources], **options)
