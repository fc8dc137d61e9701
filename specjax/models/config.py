"""The shape of a transformer, read from a Hugging Face config.json."""

from dataclasses import dataclass, replace

from specjax.models.families import FAMILIES, Family, Layout
from specjax.models.json_files import Json, count, flag, number, section, wrong_value
from specjax.models.quantization_config import Format, parse_format
from specjax.models.rope import Rope
from specjax.models.rope_config import check_rotated_channels, context_length, parse_rope
from specjax.utils.errors import SpecjaxError, quoted

MOST_LAYERS = MOST_EXPERTS = 4096


@dataclass(frozen=True)
class Experts:
    """A mixture of experts, which takes the place of the MLP in all but the `dense_layers`."""

    count: int
    chosen: int  # for each token
    size: int  # of each one's MLP
    is_normalized: bool = True  # whether the chosen experts' weights add up to 1
    dense_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class SlidingWindow:
    size: int  # the keys that a query sees, its own included
    layers: tuple[int, ...]  # The others see every key.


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
    layout: Layout = "llama"
    experts: Experts | None = None
    format: Format | None = None  # of a quantized checkpoint
    window: SlidingWindow | None = None

    def window_in(self, layer: int) -> int | None:
        return self.window.size if self.window and layer in self.window.layers else None

    @property
    def shared_window(self) -> int | None:
        """The window's size if every layer has it, so that older KV is never read again."""
        return self.window.size if self.window and len(self.window.layers) == self.num_layers else None

    def experts_in(self, layer: int) -> Experts | None:
        return None if self.experts is None or layer in self.experts.dense_layers else self.experts


# Keys that change the computation whenever they are set, and the kind of model to use instead.
_UNSUPPORTED_KEYS = {
    "attention_chunk_size": "a model with full attention",
    "interleaved_sliding_window": "a config that has sliding_window and layer_types",
    "llama_4_scaling": "a model whose queries are not scaled by position",
    "per_layer_config": "a model whose layers are all alike",
    "rope_interleaved": "a model whose RoPE pairs the two halves of a head",
}


def parse_config(config: Json, generation_config: Json | None = None) -> ModelConfig:
    """Parses config.json and generation_config.json, and refuses by name any setting that is not supported."""
    family = _family(config)
    defaults = family.defaults
    eos_ids = _eos_ids(config, generation_config or {}, defaults)
    config = {**defaults, **config}
    _refuse_unsupported(config, family)

    if (num_layers := count(config, "num_hidden_layers")) > MOST_LAYERS:
        raise wrong_value("num_hidden_layers", num_layers, f"{MOST_LAYERS} or fewer")
    hidden_size, num_heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    max_positions = count(config, "max_position_embeddings")
    rope = parse_rope(config, max_positions, family.has_longrope)
    attention_bias = family.bias_key is not None and flag(config, family.bias_key)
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
        qkv_bias=attention_bias or family.has_qkv_bias,
        output_bias=attention_bias,
        mlp_bias=family.reads_mlp_bias and flag(config, "mlp_bias"),
        qk_norm=family.has_qk_norm,
        eos_ids=eos_ids,
        no_rope_layers=_no_rope_layers(config, num_layers) if family.skips_rope else (),
        layout=family.layout,
        experts=_experts(config, num_layers) if family.has_experts else None,
        format=parse_format(config),
    )
    if model.num_heads % model.num_kv_heads:
        raise wrong_value("num_key_value_heads", model.num_kv_heads, f"a divisor of the {num_heads} heads")
    if model.head_dim % 2:
        raise wrong_value("head_dim", model.head_dim, "an even number, as RoPE needs")
    check_rotated_channels(rope, model.head_dim)
    return replace(model, window=_sliding_window(config, family, model))


def _experts(config: Json, num_layers: int) -> Experts:
    total = count(config, "num_experts", count(config, "num_local_experts", 128))
    if total > MOST_EXPERTS:
        raise wrong_value("num_experts", total, f"{MOST_EXPERTS} or fewer")
    if (chosen := count(config, "num_experts_per_tok")) > total:
        raise wrong_value("num_experts_per_tok", chosen, f"at most the {total} experts")
    step, listed = count(config, "decoder_sparse_step", 1), _as_list(config.get("mlp_only_layers"))
    if not all(type(each) is int for each in listed):
        raise wrong_value("mlp_only_layers", listed, "a list of layer numbers")
    dense = tuple(layer for layer in range(num_layers) if layer in listed or (layer + 1) % step)
    return Experts(total, chosen, count(config, "moe_intermediate_size"), flag(config, "norm_topk_prob"), dense)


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


def _family(config: Json) -> Family:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        cause = "model_type is missing" if family is None else f"model_type {quoted(family)} is not supported"
        raise SpecjaxError(f"{cause}; use a model of type {', '.join(FAMILIES)}.")
    return FAMILIES[family]


def _refuse_unsupported(config: Json, family: Family) -> None:
    for key, alternative in _UNSUPPORTED_KEYS.items():
        if config.get(key):
            raise SpecjaxError(f"{key} is not supported; use {alternative}.")
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise SpecjaxError(f"hidden_act {quoted(activation)} is not supported; use a model with silu.")
    if not flag(config, "is_causal", True):
        raise SpecjaxError("is_causal false is not supported; use a causal language model.")
    expected = f"{family.class_name}ForCausalLM"
    for architecture in _as_list(config.get("architectures")):
        if architecture not in (expected, f"{family.former_class or family.class_name}ForCausalLM"):
            raise SpecjaxError(
                f"architectures {quoted(architecture)} is not supported; use a {expected} model."
            )
    if _has_custom_code(config, family):
        raise SpecjaxError(
            "auto_map asks for the checkpoint's own code, which specjax never runs; "
            f"remove auto_map if the model is a standard {expected}."
        )


def _has_custom_code(config: Json, family: Family) -> bool:
    code = section(config, "auto_map").get("AutoModelForCausalLM")
    # A fine-tune names the code of the model that it came from, as owner/name--module.Class.
    return code is not None and str(code).rpartition("--")[2] != family.own_code


def _sliding_window(config: Json, family: Family, model: ModelConfig) -> SlidingWindow | None:
    """Returns None if the window is switched off, covers no layer, or holds the whole context."""
    layers, listed = range(model.num_layers), _sliding_layer_types(config, family, model.num_layers)
    is_on = family.window_switch is None or flag(config, family.window_switch)
    if not is_on or config.get("sliding_window") is None:
        if listed:
            raise SpecjaxError(
                "layer_types has 'sliding_attention', but sliding_window is null or off; correct either."
            )
        return None
    if listed is not None and family.reads_layer_types:
        covered = listed
    elif family.sliding == "late":
        if type(first := config.get("max_window_layers", 28)) is not int:
            raise wrong_value("max_window_layers", first, "a layer number")
        covered = tuple(layer for layer in layers if layer >= first)
    else:
        covered = model.no_rope_layers if family.sliding == "unrotated" else tuple(layers)
    if not covered or (size := count(config, "sliding_window")) >= model.context_length:
        return None
    if family.sliding is None:
        raise SpecjaxError(
            f"sliding_window {size} is not supported for model_type {config['model_type']}; "
            "remove it, or use model_type mistral if the model has a window."
        )
    if listed not in (None, covered):
        raise wrong_value(
            "layer_types", config["layer_types"], "all sliding_attention, as this family's layers are"
        )
    return SlidingWindow(size, covered)


def _sliding_layer_types(config: Json, family: Family, num_layers: int) -> tuple[int, ...] | None:
    """Returns the layers that `layer_types` gives a window, or None if there is no such list."""
    if not (kinds := _as_list(config.get("layer_types"))):
        return None
    known = ["full_attention", *["sliding_attention"] * (family.sliding is not None)]
    for kind in kinds:
        if kind not in known:
            raise SpecjaxError(f"layer_types {quoted(kind)} is not supported; use {' or '.join(known)}.")
    if "sliding_attention" in kinds and len(kinds) != num_layers:
        raise wrong_value("layer_types", kinds, f"a list of {num_layers}")
    return tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")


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
