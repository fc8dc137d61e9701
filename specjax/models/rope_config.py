"""Reading RoPE settings from config.json, in the spellings of Transformers 4 and 5."""

import math

from specjax.models.json_files import Json, count, flag, number, section, wrong_value
from specjax.models.rope import (
    DynamicScaling,
    LinearScaling,
    Llama3Scaling,
    LongScaling,
    Rope,
    Scaling,
    YarnScaling,
)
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
# Phi-3 has no other scaling. Its first configs call this one "su" or "yarn".
_LONGROPE_KEYS = {"factor", "attention_factor", "short_factor", "long_factor"}
_PHI3_KEYS_BY_TYPE = {"default": set[str](), **dict.fromkeys(("longrope", "su", "yarn"), _LONGROPE_KEYS)}
# Dynamic scaling has no end of its own. InternLM's makers run it to 6.1 times the original length at factor 2.
_DYNAMIC_REACH = 8


def parse_rope(config: Json, max_positions: int, has_longrope: bool = False) -> Rope:
    settings, keys = _gather_settings(config), _PHI3_KEYS_BY_TYPE if has_longrope else _KEYS_BY_TYPE
    kind = settings.get("rope_type", "default")
    if not isinstance(kind, str) or kind not in keys:
        raise SpecjaxError(f"RoPE type {kind!r} is not supported; use one of {', '.join(keys)}.")
    if unknown := sorted(settings.keys() - _COMMON_KEYS - keys[kind]):
        raise SpecjaxError(
            f"RoPE type {kind!r} has no setting {', '.join(unknown)}; remove that, or correct rope_type."
        )
    if (share := number(settings, "partial_rotary_factor", 1.0)) != 1 and not has_longrope:
        raise SpecjaxError(
            "partial_rotary_factor is supported only for phi3; use a model that rotates whole heads."
        )
    theta = number(settings, "rope_theta", 10_000.0)
    if theta <= 1:
        raise wrong_value("rope_theta", theta, "more than 1")
    if kind == "default":
        return Rope(theta, None, share)
    if has_longrope:
        return Rope(theta, _parse_longrope(settings, max_positions), share)
    return Rope(theta, _parse_scaling(kind, settings, max_positions))


def check_rotated_channels(rope: Rope, head_dim: int) -> None:
    if rope.rotated_share > 1 or (channels := rope.channels(head_dim)) < 2 or channels % 2:
        wanted = f"a share of the head's {head_dim} channels that is an even number of them"
        raise wrong_value("partial_rotary_factor", rope.rotated_share, wanted)
    if isinstance(scaling := rope.scaling, LongScaling):
        for key, factors in {
            "short_factor": scaling.short_factors,
            "long_factor": scaling.long_factors,
        }.items():
            if len(factors) != channels // 2:
                raise wrong_value(key, list(factors), f"a list of {channels // 2} numbers")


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


def _parse_longrope(settings: Json, max_positions: int) -> LongScaling:
    def factors(key: str) -> tuple[float, ...]:
        if not isinstance(listed := settings.get(key), list):
            raise wrong_value(key, listed, "a list of numbers")
        return tuple(number({key: each}, key) for each in listed)

    if (original_length := count(settings, _ORIGINAL_LENGTH)) < 2:
        raise wrong_value(_ORIGINAL_LENGTH, original_length, "2 or more")
    factor = max(1.0, number(settings, "factor", max_positions / original_length))
    amplitude = number(settings, "attention_factor", math.sqrt(1 + math.log(factor, original_length)))
    return LongScaling(factors("short_factor"), factors("long_factor"), original_length, amplitude)


def _yarn_attention_factor(factor: float, settings: Json) -> float:
    growth = 0.1 * math.log(factor)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * number(settings, "mscale")) / (1 + growth * number(settings, "mscale_all_dim"))
    return 1 + growth


def _without_nulls(fields: Json) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}
