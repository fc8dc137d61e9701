"""A Hugging Face checkpoint: its config at once, its weights only when they are asked for."""

from dataclasses import dataclass
from pathlib import Path

from specjax.errors import SpecjaxError
from specjax.models.config import ModelConfig, parse_config
from specjax.models.hub import ModelFiles, find_model
from specjax.models.json_files import read_json, read_optional_json
from specjax.models.weights import Weights, tensor_shapes

__all__ = ["Checkpoint", "Weights", "open_checkpoint", "tensor_shapes"]

_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    files: ModelFiles
    config: ModelConfig

    @property
    def name(self) -> str:
        """The hub id or folder, as the user gave it."""
        return self.files.name

    @property
    def folder(self) -> Path:
        return self.files.folder

    def open_weights(self) -> Weights:
        """Download the weights if need be, and check every tensor's header against the config."""
        if not self.files.has(_SHARD_INDEX):
            self.files.fetch([_SINGLE_FILE], progress=True)
        if self.files.has(_SINGLE_FILE):
            return Weights([self.folder / _SINGLE_FILE], self.config)
        shards = self._shard_names()
        self.files.fetch(shards, progress=True)
        for shard in shards:
            if not self.files.has(shard):
                raise SpecjaxError(f"{self.name} lacks the shard {shard}; download the model again.")
        return Weights([self.folder / shard for shard in shards], self.config)

    def _shard_names(self) -> list[str]:
        self.files.fetch([_SHARD_INDEX])
        index = self.folder / _SHARD_INDEX
        if not index.is_file():
            raise SpecjaxError(self._explain_missing_weights())
        weight_map = read_json(index).get("weight_map")
        shards = list(weight_map.values()) if isinstance(weight_map, dict) else []
        if not shards or not all(isinstance(shard, str) and Path(shard).name == shard for shard in shards):
            raise SpecjaxError(f"{index} needs a weight_map of files beside it; download the model again.")
        return sorted(set(shards))

    def _explain_missing_weights(self) -> str:
        if any(self.folder.glob("model-*.safetensors")):
            return f"{self.name} has shards but no {_SHARD_INDEX}; download the model again."
        if any(path.suffix in (".bin", ".pt", ".pth") for path in self.folder.iterdir()):
            return f"{self.name} has only pickled weights, which can run code; convert them to safetensors."
        return f"{self.name} has no {_SINGLE_FILE}; use a model with safetensors weights, not pickle or GGUF."


def open_checkpoint(source: str | Path) -> Checkpoint:
    """Read the config of a folder or hub id. No weights move, so a bad request can be refused cheaply."""
    files = find_model(source, "config.json", optional=["generation_config.json"])
    config = read_json(files.folder / "config.json")
    generation_config = read_optional_json(files.folder / "generation_config.json")
    try:
        return Checkpoint(files, parse_config(config, generation_config))
    except SpecjaxError as error:
        raise SpecjaxError(f"In the config.json of {files.name}: {error}") from error
