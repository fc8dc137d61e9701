"""A model as its user named it: config and tokenizer at once, weights on demand."""

from pathlib import Path

from specjax.models.checkpoint import open_checkpoint
from specjax.models.load import parse_dtype, read_model, weight_bytes
from specjax.models.transformer import Model
from specjax.settings import Settings
from specjax.text.tokenizer import load_tokenizer


class Source:
    """Engines that are given the same `Source` share its weights."""

    def __init__(self, name: str | Path) -> None:
        self.checkpoint = open_checkpoint(name)
        self.config = self.checkpoint.config
        self.tokenizer = load_tokenizer(name)
        self._models: dict[tuple[str, str], Model] = {}

    def check_weights(self) -> None:
        """Downloads them if need be, and reads their headers."""
        self.checkpoint.open_weights()

    def bytes_to_load(self, settings: Settings) -> int:
        return (
            0 if variant(settings) in self._models else weight_bytes(self.config, parse_dtype(settings.dtype))
        )

    def load(self, settings: Settings) -> Model:
        if variant(settings) not in self._models:
            self._models[variant(settings)] = read_model(self.checkpoint, *variant(settings))
        return self._models[variant(settings)]


def variant(settings: Settings) -> tuple[str, str]:
    """The settings that shape the loaded weights."""
    return settings.dtype, settings.backend


def as_source(model: str | Path | Source) -> Source:
    return model if isinstance(model, Source) else Source(model)
