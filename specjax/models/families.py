"""What sets each family of models apart. All of them run on one transformer."""

from typing import Any, Literal, NamedTuple, TypeAlias

from specjax.models.json_files import Json

Layout: TypeAlias = Literal["llama", "internlm2", "phi3"]  # how a checkpoint names and fuses its tensors
# The layers that `sliding_window` covers: all, those from `max_window_layers` on, or those without RoPE.
Sliding: TypeAlias = Literal["all", "late", "unrotated"]


class Family(NamedTuple):
    class_name: str  # before "ForCausalLM"
    defaults: Json  # what Transformers assumes for a key that config.json leaves out
    bias_key: str | None = "attention_bias"  # gives all four of attention's projections a bias
    has_qkv_bias: bool = False
    reads_mlp_bias: bool = False
    has_qk_norm: bool = False
    skips_rope: bool = False  # in some layers
    has_experts: bool = False
    sliding: Sliding | None = None  # With None, the family has no sliding window.
    window_switch: str | None = None  # a key without which `sliding_window` is ignored
    reads_layer_types: bool = False  # which then say what layers the window covers
    has_longrope: bool = False  # and `partial_rotary_factor`
    layout: Layout = "llama"
    former_class: str | None = None  # the `class_name` that its checkpoints had before Transformers gave it one
    own_code: str | None = None  # a class in `auto_map` whose computation specjax has


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_QWEN_MOE = {"num_experts_per_tok": 8, "moe_intermediate_size": 768, "intermediate_size": 6144}
_SMOLLM3 = {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True, "eos_token_id": 128001}
_LLAMA = {"max_position_embeddings": 2048, "eos_token_id": 2}
_MISTRAL = {**_LLAMA, "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_PHI3 = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 32000,
}
_SWITCHED: dict[str, Any] = {"window_switch": "use_sliding_window", "reads_layer_types": True}

FAMILIES = {
    "llama": Family("Llama", _LLAMA, reads_mlp_bias=True),
    "qwen2": Family("Qwen2", _QWEN, bias_key=None, has_qkv_bias=True, sliding="late", **_SWITCHED),
    "qwen3": Family("Qwen3", {**_QWEN, "head_dim": 128}, has_qk_norm=True, sliding="late", **_SWITCHED),
    "qwen3_moe": Family(
        "Qwen3Moe",
        {**_QWEN, **_QWEN_MOE, "num_key_value_heads": 4},
        has_qk_norm=True,
        has_experts=True,
        sliding="all",
        window_switch="use_sliding_window",
    ),
    "smollm3": Family(
        "SmolLM3",
        {"max_position_embeddings": 32768, **_SMOLLM3},
        reads_mlp_bias=True,
        skips_rope=True,
        sliding="unrotated",
        **_SWITCHED,
    ),
    "mistral": Family("Mistral", _MISTRAL, bias_key=None, sliding="all", reads_layer_types=True),
    "ministral": Family(
        "Ministral", _MISTRAL, bias_key=None, sliding="all", reads_layer_types=True, former_class="Mistral"
    ),
    "phi3": Family(
        "Phi3",
        _PHI3,
        bias_key=None,
        sliding="all",
        has_longrope=True,
        layout="phi3",
        own_code="modeling_phi3.Phi3ForCausalLM",
    ),
    # Transformers has no InternLM2, so every such checkpoint names its own class.
    "internlm2": Family(
        "InternLM2",
        {**_LLAMA, "bias": True},
        bias_key="bias",
        layout="internlm2",
        own_code="modeling_internlm2.InternLM2ForCausalLM",
    ),
}
