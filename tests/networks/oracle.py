"""H-Spec and compressed memory one token at a time, in float64, from a checkpoint's own tensors."""

import json

import numpy as np
from safetensors.numpy import load_file

from tests.tiny_drafters import RATIO, SINKS, WINDOW

DIM, EPS = 16, 1e-5


def read(folder):
    return {name: each.astype(np.float64) for name, each in load_file(folder / "model.safetensors").items()}


def under(weights, prefix):
    return {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}


def norm(x, scale):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * scale


def silu(x):
    return x / (1 + np.exp(-x))


def mlp(w, x):
    return w["mlp.down_proj.weight"] @ (silu(w["mlp.gate_proj.weight"] @ x) * (w["mlp.up_proj.weight"] @ x))


def heads(w, name, x, position):
    y = (w[f"self_attn.{name}_proj.weight"] @ x).reshape(-1, DIM)
    if name == "v":
        return y
    y = norm(y, w[f"self_attn.{name}_norm.weight"]) if f"self_attn.{name}_norm.weight" in w else y
    turned = (y[:, : DIM // 2] + 1j * y[:, DIM // 2 :]) * np.exp(
        1j * position / 1e4 ** (np.arange(0, DIM, 2) / DIM)
    )
    return np.concatenate([turned.real, turned.imag], axis=-1)


def attend(w, q, seen):
    keys, values = (np.stack(each).repeat(2, axis=1) for each in zip(*seen, strict=True))
    weights = np.exp(np.einsum("hd,khd->hk", q, keys) / np.sqrt(DIM))
    return (
        w["self_attn.o_proj.weight"]
        @ np.einsum("hk,khd->hd", weights / weights.sum(1)[:, None], values).ravel()
    )


def run_token(model, x, position, seen, adaptor=None, no_rope=()):
    """The input of each layer and then the last output, and each layer's key and value."""
    states, entry = [x], []
    for layer in range(2):
        w = under(model, f"model.layers.{layer}.")
        if adaptor:
            w |= {f"self_attn.{name}": each for name, each in under(adaptor, f"layers.{layer}.").items()}
        turned = 0 if layer in no_rope else position
        q, k, v = (heads(w, name, norm(x, w["input_layernorm.weight"]), turned) for name in "qkv")
        entry.append((k, v))
        x = x + attend(w, q, [each[layer] for each in (*seen, entry)])
        x = x + mlp(w, norm(x, w["post_attention_layernorm.weight"]))
        states.append(x)
    return states, entry


def mamba(w, inputs, state):
    """The recurrence, for 4 heads of 8 in 2 groups with a state of 3."""
    history, outputs = [np.zeros(44)] * 3, []
    for row in inputs:
        gate, mixed, step = np.split(w["in_proj.weight"] @ row, [32, 76])
        history.append(mixed)
        mixed = silu((w["conv1d.weight"][:, 0].T * history[-4:]).sum(0) + w["conv1d.bias"])
        x, (b, c) = mixed[:32].reshape(4, 8), mixed[32:].reshape(2, 2, 3).repeat(2, axis=1)
        step = np.logaddexp(0, step + w["dt_bias"])[:, None, None]
        state = np.exp(-step * np.exp(w["A_log"])[:, None, None]) * state + step * x[:, :, None] * b[:, None]
        y = (state * c[:, None]).sum(-1) + w["D"][:, None] * x
        outputs.append(w["out_proj.weight"] @ norm(y.ravel() * silu(gate), w["norm.weight"]))
    return np.array(outputs)


def hspec_logits(target, folder, tokens, anchor):
    """For the three tokens after the anchor, with the Markov head given the true ones."""
    model, own, config = read(target), read(folder), json.loads((folder / "config.json").read_text())
    embedding, cache = model["model.embed_tokens.weight"], []
    for position in range(anchor):
        states, entry = run_token(model, embedding[tokens[position]], position, cache)
        cache.append(entry)
    features = [states[layer] for layer in config["latent_fusion_layer_ids"]]
    if config.get("fc_norm"):
        features = [norm(each, own[f"fc_norm.{index}.weight"]) for index, each in enumerate(features)]
    fused = norm(own["fc.weight"] @ np.concatenate(features), own["hidden_norm.weight"])
    seeds = [(each @ fused).reshape(4, 8, 3) for _, each in sorted(under(own, "seed_projs").items())]
    seeds.append(seeds[0] * (config.get("mamba_seed_mode") != "once"))

    x, sights = (
        embedding[[tokens[anchor], 5, 5, 5]],
        list(zip(config["attn_kv_layer_ids"], [7, None], strict=True)),
    )
    for index, kind in enumerate(config["block_pattern"]):
        w = under(own, f"layers.{index}.")
        if kind == "mamba":
            x = x + mamba(under(w, "ssm."), norm(x, w["ssm_norm.weight"]), seeds.pop(0))
        elif kind == "mlp":
            x = x + [mlp(w, row) for row in norm(x, w["mlp_norm.weight"])]
        else:
            (layer, window), normed = sights.pop(0), norm(x, w["input_layernorm.weight"])
            q, k, v = ([heads(w, name, row, anchor + j) for j, row in enumerate(normed)] for name in "qkv")
            context, block = (
                [each[layer] for each in cache[-(window or anchor) :]],
                list(zip(k, v, strict=True)),
            )
            x = x + [attend(w, q[j], context + block[: j + 1 if window else None]) for j in range(4)]
    bias = (
        own["markov_head.markov_w1.weight"][tokens[anchor : anchor + 3]] @ own["markov_head.markov_w2.weight"].T
    )
    return norm(x[1:], own["norm.weight"]) @ own["lm_head.weight"].T + bias


def memory_logits(small, folder, tokens, no_rope=()):
    model, adaptor, cache, slots, logits = read(small), read(folder), [], [], []

    def seen(position):
        return cache[:SINKS] + cache[max(SINKS, position - WINDOW + 1) :] + slots

    for position, token in enumerate(tokens):
        x = model["model.embed_tokens.weight"][token]
        states, entry = run_token(model, x, position, seen(position), no_rope=no_rope)
        cache.append(entry)
        logits.append(model["lm_head.weight"] @ norm(states[-1], model["model.norm.weight"]))
        if len(cache) > SINKS and (len(cache) - SINKS) % RATIO == 0:
            x = adaptor["slot_embedding"]
            slots.append(run_token(model, x, position + 1, seen(position), adaptor, no_rope)[1])
    return np.array(logits)
