"""A Hugging Face checkpoint: its config at once, its weights only when they are asked for."""

import functools
import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes

from specjax.models.config import ModelConfig, parse_config
from specjax.models.digest import digest
from specjax.models.end_of_turn import TOKENIZER_CONFIGS, TOKENIZERS, tokenizer_eos_id
from specjax.models.hub import ModelFiles, find_model
from specjax.models.json_files import read_json, read_optional_json
from specjax.models.weights import Weights, tensor_shapes
from specjax.utils.errors import SpecjaxError

__all__ = ["Checkpoint", "Weights", "open_checkpoint", "tensor_shapes", "weight_files"]

_CONFIGS = ("config.json", "generation_config.json")
_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")
_FILE_NAME = re.compile(r"[^/\0]{1,255}")


@dataclass(frozen=True)
class Checkpoint:
    files: ModelFiles
    config: ModelConfig  # as its files state it; `Weights.config` also knows whether the head is tied

    @property
    def name(self) -> str:
        """The hub id or folder, as the user gave it."""
        return self.files.name

    @property
    def folder(self) -> Path:
        return self.files.folder

    def open_weights(self) -> Weights:
        """Downloads the weights if need be, and checks every tensor's header against the config."""
        return self._weights

    @functools.cached_property
    def _weights(self) -> Weights:
        return Weights(weight_files(self.files), self.config)

    def known_config(self) -> ModelConfig:
        """Returns `Weights.config` if weights are on disk, and otherwise the config as its files state it."""
        return self.open_weights().config if any(self.folder.glob("*.safetensors")) else self.config

    def sampling_defaults(self) -> dict[str, Any]:
        """Returns what generation_config.json says of sampling, by the names of the request options."""
        given = read_optional_json(self.folder / "generation_config.json")
        options = {key.replace("_new", ""): given[key] for key in _SAMPLING_KEYS if given.get(key) is not None}
        if given.get("do_sample") is False:
            return options | {"temperature": 0.0}
        return {"temperature": 1.0} | options if given.get("do_sample") else options

    def digest(self) -> str:
        """Returns a hash of all the weights, the config, the tokenizer and the chat template."""
        optional = [*TOKENIZER_CONFIGS, "chat_template.jinja"]
        find_model(self.files.source, *TOKENIZERS, "config.json", optional=optional)
        tokenizer = [*filter(self.files.has, TOKENIZERS)][:1]
        return digest(self.files, [*_CONFIGS, *tokenizer, *optional], weight_files(self.files))

    def fingerprint(self) -> str:
        """Returns a short id of the model, from a sample of its weights.

        It is the same under any name or dtype, and must not change between releases, since calibrations and
        drafters store it.
        """
        weights, config = self.open_weights(), self.config
        hashed = hashlib.sha256(f"{config.num_layers} {config.num_heads} {config.num_kv_heads}".encode())
        # A fine-tune may touch only one kind of tensor, so each kind is sampled, in three layers.
        layers = tuple(f"model.layers.{i}." for i in (0, config.num_layers // 2, config.num_layers - 1))
        for name in sorted(tensor_shapes(config)):
            if name.startswith(layers) or not name.startswith("model.layers."):
                hashed.update(weights.read(name, slice(0, 8)).astype(ml_dtypes.bfloat16).tobytes())
        return hashed.hexdigest()[:12]


def weight_files(files: ModelFiles) -> list[Path]:
    if not files.has(_SHARD_INDEX):
        files.fetch([_SINGLE_FILE], progress=True)
    if files.has(_SINGLE_FILE):
        return [files.folder / _SINGLE_FILE]
    shards = _shard_names(files)
    files.fetch(shards, progress=True)
    for shard in shards:
        if not files.has(shard):
            raise SpecjaxError(f"{files.name} lacks the shard {shard}; download the model again.")
    return [files.folder / shard for shard in shards]


def _shard_names(files: ModelFiles) -> list[str]:
    files.fetch([_SHARD_INDEX])
    index = files.folder / _SHARD_INDEX
    if not index.is_file():
        raise SpecjaxError(_explain_missing_weights(files))
    weight_map = read_json(index).get("weight_map")
    shards = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not shards or not all(isinstance(shard, str) and _FILE_NAME.fullmatch(shard) for shard in shards):
        raise SpecjaxError(f"{index} needs a weight_map of files beside it; download the model again.")
    return sorted(set(shards))


def _explain_missing_weights(files: ModelFiles) -> str:
    if any(files.folder.glob("model-*.safetensors")):
        return f"{files.name} has shards but no {_SHARD_INDEX}; download the model again."
    if any(path.suffix in (".bin", ".pt", ".pth") for path in files.folder.iterdir()):
        return f"{files.name} has only pickled weights, which can run code; convert them to safetensors."
    return f"{files.name} has no {_SINGLE_FILE}; use a model with safetensors weights, not pickle or GGUF."


def open_checkpoint(source: str | Path) -> Checkpoint:
    """Reads the config of a folder or hub id.

    No weights are downloaded, so a bad request is refused cheaply.
    """
    files = find_model(source, "config.json", optional=["generation_config.json"])
    config = read_json(files.folder / "config.json")
    generation_config = read_optional_json(files.folder / "generation_config.json")
    try:
        parsed = parse_config(config, generation_config)
    except SpecjaxError as error:
        raise SpecjaxError(f"In the config.json of {files.name}: {error}") from error
    if (eos := tokenizer_eos_id(files, parsed.eos_ids)) is not None and 0 <= eos < parsed.vocab_size:
        parsed = replace(parsed, eos_ids=tuple(sorted({*parsed.eos_ids, eos})))
    return Checkpoint(files, parsed)
