"""Seeded random drafters for the tiny checkpoints, in the layouts that their makers save.

Like tests/tiny.py it imports nothing from specjax.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.tiny import random_tensor
from tests.tiny_released import write_released

MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "mamba_d_state": 3, "mamba_n_groups": 2}
PATTERN = ["mamba", "mlp", "attention", "mamba", "attention", "mlp"]
SINKS, WINDOW, RATIO = 3, 5, 2


def write_drafter(folder, method, target, *, vocabulary=None, window=7, **overrides):
    """For the checkpoint in the folder `target`. A block's first attention has a window, its second none."""
    if method == "eagle3":
        return write_released(folder, "speculators", target, **overrides)
    folder, model = Path(folder), json.loads((Path(target) / "config.json").read_text())
    model.setdefault("head_dim", model["hidden_size"] // model["num_attention_heads"])
    if method == "memory":
        config, shapes, tensors = *_memory(model), {}
    else:
        size = vocabulary or model["vocab_size"]
        config = _block_config(method, model, size, window, str(target)) | overrides
        shapes, tensors = _block_shapes(config), {}
        if size < model["vocab_size"]:
            ids = np.sort(np.random.RandomState(0).permutation(model["vocab_size"])[:size])
            head = random_tensor("lm_head.weight", (model["vocab_size"], model["hidden_size"]), 0)
            tensors = {"d2t": ids - np.arange(size), "t2d": np.isin(np.arange(len(head)), ids)}
            tensors["lm_head.weight"] = head[ids]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors | random_tensors(shapes), folder / "model.safetensors", {"format": "pt"})
    return folder


def random_tensors(shapes):
    def one(name, shape):
        return (
            random_tensor(name, shape, 1)
            if len(shape) == 2
            else random_tensor(f"{name}.{kind(name)}", shape, 1)
        )

    def kind(name):
        return "norm.weight" if "norm" in name or name.endswith("D") else "bias"

    return {name: one(name, shape) for name, shape in shapes.items()}


def mamba_shapes(hidden):
    heads, inner = MAMBA["mamba_num_heads"], MAMBA["mamba_num_heads"] * MAMBA["mamba_head_dim"]
    convolved = inner + 2 * MAMBA["mamba_n_groups"] * MAMBA["mamba_d_state"]
    return {
        "in_proj.weight": (inner + convolved + heads, hidden),
        "conv1d.weight": (convolved, 1, 4),
        "conv1d.bias": (convolved,),
        "A_log": (heads,),
        "D": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (inner,),
        "out_proj.weight": (hidden, inner),
    }


def _block_config(method, model, vocabulary, window, target):
    kind = "dflash" if method == "dflash" else "mamba_attn_hybrid"
    sizes = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    layers = {key: model[key] for key in (*sizes, "max_position_embeddings", "rms_norm_eps")} | {
        "model_type": "qwen3",
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": window,
    }
    config = {
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": target, "architectures": ["LlamaForCausalLM"]},
        },
        "transformer_layer_config": layers,
        "draft_vocab_size": vocabulary,
        "block_size": 4,
        "mask_token_id": 5,
    }
    if method == "dflash":
        return config | {"aux_hidden_state_layer_ids": [0, 1]}
    ids = {"latent_fusion_layer_ids": [1, 0], "attn_kv_layer_ids": [1, 0]}
    return config | MAMBA | ids | {"block_pattern": PATTERN, "markov_rank": 6}


def _block_shapes(config):
    layers = config["transformer_layer_config"]
    hidden, dim, inner = layers["hidden_size"], layers["head_dim"], layers["intermediate_size"]
    queries, keys = layers["num_attention_heads"] * dim, layers["num_key_value_heads"] * dim
    attention = {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "self_attn.q_norm.weight": (dim,),
        "self_attn.k_norm.weight": (dim,),
    }
    mlp = {f"mlp.{name}_proj.weight": (inner, hidden) for name in ("gate", "up")}
    mlp["mlp.down_proj.weight"] = (hidden, inner)
    shapes = {"fc.weight": (hidden, 2 * hidden), "hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
    if config["speculators_model_type"] == "dflash":
        stack = [attention | mlp | {"post_attention_layernorm.weight": (hidden,)}] * 2
    else:
        mamba = {f"ssm.{name}": shape for name, shape in mamba_shapes(hidden).items()}
        kinds = {
            "attention": attention,
            "mlp": mlp | {"mlp_norm.weight": (hidden,)},
            "mamba": mamba | {"ssm_norm.weight": (hidden,)},
        }
        stack = [kinds[kind] for kind in PATTERN]
        for index in range(2 if config.get("mamba_seed_mode") == "per_layer" else 1):
            shapes[f"seed_projs.{index}.weight"] = (4 * 8 * 3, hidden)
        shapes |= {f"fc_norm.{index}.weight": (hidden,) for index in range(2) if config.get("fc_norm")}
        shapes["markov_head.markov_w1.weight"] = (layers["vocab_size"], 6)
        shapes["markov_head.markov_w2.weight"] = (config["draft_vocab_size"], 6)
        shapes["confidence_head.proj.weight"] = (1, hidden)
    return shapes | {
        f"layers.{i}.{name}": shape for i, each in enumerate(stack) for name, shape in each.items()
    }


def _memory(model):
    hidden, keys, layers = (
        model["hidden_size"],
        model["num_key_value_heads"] * model["head_dim"],
        model["num_hidden_layers"],
    )
    sizes = {
        "sinks": SINKS,
        "window": WINDOW,
        "ratio": RATIO,
        "num_layers": layers,
        "hidden_size": hidden,
        "kv_size": keys,
    }
    shapes = {f"layers.{i}.{name}_proj.weight": (keys, hidden) for i in range(layers) for name in "kv"}
    return {"specjax": {"version": 1}, "memory": sizes}, shapes | {"slot_embedding": (hidden,)}
