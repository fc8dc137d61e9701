"""Reading RoPE settings from config.json, in the spellings of Transformers 4 and 5."""

import math

from specjax.models.json_files import Json, count, flag, number, section, wrong_value
from specjax.models.rope import DynamicScaling, LinearScaling, Llama3Scaling, Rope, Scaling, YarnScaling
from specjax.utils.errors import SpecjaxError

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_COMMON_KEYS = {"rope_type", "rope_theta", "partial_rotary_factor", _ORIGINAL_LENGTH}
_KEYS_BY_TYPE: dict[str, set[str]] = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
}
# Dynamic scaling has no end of its own. InternLM's makers run it to 6.1 times the original length at factor 2.
_DYNAMIC_REACH = 8


def parse_rope(config: Json, max_positions: int) -> Rope:
    settings = _gather_settings(config)
    kind = settings.get("rope_type", "default")
    if not isinstance(kind, str) or kind not in _KEYS_BY_TYPE:
        raise SpecjaxError(f"RoPE type {kind!r} is not supported; use one of {', '.join(_KEYS_BY_TYPE)}.")
    if unknown := sorted(settings.keys() - _COMMON_KEYS - _KEYS_BY_TYPE[kind]):
        raise SpecjaxError(
            f"RoPE type {kind!r} has no setting {', '.join(unknown)}; remove that, or correct rope_type."
        )
    if number(settings, "partial_rotary_factor", 1.0) != 1:
        raise SpecjaxError("partial_rotary_factor is not supported; use a model that rotates whole heads.")
    theta = number(settings, "rope_theta", 10_000.0)
    if theta <= 1:
        raise wrong_value("rope_theta", theta, "more than 1")
    return Rope(theta, None if kind == "default" else _parse_scaling(kind, settings, max_positions))


def context_length(rope: Rope, max_positions: int) -> int:
    """Returns the context length after RoPE scaling.

    Linear and YaRN configs often state the length before scaling, while Llama 3's state the length after.
    """
    if isinstance(rope.scaling, DynamicScaling):
        return round(max_positions * max(rope.scaling.factor, _DYNAMIC_REACH))
    if isinstance(rope.scaling, LinearScaling | YarnScaling):
        return max(max_positions, round(rope.scaling.original_length * rope.scaling.factor))
    return max_positions


def _gather_settings(config: Json) -> Json:
    """Merges RoPE's settings from every place where a config may hold them.

    Later ones win, as in Transformers.
    """
    settings = _without_nulls({key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")})
    newer, older = section(config, "rope_parameters"), section(config, "rope_scaling")
    # Adding rope_scaling to a newer config, as model cards advise, must not lose its theta.
    settings |= _without_nulls({"rope_theta": newer.get("rope_theta")})
    settings |= _without_nulls(older or newer)
    settings |= _without_nulls({_ORIGINAL_LENGTH: config.get(_ORIGINAL_LENGTH)})
    if "type" in settings:
        settings.setdefault("rope_type", settings.pop("type"))
    return settings


def _parse_scaling(kind: str, settings: Json, max_positions: int) -> Scaling:
    factor = number(settings, "factor")
    if factor < 1:
        raise wrong_value("The RoPE factor", factor, "1 or more")
    if kind == "dynamic":  # As in Transformers, an original length in the config has no say.
        return DynamicScaling(factor, max_positions)
    original_length = count(settings, _ORIGINAL_LENGTH, max_positions)
    if kind == "linear":
        return LinearScaling(factor, original_length)
    if kind == "llama3":
        low, high = number(settings, "low_freq_factor"), number(settings, "high_freq_factor")
        if high < low:
            raise wrong_value("high_freq_factor", high, "low_freq_factor or more")
        return Llama3Scaling(factor, original_length, low, high)
    return YarnScaling(
        factor,
        original_length,
        attention_factor=number(settings, "attention_factor", _yarn_attention_factor(factor, settings)),
        beta_fast=number(settings, "beta_fast", 32.0),
        beta_slow=number(settings, "beta_slow", 1.0),
        truncate=flag(settings, "truncate", True),
    )


def _yarn_attention_factor(factor: float, settings: Json) -> float:
    growth = 0.1 * math.log(factor)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * number(settings, "mscale")) / (1 + growth * number(settings, "mscale_all_dim"))
    return 1 + growth


def _without_nulls(fields: Json) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}
