"""Reads the config.json of drafters that others release: EAGLE-3 in three layouts, and z-lab's DFlash.

These formats gain variants often. A drafter that is run wrongly only drafts badly, which is easy to miss, so
a key that is set and is not known here is refused.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from specjax.models.config import ModelConfig
from specjax.models.json_files import Json, count, flag, number, section, wrong_value
from specjax.models.rope import DynamicScaling
from specjax.networks.configs import BlockConfig, EagleConfig, Sight
from specjax.networks.fields import block_size, layer_ids, mask_token, parse_layers, sliding_layers
from specjax.utils.errors import SpecjaxError, quoted

# What Transformers saves beside a model's shape. None of it changes a forward pass.
INERT_KEYS = {
    *("architectures", "auto_map", "transformers_version", "has_no_defaults_at_init", "dtype", "torch_dtype"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "use_cache", "return_dict"),
    *(
        "attention_dropout",
        "initializer_range",
        "pretraining_tp",
        "id2label",
        "label2id",
        "tie_encoder_decoder",
    ),
    *("max_length", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "length_penalty"),
    *("num_beams", "num_beam_groups", "num_return_sequences", "target_model_type", "decoder_sparse_step"),
}
LAYER_KEYS = INERT_KEYS | {
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "rms_norm_eps"),
    *("max_position_embeddings", "original_max_position_embeddings", "partial_rotary_factor"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
}
FEATURES = "eagle_aux_hidden_state_layer_ids"
EAGLE_KEYS = {
    *("draft_vocab_size", "target_hidden_size", FEATURES),
    *("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"),
}
SPECULATORS_KEYS = {
    *("speculators_model_type", "speculators_version", "speculators_config", "model_type"),
    *("transformer_layer_config", "embed_requires_grad"),
}
# Any other value of these keys of `eagle_config` asks for a network that is not EAGLE-3.
ALWAYS_ON = "use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"
DFLASH_KEYS = {
    *("block_size", "mask_token_id", "target_layer_ids"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
}
FLAT_EAGLES = "LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"
DFLASH = "DFlashDraftModel"


def parse_flat(config: Json) -> BlockConfig | EagleConfig:
    """Tells apart the layouts whose config is a transformer's own, with a few more keys."""
    if "transformer_layer_config" in config:
        raise unsupported_kind("speculators_model_type is missing")
    named = config.get("architectures")
    architecture = named[0] if isinstance(named, list) and named else named or None
    if architecture == DFLASH or (architecture is None and "dflash_config" in config):
        return _parse_dflash(config)
    # The authors' own checkpoints call themselves plain Llama models.
    if architecture in FLAT_EAGLES or (
        architecture in (None, "LlamaForCausalLM") and "draft_vocab_size" in config
    ):
        return _parse_flat_eagle(config)
    cause = (
        "it names no kind of drafter" if architecture is None else f"{quoted(architecture)} is not supported"
    )
    raise unsupported_kind(cause)


def unsupported_kind(cause: str) -> SpecjaxError:
    return SpecjaxError(
        f"{cause}; use an EAGLE-3, DFlash or H-Spec drafter, or pass a plain model as --draft-model."
    )


def parse_speculators_eagle(config: Json) -> EagleConfig:
    nested = section(config, "transformer_layer_config")
    _refuse_unknown(config, INERT_KEYS | SPECULATORS_KEYS | EAGLE_KEYS)
    _refuse_unknown(nested, LAYER_KEYS, "transformer_layer_config.")
    if (family := nested.get("model_type", "qwen3")) not in ("llama", "qwen3"):
        raise wrong_value("transformer_layer_config.model_type", family, "llama or qwen3")
    eagle = _parse_eagle({"draft_vocab_size": 32000, **config}, parse_layers(nested, family))
    if (window := _windows(nested, eagle.layers, is_on=family == "llama")[0]) == 1:
        raise wrong_value("sliding_window", window, "2 or more")
    # Its window counts the chain's first position too.
    return dataclasses.replace(eagle, window=window and window - 1, norm_output=flag(config, "norm_output"))


def _parse_flat_eagle(config: Json) -> EagleConfig:
    """The original layout, and SpecForge's. Whatever family they name, the layer is Llama's."""
    own = section(config, "eagle_config")
    _refuse_unknown(config, LAYER_KEYS | EAGLE_KEYS | {"eagle_config"})
    _refuse_unknown(own, {FEATURES, *ALWAYS_ON}, "eagle_config.")
    # To SpecForge, `norm_output` says whether the head reads normed states, and not what is fed back.
    for fields, key in [(config, "norm_output"), *((own, key) for key in ALWAYS_ON)]:
        if not flag(fields, key, True):
            raise SpecjaxError(f"{key} false is not supported; remove it if the drafter is a standard EAGLE-3.")
    eagle = _parse_eagle(config, parse_layers(config, "llama"))
    if any(_windows(config, eagle.layers, is_on=False)):
        raise SpecjaxError(
            "use_sliding_window is not supported in this layout; remove it, and set draft_window."
        )
    if not own.get(FEATURES):
        return eagle
    return dataclasses.replace(eagle, fusion_layers=_inputs_after(layer_ids(own, FEATURES)))


def _parse_eagle(config: Json, layers: ModelConfig) -> EagleConfig:
    if layers.num_layers != 1:
        raise SpecjaxError(
            f"num_hidden_layers {layers.num_layers} is not supported; use an EAGLE-3 of one layer."
        )
    if isinstance(layers.rope.scaling, DynamicScaling):
        raise SpecjaxError(
            "RoPE type 'dynamic' is not supported in an EAGLE-3; remove it, and set draft_window."
        )
    return EagleConfig(
        layers=layers,
        vocabulary=count(config, "draft_vocab_size", layers.vocab_size),
        target_hidden_size=count(config, "target_hidden_size", layers.hidden_size),
        fusion_layers=layer_ids(config, FEATURES) if config.get(FEATURES) else None,
        norm_before_fc=flag(config, "norm_before_fc"),
        norms_each_feature=flag(config, "fc_norm"),
        norm_before_residual=flag(config, "norm_before_residual"),
    )


def _parse_dflash(config: Json) -> BlockConfig:
    own = section(config, "dflash_config")
    _refuse_unknown(config, LAYER_KEYS | DFLASH_KEYS | {"dflash_config", "num_target_layers", "is_causal"})
    _refuse_unknown(own, DFLASH_KEYS, "dflash_config.")
    layers, fields = parse_layers({**config, "is_causal": None}, "qwen3"), {**config, **own}
    size, windows = block_size(fields, 16), _windows(config, layers, is_on=False)
    if any(window and window < size for window in windows):
        raise wrong_value("sliding_window", config["sliding_window"], f"the block's {size} or more")
    each = zip(windows, sliding_layers(config, layers.num_layers), strict=True)
    return BlockConfig(
        layers=layers,
        pattern=("attention", "mlp") * layers.num_layers,
        sights=tuple(Sight(window, flag(config, "is_causal", slides), bool(window)) for window, slides in each),
        block_size=size,
        vocabulary=layers.vocab_size,
        mask_token=mask_token(fields),
        fusion_layers=_inputs_after(_dflash_features(fields, layers.num_layers)),
        shares_head=True,
        embedding_scale=number(fields, "input_embedding_scale", 1.0),
        logit_scale=number(fields, "output_multiplier", 1.0),
        logit_cap=number(fields, "final_logit_softcapping") if fields.get("final_logit_softcapping") else None,
    )


def _dflash_features(fields: Json, depth: int) -> tuple[int, ...]:
    """Returns the layers whose outputs it reads. By default they are evenly spaced, one for each of its own."""
    layers = count(fields, "num_target_layers")
    if fields.get("target_layer_ids") is not None:
        ids = layer_ids(fields, "target_layer_ids")
    elif depth == 1:
        ids = (layers // 2,)
    else:
        ids = tuple(round(1 + at * (layers - 4) / (depth - 1)) for at in range(depth))
    # Engines disagree on whether the last layer's output is taken before the final norm or after it.
    if not 0 <= min(ids) <= max(ids) < layers - 1:
        raise wrong_value("target_layer_ids", list(ids), f"layers before the last of the target's {layers}")
    return ids


def _inputs_after(outputs: tuple[int, ...]) -> tuple[int, ...]:
    """Renumbers layers whose outputs are read as the layers whose inputs those are."""
    return tuple(layer + 1 for layer in outputs)


def _windows(config: Json, layers: ModelConfig, is_on: bool) -> list[int | None]:
    """Returns each layer's `sliding_window`. `is_on` is the default of `use_sliding_window`."""
    if flag(config, "use_sliding_window") and not config.get("layer_types"):
        raise SpecjaxError("use_sliding_window needs layer_types; add that list.")
    is_on = flag(config, "use_sliding_window", is_on)
    return [
        count(config, "sliding_window") if slides and is_on else None
        for slides in sliding_layers(config, layers.num_layers)
    ]


def _refuse_unknown(config: Json, known: Collection[str], prefix: str = "") -> None:
    def is_unknown(key: str, value: Any) -> bool:
        return bool(value) and key not in known and not key.startswith("_")

    if unknown := [prefix + key for key, value in config.items() if is_unknown(key, value)]:
        raise SpecjaxError(
            f"{quoted(unknown[0])} is not supported, and may change what the drafter computes; "
            "remove it if it does not."
        )
