"""Seeded random EAGLE-3 and z-lab DFlash drafters for the tiny checkpoints, as their makers save them.

Like tests/tiny.py it imports nothing from specjax.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.tiny import random_tensor

ANCHORS, STEPS = [1, 2, 9, 18], 4  # the newest token of each recorded round, and its number of drafts
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 6}
# What scripts/record_drafters.py records: a layout, its target's depth, and the arguments of `write_released`.
RECORDED = {
    "original": ("original", 10, {}),
    "specforge": (
        "specforge",
        3,
        {
            "has_embedding": True,
            "layer": {"hidden_size": 32, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 16}},
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 0, 1], "use_aux_hidden_state": True},
            "target_hidden_size": 64,
            "fc_norm": True,
            "norm_output": True,
        },
    ),
    "speculators": (
        "speculators",
        3,
        {"has_embedding": True, "norm_before_residual": True, "norm_before_fc": True, "norm_output": True},
    ),
    "speculators, qwen3": (
        "speculators",
        3,
        {
            "layer": SLIDING
            | {"model_type": "qwen3", "attention_bias": True, "layer_types": ["sliding_attention"]},
            "eagle_aux_hidden_state_layer_ids": [2, 0, 1],
            "draft_vocab_size": 64,
            "fc_norm": True,
        },
    ),
    "z-lab": ("z-lab", 3, {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [1, 0]}}),
    "z-lab, sliding": (
        "z-lab",
        10,
        {
            "layer": SLIDING | {"layer_types": ["sliding_attention", "full_attention"]},
            "dflash_config": {
                "mask_token_id": 5,
                "block_size": STEPS + 1,
                "input_embedding_scale": 2.0,
                "output_multiplier": 0.5,
                "final_logit_softcapping": 2.0,
            },
            "block_size": 16,
        },
    ),
    "z-lab, not causal": (
        "z-lab",
        3,
        {"layer": SLIDING | {"layer_types": ["sliding_attention"] * 2}, "is_causal": False},
    ),
}


def write_released(folder, layout, target, *, layer=None, has_embedding=False, **overrides):
    """For the checkpoint in the folder `target`. `layer` overrides the keys of the drafter's layers."""
    folder, model = Path(folder), json.loads((Path(target) / "config.json").read_text())
    sizes = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "rms_norm_eps")
    layer = {
        **{key: model[key] for key in sizes},
        "model_type": "qwen3" if layout == "z-lab" else "llama",
        "num_hidden_layers": 2 if layout == "z-lab" else 1,
        "head_dim": model.get("head_dim", 16),
        "intermediate_size": 48,
        "max_position_embeddings": 32,
        "rope_theta": 500.0,
        **(layer or {}),
    }
    config = _config(layout, layer, model, str(target)) | overrides
    shapes = _dflash_shapes(layer) if layout == "z-lab" else _eagle_shapes(layout, layer, config, model)
    if has_embedding:
        shapes["embed_tokens.weight"] = layer["vocab_size"], layer["hidden_size"]
    tensors = {
        name: random_tensor(name + ".norm.weight" * name.startswith("fc_norm"), shape, 1)
        for name, shape in shapes.items()
    }
    if (size := config.get("draft_vocab_size", model["vocab_size"])) < model["vocab_size"]:
        ids = np.sort(np.random.RandomState(0).permutation(model["vocab_size"])[:size])
        tensors |= {"d2t": ids - np.arange(size), "t2d": np.isin(np.arange(model["vocab_size"]), ids)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _config(layout, layer, model, target):
    vocabulary = {"draft_vocab_size": model["vocab_size"] * 5 // 8}
    if layout == "z-lab":
        return layer | {
            "architectures": ["DFlashDraftModel"],
            "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
            "block_size": STEPS + 1,
            "num_target_layers": model["num_hidden_layers"],
            "dflash_config": {"mask_token_id": 5, "target_layer_ids": [0, 0]},
        }
    if layout != "speculators":
        architecture = "LlamaForCausalLM" if layout == "original" else "LlamaForCausalLMEagle3"
        return layer | vocabulary | {"architectures": [architecture]}
    return vocabulary | {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": target, "architectures": ["LlamaForCausalLM"]},
        },
        "transformer_layer_config": layer,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
    }


def _layer_shapes(layer, inputs):
    hidden, dim, inner = layer["hidden_size"], layer["head_dim"], layer["intermediate_size"]
    queries, keys = layer["num_attention_heads"] * dim, layer["num_key_value_heads"] * dim
    attention = {"q": (queries, inputs), "k": (keys, inputs), "v": (keys, inputs), "o": (hidden, queries)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    shapes |= {f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()}
    shapes |= {f"mlp.{name}_proj.weight": shape for name, shape in mlp.items()}
    if layer.get("attention_bias"):
        shapes |= {f"self_attn.{name}_proj.bias": shape[:1] for name, shape in attention.items()}
    if layer["model_type"] == "qwen3":
        shapes |= {f"self_attn.{name}_norm.weight": (dim,) for name in "qk"}
    return shapes


def _eagle_shapes(layout, layer, config, model):
    hidden, feature = layer["hidden_size"], model["hidden_size"]
    prefix = "layers.0" if layout == "speculators" else "midlayer"
    own = _layer_shapes(layer, 2 * hidden) | {"hidden_norm.weight": (hidden,)}
    shapes = {f"{prefix}.{name}": shape for name, shape in own.items()}
    shapes |= {"fc.weight": (hidden, 3 * feature), "norm.weight": (hidden,)}
    shapes["lm_head.weight"] = config["draft_vocab_size"], hidden
    if config.get("norm_before_fc"):
        shapes["input_norm.weight"] = (3 * feature,)
    return shapes | {f"fc_norm.{at}.weight": (feature,) for at in range(3) if config.get("fc_norm")}


def _dflash_shapes(layer):
    hidden = layer["hidden_size"]
    shapes = {
        f"layers.{at}.{name}": shape for at in range(2) for name, shape in _layer_shapes(layer, hidden).items()
    }
    return shapes | {
        "fc.weight": (hidden, 2 * hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
