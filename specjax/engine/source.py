"""A model as its user named it: config and tokenizer at once, weights on demand."""

from pathlib import Path

import jax.numpy as jnp

from specjax.models.checkpoint import open_checkpoint
from specjax.models.load import read_model, weight_bytes
from specjax.models.transformer import Model
from specjax.text.tokenizer import load_tokenizer
from specjax_kernels import Backend


class Source:
    """Engines that are given the same `Source` share its weights."""

    def __init__(self, name: str | Path) -> None:
        self.checkpoint = open_checkpoint(name)
        self.config = self.checkpoint.config
        self.tokenizer = load_tokenizer(name)
        self._models: dict[tuple[jnp.dtype, Backend], Model] = {}

    def bytes_to_load(self, dtype: jnp.dtype, backend: Backend) -> int:
        return 0 if (dtype, backend) in self._models else weight_bytes(self.config, dtype)

    def load(self, dtype: jnp.dtype, backend: Backend) -> Model:
        if (dtype, backend) not in self._models:
            self._models[dtype, backend] = read_model(self.checkpoint, dtype, backend)
        return self._models[dtype, backend]


def as_source(model: str | Path | Source) -> Source:
    return model if isinstance(model, Source) else Source(model)
