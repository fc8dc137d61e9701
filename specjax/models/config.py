"""The shape of a transformer, read from a Hugging Face config.json."""

from dataclasses import dataclass
from typing import Literal

from specjax.models.json_files import Json, count, flag, number, section, wrong_value
from specjax.models.rope import Rope
from specjax.models.rope_config import context_length, parse_rope
from specjax.utils.errors import SpecjaxError, quoted

MOST_LAYERS = 4096


@dataclass(frozen=True)
class ModelConfig:
    """Everything that the computation depends on. Hashable, so it can be static under `jit`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float
    rope: Rope
    tied_head: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    eos_ids: tuple[int, ...] = ()
    no_rope_layers: tuple[int, ...] = ()  # the layers whose queries and keys are not rotated
    layout: Literal["llama", "internlm2"] = "llama"  # how the checkpoint names and fuses its tensors


# What Transformers assumes for a key that config.json leaves out.
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_FAMILY_DEFAULTS: dict[str, Json] = {
    "llama": {"max_position_embeddings": 2048, "eos_token_id": 2},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": {**_QWEN_DEFAULTS, "head_dim": 128},
    "smollm3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "eos_token_id": 128001,
    },
    "internlm2": {"max_position_embeddings": 2048, "eos_token_id": 2, "bias": True},
}
_CLASS_NAMES = {"smollm3": "SmolLM3", "internlm2": "InternLM2"}  # where that is not the family's, capitalized
# Transformers has no InternLM2, so every such checkpoint names this class, whose computation specjax has.
_INTERNLM2_CODE = "modeling_internlm2.InternLM2ForCausalLM"

# Keys that change the computation whenever they are set, and the kind of model to use instead.
_UNSUPPORTED_KEYS = {
    "quantization_config": "the unquantized model",
    "compression_config": "the unquantized model",
    "quantization": "the unquantized model",
    "attention_chunk_size": "a model with full attention",
    "per_layer_config": "a model whose layers are all alike",
    "rope_interleaved": "a model whose RoPE pairs the two halves of a head",
}


def parse_config(config: Json, generation_config: Json | None = None) -> ModelConfig:
    """Parses config.json and generation_config.json, and refuses by name any setting that is not supported."""
    family = _family(config)
    defaults = _FAMILY_DEFAULTS[family]
    eos_ids = _eos_ids(config, generation_config or {}, defaults)
    config = {**defaults, **config}
    _refuse_unsupported(config, family)

    if (num_layers := count(config, "num_hidden_layers")) > MOST_LAYERS:
        raise wrong_value("num_hidden_layers", num_layers, f"{MOST_LAYERS} or fewer")
    hidden_size, num_heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    max_positions = count(config, "max_position_embeddings")
    rope = parse_rope(config, max_positions)
    attention_bias = family != "qwen2" and flag(config, "bias" if family == "internlm2" else "attention_bias")
    model = ModelConfig(
        vocab_size=count(config, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=count(config, "intermediate_size"),
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=count(config, "num_key_value_heads", num_heads),
        head_dim=count(config, "head_dim", hidden_size // num_heads),
        context_length=_within_first_chunk(config, context_length(rope, max_positions)),
        norm_eps=number(config, "rms_norm_eps", 1e-6),
        rope=rope,
        tied_head=flag(config, "tie_word_embeddings"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family in ("llama", "smollm3") and flag(config, "mlp_bias"),
        qk_norm=family == "qwen3",
        eos_ids=eos_ids,
        no_rope_layers=_no_rope_layers(config, num_layers) if family == "smollm3" else (),
        layout="internlm2" if family == "internlm2" else "llama",
    )
    if model.num_heads % model.num_kv_heads:
        raise wrong_value("num_key_value_heads", model.num_kv_heads, f"a divisor of the {num_heads} heads")
    if model.head_dim % 2:
        raise wrong_value("head_dim", model.head_dim, "an even number, as RoPE needs")
    _refuse_sliding_window(config, family, model)
    return model


def _no_rope_layers(config: Json, num_layers: int) -> tuple[int, ...]:
    """Returns the layers of a SmolLM3 that skip RoPE. Despite its name, the config's list has 0 for those."""
    if (rotates := config.get("no_rope_layers")) is None:
        interval = count(config, "no_rope_layer_interval", 4)
        return tuple(range(interval - 1, num_layers, interval))
    if (
        not isinstance(rotates, list)
        or len(rotates) < num_layers
        or any(each not in (0, 1) for each in rotates)
    ):
        raise wrong_value("no_rope_layers", rotates, f"a list of 1 or 0 for each of the {num_layers} layers")
    return tuple(layer for layer in range(num_layers) if not rotates[layer])


def _within_first_chunk(config: Json, length: int) -> int:
    """Limits a context length to the range in which dual chunk attention equals ordinary attention.

    Qwen2.5-1M uses it, and the two agree up to its first clamped position.
    """
    if not (chunks := section(config, "dual_chunk_attention_config")):
        return length
    size = count(chunks, "chunk_size")
    local = count(chunks, "local_size") if chunks.get("local_size") else 0
    if local >= size:
        raise wrong_value("local_size", local, "less than chunk_size")
    # Past the original length, scores are scaled as well.
    return min(length, size, 2 * (size - local), count(chunks, "original_max_position_embeddings", size))


def _family(config: Json) -> str:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _FAMILY_DEFAULTS:
        cause = "model_type is missing" if family is None else f"model_type {quoted(family)} is not supported"
        raise SpecjaxError(f"{cause}; use a model of type {', '.join(_FAMILY_DEFAULTS)}.")
    return family


def _refuse_unsupported(config: Json, family: str) -> None:
    for key, alternative in _UNSUPPORTED_KEYS.items():
        if config.get(key):
            raise SpecjaxError(f"{key} is not supported; use {alternative}.")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise SpecjaxError(f"hidden_act {quoted(activation)} is not supported; use a model with silu.")
    if not flag(config, "is_causal", True):
        raise SpecjaxError("is_causal false is not supported; use a causal language model.")
    expected = f"{_CLASS_NAMES.get(family, family.capitalize())}ForCausalLM"
    for architecture in _as_list(config.get("architectures")):
        if architecture != expected:
            raise SpecjaxError(
                f"architectures {quoted(architecture)} is not supported; use a {expected} model."
            )
    if _has_custom_code(config, family):
        raise SpecjaxError(
            "auto_map asks for the checkpoint's own code, which specjax never runs; "
            f"remove auto_map if the model is a standard {expected}."
        )


def _has_custom_code(config: Json, family: str) -> bool:
    code = section(config, "auto_map").get("AutoModelForCausalLM")
    # A fine-tune names the code of the model that it came from, as owner/name--module.Class.
    return code is not None and (family, str(code).rpartition("--")[2]) != ("internlm2", _INTERNLM2_CODE)


def _refuse_sliding_window(config: Json, family: str, model: ModelConfig) -> None:
    layer_types = _as_list(config.get("layer_types"))
    for layer_type in layer_types:
        if layer_type != "full_attention":
            raise SpecjaxError(
                f"layer_types {quoted(layer_type)} is not supported; use a model with full attention."
            )
    if layer_types or config.get("sliding_window") is None:
        return
    # A window that is switched on covers only Qwen's late layers, and only SmolLM3's that skip RoPE.
    is_late_enough = config.get("max_window_layers", 28) in range(model.num_layers)
    covers_a_layer = bool(model.no_rope_layers) if family == "smollm3" else is_late_enough
    is_on = family == "llama" or (flag(config, "use_sliding_window") and covers_a_layer)
    if is_on and (window := count(config, "sliding_window")) < model.context_length:
        raise SpecjaxError(f"sliding_window {window} is not supported; use a model with full attention.")


def _eos_ids(config: Json, generation_config: Json, defaults: Json) -> tuple[int, ...]:
    """Returns the end-of-sequence ids from both files, since chat models often list one in only one of them."""
    sources = [source for source in (config, generation_config) if "eos_token_id" in source] or [defaults]
    ids = [token for source in sources for token in _as_list(source.get("eos_token_id"))]
    for token in ids:
        if type(token) is not int:
            raise wrong_value("eos_token_id", token, "a token id or a list of them")
    # An id that the model cannot produce, such as -1, is a way to write "none".
    return tuple(sorted({token for token in ids if 0 <= token < count(config, "vocab_size")}))


def _as_list(value: object) -> list:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
