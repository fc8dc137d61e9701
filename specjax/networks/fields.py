"""Reads the fields that the configs of several kinds of drafter have in common."""

from specjax.core.state import MAX_DRAFTS
from specjax.models.config import ModelConfig, parse_config
from specjax.models.json_files import Json, count, wrong_value
from specjax.utils.fields import check_keys

# A drafter's reader deals with these, which mean something else in the config of a whole model.
NOT_OF_LAYERS = "architectures", "auto_map", "layer_types", "sliding_window", "eos_token_id"


def parse_layers(config: Json, family: str) -> ModelConfig:
    """Returns the sizes and RoPE of a drafter's layers, which are those of `family`."""
    return parse_config({**config, **dict.fromkeys(NOT_OF_LAYERS), "model_type": family})


def sliding_layers(config: Json, layers: int) -> list[bool]:
    kinds = config.get("layer_types") or ["full_attention"] * layers
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise wrong_value("layer_types", kinds, f"a list of {layers}")
    check_keys(kinds, ["full_attention", "sliding_attention"], "layer type")
    return [kind == "sliding_attention" for kind in kinds]


def layer_ids(config: Json, key: str) -> tuple[int, ...]:
    ids = config.get(key)
    if not isinstance(ids, list) or not ids or not all(type(each) is int and each >= 0 for each in ids):
        raise wrong_value(key, ids, "a list of layer numbers")
    return tuple(ids)


def block_size(config: Json, default: int) -> int:
    if not 2 <= (size := count(config, "block_size", default)) <= MAX_DRAFTS + 1:
        raise wrong_value("block_size", size, f"a number from 2 to {MAX_DRAFTS + 1}")
    return size


def mask_token(config: Json) -> int:
    if type(token := config.get("mask_token_id")) is not int or token < 0:
        raise wrong_value("mask_token_id", token, "a token id")
    return token
