"""Seeded random checkpoints small enough to test with, in the layout that Transformers saves.

This imports nothing from specjax: the script that records Transformers' outputs builds the same
checkpoints, and a mistake in specjax's idea of the layout must not cancel out here.
"""

import json
import string
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

# Ids 0 to 61 are these characters, and 62 and 63 the special tokens. A smaller vocabulary keeps the
# first ids. A larger one is padded: its further ids have no token.
CHARACTERS = string.ascii_lowercase + " " + string.digits + "\n.,:;!?'\"()[]{}+-*/=_#%&@"
SPECIAL_TOKENS = ("<s>", "</s>")
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role[0] }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
EXPERT_KEYS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "norm_topk_prob": True}
INTERNLM2_KEYS = {
    "architectures": ["InternLM2ForCausalLM"],
    "attn_implementation": "eager",
    "auto_map": {
        "AutoConfig": "configuration_internlm2.InternLM2Config",
        "AutoModel": "modeling_internlm2.InternLM2ForCausalLM",
        "AutoModelForCausalLM": "modeling_internlm2.InternLM2ForCausalLM",
    },
    "bias": False,
}


def write_checkpoint(
    folder: str | Path,
    *,
    family: str = "llama",
    seed: int = 0,
    shards: int = 1,
    dtype: str = "float32",
    **config_overrides,
) -> Path:
    """Write config, weights and tokenizer to `folder`. Overrides use the keys of config.json.

    A tensor depends only on the seed, its name and its shape. So `num_hidden_layers=1` gives a drafter
    that partly agrees with the default model, and `vocab_size=72` gives that model with 8 more ids.
    An internlm2 or phi3 checkpoint holds the Llama one's numbers, renamed and fused.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = tiny_config(family, **config_overrides)
    stored = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    tensors = {name: random_tensor(name, shape, seed).astype(stored) for name, shape in _shapes(config).items()}
    if family == "internlm2":
        tensors = _as_internlm2(tensors, config)
    if family == "phi3":
        tensors = _as_phi3(tensors)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_weights(folder, tensors, shards)
    _write_tokenizer(folder, config["vocab_size"])
    return folder


def tiny_config(family: str = "llama", **overrides) -> dict:
    return {
        "model_type": family,
        "vocab_size": 64,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
        **({"head_dim": 32} if family == "qwen3" else {}),  # Qwen3's heads are wider than hidden / heads.
        **(
            {"pad_token_id": None} if family in ("smollm3", "phi3") else {}
        ),  # Its default is past this vocabulary.
        **({"head_dim": 16} if family == "ministral" else {}),  # Transformers has no default for it.
        **(EXPERT_KEYS if family == "qwen3_moe" else {}),
        **(INTERNLM2_KEYS if family == "internlm2" else {}),
        **overrides,
    }


def _shapes(config: dict) -> dict[str, tuple[int, ...]]:
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    attention_bias, mlp_bias = config.get("attention_bias") or config.get("bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or family == "qwen2"

    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, outputs, inputs, bias in [
        ("self_attn.q_proj", queries, hidden, qkv_bias),
        ("self_attn.k_proj", keys, hidden, qkv_bias),
        ("self_attn.v_proj", keys, hidden, qkv_bias),
        ("self_attn.o_proj", hidden, queries, attention_bias),
        ("mlp.gate_proj", inner, hidden, mlp_bias),
        ("mlp.up_proj", inner, hidden, mlp_bias),
        ("mlp.down_proj", hidden, inner, mlp_bias),
    ]:
        layer[f"{name}.weight"] = (outputs, inputs)
        if bias:
            layer[f"{name}.bias"] = (outputs,)
    if family in ("qwen3", "qwen3_moe"):
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (head_dim,)

    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        is_sparse = family == "qwen3_moe" and index not in config.get("mlp_only_layers", ())
        own = _with_experts(layer, config) if is_sparse else layer
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in own.items()}
    return shapes


def _with_experts(layer: dict, config: dict) -> dict:
    count, size, hidden = config["num_experts"], config["moe_intermediate_size"], config["hidden_size"]
    parts = {"gate_proj": (size, hidden), "up_proj": (size, hidden), "down_proj": (hidden, size)}
    experts = {f"mlp.experts.{at}.{name}.weight": shape for at in range(count) for name, shape in parts.items()}
    rest = {name: shape for name, shape in layer.items() if not name.startswith("mlp.")}
    return rest | experts | {"mlp.gate.weight": (count, hidden)}


def random_tensor(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    # NumPy freezes the streams of RandomState, but not those of Generator.
    noise = np.random.RandomState([seed, zlib.crc32(name.encode())]).standard_normal(shape)
    if name == "model.norm.weight":
        # With only positive scales, a tied head would keep predicting the token that it was given.
        return (np.resize([1, -1], shape) + 0.2 * noise).astype(np.float32)
    if name.endswith("norm.weight"):
        return ((1.5 if "self_attn" in name else 1) + 0.2 * noise).astype(np.float32)
    if name.endswith("bias"):
        return (0.2 * noise).astype(np.float32)
    # The gains spread the logits and sharpen attention, so that a wrong position or key shows.
    gains = {"embed_tokens": 2.5, "lm_head": 2.5, "q_proj": 1.5, "k_proj": 1.5, "o_proj": 0.5}
    return (gains.get(name.split(".")[-2], 1.0) * noise / np.sqrt(shape[1])).astype(np.float32)


def _as_internlm2(llama: dict[str, np.ndarray], config: dict) -> dict[str, np.ndarray]:
    renames = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.q_proj": "attention.wqkv",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
    }
    tensors = {}
    for name, tensor in llama.items():
        if "q_proj" in name:
            q, k, v = (
                np.split(llama[name.replace("q_proj", part)], config["num_key_value_heads"])
                for part in ("q_proj", "k_proj", "v_proj")
            )
            tensor = np.concatenate([rows for group in zip(q, k, v, strict=True) for rows in group])
        for old, new in renames.items():
            name = name.replace(old, new)
        if "self_attn" not in name:
            tensors[name] = tensor
    return tensors


def _as_phi3(llama: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    tensors = dict(llama)
    for fused, parts in {
        "qkv_proj": ("q_proj", "k_proj", "v_proj"),
        "gate_up_proj": ("gate_proj", "up_proj"),
    }.items():
        for name in (name for name in llama if parts[0] in name):
            stacked = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], fused)] = np.concatenate(stacked)
    return tensors


def _write_weights(folder: Path, tensors: dict[str, np.ndarray], shards: int) -> None:
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    weight_map = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        names = list(tensors)[shard::shards]
        save_file({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    tokens = [*CHARACTERS, *SPECIAL_TOKENS][:vocab_size]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], unk_token="?" if "?" in tokens else "a"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens([token for token in SPECIAL_TOKENS if token in vocabulary])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
