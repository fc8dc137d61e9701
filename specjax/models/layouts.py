"""Where a checkpoint stores each tensor. The rest of specjax knows tensors by Llama's names only."""

import numpy as np
from jaxtyping import Int

from specjax.models.config import ModelConfig
from specjax.models.families import Layout

_INTERNLM2_MODULES = {
    "embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "self_attn": "attention",
    "q_proj": "wqkv",
    "k_proj": "wqkv",
    "v_proj": "wqkv",
    "o_proj": "wo",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
    "lm_head": "output",
}
_PHI3_MODULES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}
_MODULES: dict[Layout, dict[str, str]] = {"llama": {}, "internlm2": _INTERNLM2_MODULES, "phi3": _PHI3_MODULES}


def stored_name(config: ModelConfig, name: str) -> str:
    """Returns the checkpoint's name for a tensor. Tensors that are stored fused share a name."""
    return ".".join(_MODULES[config.layout].get(module, module) for module in name.split("."))


def fused_rows(config: ModelConfig, name: str) -> Int[np.ndarray, " rows"] | None:
    """Returns the rows that `name` takes up in a fused tensor, or None if it is stored on its own."""
    module = name.split(".")[-2]
    if config.layout == "phi3":
        return _stacked_rows(config, module)
    # For each KV head in turn, wqkv holds its query heads, then its key, then its value.
    heads = {"q_proj": slice(-2), "k_proj": slice(-2, -1), "v_proj": slice(-1, None)}.get(module)
    if config.layout == "llama" or heads is None:
        return None
    rows = np.arange((config.num_heads + 2 * config.num_kv_heads) * config.head_dim)
    return rows.reshape(config.num_kv_heads, -1, config.head_dim)[:, heads].ravel()


def _stacked_rows(config: ModelConfig, module: str) -> Int[np.ndarray, " rows"] | None:
    """Phi-3 stacks all the queries, then the keys, then the values; and the gate, then `up_proj`."""
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    inner = config.intermediate_size
    bounds = {
        "q_proj": (0, queries),
        "k_proj": (queries, queries + keys),
        "v_proj": (queries + keys, queries + 2 * keys),
        "gate_proj": (0, inner),
        "up_proj": (inner, 2 * inner),
    }
    return np.arange(*bounds[module]) if module in bounds else None
