"""A trained drafter's config.json. Our own H-Spec and DFlash use the layout of the `speculators` library."""

import dataclasses
import re
from typing import Any

from specjax.models.config import ModelConfig
from specjax.models.json_files import Json, count, flag, section
from specjax.models.rope_config import parse_rope
from specjax.networks.configs import SEED_MODES, BlockConfig, DrafterConfig, MambaConfig, MemoryConfig, Sight
from specjax.networks.fields import block_size, layer_ids, mask_token, parse_layers, sliding_layers
from specjax.networks.released import parse_flat, parse_speculators_eagle, unsupported_kind
from specjax.utils.errors import SpecjaxError, quoted
from specjax.utils.fields import check_keys

VERSION = 1
OURS = "specjax"  # the section that holds the version, and the model that it was trained on
HYBRID, DFLASH = "mamba_attn_hybrid", "dflash"
ROPE_KEYS = (
    "max_position_embeddings",
    "original_max_position_embeddings",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
)
# Ablations and variants whose computation differs.
UNSUPPORTED_KEYS = (
    "sample_from_anchor",
    "disable_mamba_init_state_injection",
    "disable_target_kv_reuse",
    "sliding_window_prefix",
    "layer_mapping",
    "no_mlp_layer_indices",
)


def parse_drafter(config: Json) -> DrafterConfig:
    if (version := count(section(config, OURS), "version", VERSION)) != VERSION:
        raise SpecjaxError(f"this specjax reads drafters of version {VERSION}, not {version}; upgrade it.")
    if memory := section(config, "memory"):
        sizes: Any = {f.name: count(memory, f.name) for f in dataclasses.fields(MemoryConfig) if f.type is int}
        return MemoryConfig(**sizes, has_bias=flag(memory, "has_bias"))
    if (kind := config.get("speculators_model_type")) is None:
        return parse_flat(config)
    if kind == "eagle3":
        return parse_speculators_eagle(config)
    if kind not in (HYBRID, DFLASH):
        raise unsupported_kind(f"{quoted(kind)} drafters are not supported")
    for key in UNSUPPORTED_KEYS:
        if config.get(key):
            raise SpecjaxError(f"{key} is not supported; use a drafter trained without it.")
    if config.get("attn_rope") is False:
        raise SpecjaxError("attn_rope false is not supported; use a drafter trained with RoPE.")
    return _parse_block(config, is_hybrid=kind == HYBRID)


def _parse_block(config: Json, is_hybrid: bool) -> BlockConfig:
    nested = section(config, "transformer_layer_config")
    # Whatever family it names, the sub-layers are Qwen3's.
    family = "llama" if nested.get("model_type") == "llama" else "qwen3"
    layers = parse_layers(nested, family)
    shared: dict[str, Any] = {
        "layers": dataclasses.replace(layers, qk_norm=flag(config, "use_qk_norm", True)),
        "sights": _sights(config, nested, layers.num_layers),
        "block_size": block_size(config, 8),
        "vocabulary": count(config, "draft_vocab_size", 32000),
        "mask_token": mask_token(config),
    }
    if not is_hybrid:
        fusion = layer_ids(config, "aux_hidden_state_layer_ids")
        return BlockConfig(**shared, pattern=("attention", "mlp") * layers.num_layers, fusion_layers=fusion)

    check_keys([config.get("markov_head_type") or "vanilla"], ["vanilla"], "markov_head_type")
    check_keys([seed_mode := str(config.get("mamba_seed_mode") or "shared")], SEED_MODES, "mamba_seed_mode")
    sizes = [count(config, f"mamba_{size}") for size in ("num_heads", "head_dim", "d_state", "n_groups")]
    pattern = config.get("block_pattern")
    return BlockConfig(
        **shared,
        pattern=tuple(" ".join(map(str, pattern if isinstance(pattern, list) else [pattern])).lower().split()),
        fusion_layers=layer_ids(config, "latent_fusion_layer_ids"),
        kv_layers=layer_ids(config, "attn_kv_layer_ids"),
        mamba=MambaConfig(*sizes, count(config, "mamba_conv_kernel", 4), seed_mode),  # type: ignore[call-arg,arg-type]
        markov_rank=count(config, "markov_rank") if config.get("markov_rank") else 0,
        norms_each_feature=flag(config, "fc_norm"),
    )


def _sights(config: Json, nested: Json, layers: int) -> tuple[Sight, ...]:
    is_causal = not flag(config, "sliding_window_non_causal")
    return tuple(
        Sight(count(nested, "sliding_window"), is_causal) if slides else Sight(None, False)
        for slides in sliding_layers(nested, layers)
    )


def describe_drafter(config: BlockConfig | MemoryConfig, name: str, fingerprint: str, model: Json) -> Json:
    """Returns the config.json that `parse_drafter` reads.

    The last three arguments describe the model that the drafter is trained on.
    """
    ours = {OURS: {"version": VERSION, "model": name, "fingerprint": fingerprint}}
    if isinstance(config, MemoryConfig):
        return ours | {"memory": dataclasses.asdict(config)}
    kind, (window, is_causal, _) = DFLASH if config.mamba is None else HYBRID, config.sights[0]
    described: dict[str, Any] = {
        "speculators_model_type": kind,
        "architectures": ["DFlashDraftModel" if config.mamba is None else "MambaAttnHybridDraftModel"],
        "speculators_config": {
            "algorithm": kind,
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": config.drafts}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": name, "architectures": model.get("architectures") or []},
        },
        "transformer_layer_config": _describe_layers(config.layers, window, model),
        "block_size": config.block_size,
        "draft_vocab_size": config.vocabulary,
        "mask_token_id": config.mask_token,
        "sliding_window_non_causal": window is not None and not is_causal,
        "tie_word_embeddings": False,  # Its head has fewer rows than its embedding.
    }
    if (mamba := config.mamba) is None:
        return ours | described | {"aux_hidden_state_layer_ids": list(config.fusion_layers)}
    hybrid = {
        "block_pattern": list(config.pattern),
        "latent_fusion_layer_ids": list(config.fusion_layers),
        "attn_kv_layer_ids": list(config.kv_layers or ()),
        # For H-Spec, `speculators` takes these as the layers whose KV it fetches, not as the fused ones.
        "aux_hidden_state_layer_ids": sorted(set(config.kv_layers or ())),
        "mamba_num_heads": mamba.heads,
        "mamba_head_dim": mamba.head_dim,
        "mamba_d_state": mamba.state,
        "mamba_n_groups": mamba.groups,
        "mamba_conv_kernel": mamba.taps,
        "mamba_seed_mode": mamba.seed_mode,
        "markov_rank": config.markov_rank,
        "use_qk_norm": config.layers.qk_norm,
        "fc_norm": config.norms_each_feature,
    }
    if config.trains_confidence:
        hybrid |= {"enable_confidence_head": True, "confidence_head_with_markov": config.markov_rank > 0}
    return ours | described | hybrid


def _describe_layers(layers: ModelConfig, window: int | None, model: Json) -> Json:
    rope = {key: model[key] for key in ROPE_KEYS if model.get(key) is not None}
    if layers.rope.scaling is None and model.get("model_type") == "phi3":  # It has not taken the model's RoPE.
        rope = {"max_position_embeddings": layers.context_length}
    if parse_rope(rope, layers.context_length).theta != layers.rope.theta:  # SmolLM3's default is not Qwen3's.
        rope["rope_theta"] = layers.rope.theta
    return rope | {
        "model_type": "qwen3",
        "vocab_size": layers.vocab_size,
        "hidden_size": layers.hidden_size,
        "intermediate_size": layers.intermediate_size,
        "num_hidden_layers": layers.num_layers,
        "num_attention_heads": layers.num_heads,
        "num_key_value_heads": layers.num_kv_heads,
        "head_dim": layers.head_dim,
        "rms_norm_eps": layers.norm_eps,
        "attention_bias": layers.qkv_bias,
        "tie_word_embeddings": False,
        "layer_types": ["full_attention" if window is None else "sliding_attention"] * layers.num_layers,
        "use_sliding_window": window is not None,
        "sliding_window": window,
    }


def stored_name(config: DrafterConfig, name: str) -> str:
    """Returns a variable's name in the checkpoint. DFlash numbers whole layers there, not sub-layers."""
    if config.method != "dflash":
        return name
    name = name.replace("mlp_norm", "post_attention_layernorm")
    return re.sub(r"^layers\.(\d+)", lambda found: f"layers.{int(found[1]) // 2}", name)
