"""A model as its user named it: config and tokenizer at once, weights on demand."""

from pathlib import Path

from specjax.models.checkpoint import open_checkpoint
from specjax.models.load import parse_dtype, read_model
from specjax.models.transformer import Model
from specjax.settings import Settings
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

    def is_loaded(self, settings: Settings) -> bool:
        return any(key[:2] == (settings.dtype, settings.tensor_parallel) for key in self._models)

    def load(self, settings: Settings, backend: Backend) -> Model:
        dtype, devices, _ = key = settings.dtype, settings.tensor_parallel, backend
        if key not in self._models:
            self._models[key] = read_model(self.checkpoint, parse_dtype(dtype), backend, devices)
        return self._models[key]


def as_source(model: str | Path | Source) -> Source:
    return model if isinstance(model, Source) else Source(model)
