"""Record what Transformers computes in float32, so that the tests can check specjax without PyTorch.

    pip install -e '.[record]'
    python scripts/record_expectations.py [tiny] [dynamic_rope] [long_texts] [smollm2] [smollm3] [text]

Each part rewrites its files in tests/expected/. Nothing here imports specjax.
"""

import argparse
import json
import runpy
import tempfile
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

TESTS = Path(__file__).resolve().parent.parent / "tests"
EXPECTED = TESTS / "expected"

TINY_PROMPT_LENGTH, TINY_NEW_TOKENS = 40, 20
ORIGINAL = "original_max_position_embeddings"
# The original lengths are shorter than the prompt, and with this theta each scaling slows some
# pairs of channels fully, some partly and (but for linear) some not at all.
THETA = 500.0
SCALINGS: dict[str, dict[str, Any]] = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 32},
    "yarn": {"factor": 4.0, ORIGINAL: 16},
}
TUNED_YARN = {"rope_type": "yarn", "factor": 2.0, ORIGINAL: 32, "beta_fast": 3, "beta_slow": 0.5}
LONGROPE = {"short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0], "long_factor": [1.2, 1.9, 3.0, 4.5, 6.0, 8.0]}
PHI3 = {"family": "phi3", "max_position_embeddings": 256, "partial_rotary_factor": 0.75, "rope_theta": THETA}
# The keyword arguments of `write_checkpoint` for each case.
TINY_CHECKPOINTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "llama-tied": {"tie_word_embeddings": True},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-sharded": {"shards": 3, "seed": 1},
    "llama-bfloat16": {"dtype": "bfloat16"},
    "llama-float16": {"dtype": "float16"},
    "llama-head-dim": {"head_dim": 24},
    "llama-repetition-penalty": {},
    "qwen2": {"family": "qwen2"},
    "qwen3": {"family": "qwen3"},
    "qwen3-tied-biases": {"family": "qwen3", "tie_word_embeddings": True, "attention_bias": True},
    "qwen3_moe": {"family": "qwen3_moe"},
    "qwen3_moe-mixed": {"family": "qwen3_moe", "mlp_only_layers": [0], "norm_topk_prob": False},
    "qwen2-late-window": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
    "mistral": {"family": "mistral", "sliding_window": 11, "max_position_embeddings": 256},
    "ministral": {
        "family": "ministral",
        "sliding_window": 11,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "phi3-window": {"family": "phi3", "sliding_window": 13},
    "phi3-longrope": {
        **PHI3,
        ORIGINAL: 32,
        "rope_scaling": {"type": "longrope", **LONGROPE},
        "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    },
    "phi3-yarn-short": {**PHI3, ORIGINAL: 64, "rope_scaling": {"type": "yarn", **LONGROPE}},
    "smollm3": {"family": "smollm3", "num_hidden_layers": 5},
    "smollm3-listed-yarn-biases": {
        "family": "smollm3",
        "no_rope_layers": [0, 1, 0],
        "rope_theta": THETA,
        "rope_scaling": {"type": "yarn", **SCALINGS["yarn"]},
        **dict.fromkeys(("attention_bias", "mlp_bias", "tie_word_embeddings"), True),
    },
    **{
        f"{kind}-rope_scaling": {"rope_theta": THETA, "rope_scaling": {"type": kind, **settings}}
        for kind, settings in SCALINGS.items()
    },
    **{
        f"{kind}-rope_parameters": {"rope_parameters": {"rope_type": kind, "rope_theta": THETA, **settings}}
        for kind, settings in SCALINGS.items()
    },
    "yarn-untruncated": {"rope_scaling": {**TUNED_YARN, "truncate": False, "attention_factor": 1.2}},
    "yarn-mscale": {"rope_scaling": {**TUNED_YARN, "mscale": 2.0, "mscale_all_dim": 0.5}},
    "dynamic-rope_scaling": {
        "max_position_embeddings": 16,
        "rope_theta": THETA,
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
    },
    "dynamic-rope_parameters": {
        "max_position_embeddings": 32,
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": THETA, "factor": 2.5, ORIGINAL: 8},
    },
}
REPETITION_PENALTIES = {"llama-repetition-penalty": 1.3}

SMOLLM2 = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
SMOLLM2_NEW_TOKENS, TOP_LOGITS = 32, 5
SMOLLM2_PROMPTS = {
    "short": "What is the capital of France?",
    "story": "Write a short story about a lighthouse keeper who finds a map.",
    "copy": (
        "Repeat this text exactly: The night train left the station at nine, crossed the river at ten, "
        "climbed through the pine forest at eleven, and reached the harbour town just after midnight."
    ),
    "long": (
        "Our team keeps a small weather station on the roof. Every ten minutes it records temperature, "
        "humidity, wind speed and rainfall, and appends one line to a CSV file. Last winter the battery "
        "failed twice, so the file has gaps of several days, and a few lines were cut off halfway. In "
        "March we replaced the thermometer, and the new one reads about half a degree higher. We now want "
        "monthly averages that we can compare with last year's. Explain, step by step, how you would "
        "clean the data in Python."
    ),
}

THREE_TURNS = [
    {"role": "user", "content": "Name a prime number."},
    {"role": "assistant", "content": "17 is prime."},
    {"role": "user", "content": "And one above 100? Réponds en français 🦜"},
]
CHATS = {
    "without-system": THREE_TURNS,
    "with-system": [{"role": "system", "content": "Answer briefly."}, *THREE_TURNS],
}
RAW_TEXTS = ("Hello, world!", " two  spaces\n\n\ttab", "In 2024, 3.14 wasn't π: 你好 🦜", "a<|im_end|>b")

SMOLLM3, SMOLLM3_NEW_TOKENS = "HuggingFaceTB/SmolLM3-3B", 12
SMOLLM3_CHATS = {
    **CHATS,
    "no-think": [{"role": "system", "content": "/no_think"}, *THREE_TURNS],
    "own-system": [{"role": "system", "content": "Be kind. /system_override"}, *THREE_TURNS[:1]],
    "after-thinking": [
        THREE_TURNS[0],
        {"role": "assistant", "content": "\n<think>\nNot 15.\n</think>\n17."},
        {"role": "tool", "content": "17 is prime."},
    ],
}


def record_tiny() -> None:
    write_checkpoint = runpy.run_path(str(TESTS / "tiny.py"))["write_checkpoint"]
    prompt = np.random.RandomState(0).randint(64, size=TINY_PROMPT_LENGTH).tolist()
    cases, logits = {}, {}
    for name, arguments in TINY_CHECKPOINTS.items():
        penalty = REPETITION_PENALTIES.get(name, 1.0)
        with tempfile.TemporaryDirectory() as folder:
            model = load_model(write_checkpoint(folder, **arguments))
            logits[name] = logits_of(model, prompt).numpy()
            output = greedy(model, prompt, TINY_NEW_TOKENS, penalty)
            cases[name] = {
                "checkpoint": arguments,
                "prompt_ids": prompt,
                "repetition_penalty": penalty,
                **output,
            }
    save("tiny", cases)
    np.savez_compressed(EXPECTED / "tiny_logits.npz", **logits)


def record_dynamic_rope() -> None:
    """Texts that start past the original length of 32, cross it, end at it and stay within it."""
    write_checkpoint = runpy.run_path(str(TESTS / "tiny.py"))["write_checkpoint"]
    text, cases = np.random.RandomState(0).randint(64, size=TINY_PROMPT_LENGTH).tolist(), {}
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, **TINY_CHECKPOINTS["dynamic-rope_parameters"])
        for name, length in {"past": 40, "across": 24, "up-to": 12, "within": 3}.items():
            model = load_model(folder)  # A model keeps the base of the longest text that it has seen.
            cases[name] = {"prompt_ids": text[:length], **greedy(model, text[:length], TINY_NEW_TOKENS)}
    save("dynamic_rope", cases)


def record_long_texts() -> None:
    """Texts of many windows, and texts past, across and within LongRoPE's original length of 32.

    Each token comes from a pass over the whole text, since Transformers 5.19's `generate` forgets the text
    where it crosses that length.
    """
    write_checkpoint = runpy.run_path(str(TESTS / "tiny.py"))["write_checkpoint"]
    text = np.random.RandomState(0).randint(64, size=150).tolist()
    cases: dict[str, list[dict[str, Any]]] = {}
    sizes = {
        "mistral": [(150, 60), (5, 150), (40, 20)],
        "phi3-longrope": [(40, 20), (33, 20), (32, 20), (24, 20), (13, 20), (3, 20)],
    }
    for name, texts in sizes.items():
        with tempfile.TemporaryDirectory() as folder:
            model, cases[name] = load_model(write_checkpoint(folder, **TINY_CHECKPOINTS[name])), []
            for length, new_tokens in texts:
                ids, leads = text[:length], []
                for _ in range(new_tokens):
                    top = logits_of(model, ids)[-1].topk(2)
                    ids.append(int(top.indices[0]))
                    leads.append(round(float(top.values[0] - top.values[1]), 5))
                cases[name].append(
                    {"prompt_ids": ids[:length], "greedy_ids": ids[length:], "smallest_lead": min(leads)}
                )
    save("long_texts", cases)


def record_smollm2() -> None:
    cases = {}
    for name in SMOLLM2:
        model, tokenizer = load_model(name), AutoTokenizer.from_pretrained(name)
        chats = {}
        for label, text in SMOLLM2_PROMPTS.items():
            messages = [{"role": "user", "content": text}]
            prompt = encode_chat(tokenizer, messages)
            output = greedy(model, prompt, SMOLLM2_NEW_TOKENS)
            answer = tokenizer.decode(output["greedy_ids"], skip_special_tokens=True)
            chats[label] = {"messages": messages, "prompt_ids": prompt, "text": answer, **output}
        prompt = chats["copy"]["prompt_ids"]
        cases[name] = {**top_logits(model, prompt), "chats": chats}
    save("smollm2", cases)


def record_smollm3() -> None:
    """Its weights stay in bfloat16 between uses, so that this takes 8 GB of memory and not 13."""
    model, tokenizer = load_model(SMOLLM3, torch.bfloat16), AutoTokenizer.from_pretrained(SMOLLM3)
    for module in [each for each in model.modules() if hasattr(each, "weight")]:
        torch.nn.utils.parametrize.register_parametrization(module, "weight", Widen(), unsafe=True)

    day = str(date.today())  # The template writes it.
    chats = {
        name: {"messages": chat, "ids": encode_chat(tokenizer, chat)} for name, chat in SMOLLM3_CHATS.items()
    }
    prompt = encode_chat(tokenizer, SMOLLM3_CHATS["no-think"])
    cases = {
        "text": {"day": day, "chats": chats, "raw": {x: tokenizer.encode(x) for x in RAW_TEXTS}},
        "model": top_logits(model, prompt) | greedy(model, prompt, SMOLLM3_NEW_TOKENS),
    }
    save("smollm3", cases)


class Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


def record_text() -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2[0])
    chats = {name: {"messages": chat, "ids": encode_chat(tokenizer, chat)} for name, chat in CHATS.items()}
    save("text", {"chats": chats, "raw": {text: tokenizer.encode(text) for text in RAW_TEXTS}})


def load_model(source: str | Path, dtype: torch.dtype = torch.float32) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    if any(report.values()):  # Transformers would fill in a missing tensor at random and carry on.
        raise SystemExit(f"{source} did not load cleanly: {report}")
    return model.eval()


def encode_chat(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def logits_of(model: Any, prompt: list[int]) -> torch.Tensor:
    return model(torch.tensor([prompt])).logits[0]


def top_logits(model: Any, prompt: list[int]) -> dict[str, Any]:
    top = logits_of(model, prompt).topk(TOP_LOGITS)
    values = top.values.double().round(decimals=5).tolist()
    return {"prompt_ids": prompt, "top_ids": top.indices.tolist(), "top_logits": values}


def greedy(model: Any, prompt: list[int], new_tokens: int, penalty: float = 1.0) -> dict[str, Any]:
    """The continuation, and the smallest lead of a chosen token: rounding below that cannot change it."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),  # Inferred from the pad id, it would hide every end of turn.
        do_sample=False,
        max_new_tokens=new_tokens,
        repetition_penalty=penalty,
        output_scores=True,
        return_dict_in_generate=True,
    )
    best, second = torch.cat(output.scores).topk(2).values.T
    lead = round(float((best - second).min()), 5)
    return {"greedy_ids": output.sequences[0, len(prompt) :].tolist(), "smallest_lead": lead}


def save(name: str, cases: dict[str, Any]) -> None:
    """Write one case a line, so that a diff shows which of them changed."""
    versions = {"transformers": transformers.__version__, "torch": torch.__version__}
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(case)}" for key, case in cases.items())
    (EXPECTED / f"{name}.json").write_text(
        f'{{"versions": {json.dumps(versions)}, "cases": {{\n{lines}\n}}}}\n'
    )


def main() -> None:
    recorders = {
        "tiny": record_tiny,
        "dynamic_rope": record_dynamic_rope,
        "long_texts": record_long_texts,
        "smollm2": record_smollm2,
        "smollm3": record_smollm3,
        "text": record_text,
    }
    parser = argparse.ArgumentParser(description="Record Transformers' outputs in tests/expected/.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(recorders)} (default: all)")
    parts = parser.parse_args().parts or list(recorders)
    if unknown := set(parts) - recorders.keys():
        parser.error(f"unknown part {min(unknown)!r}")
    with torch.inference_mode():
        for part in parts:
            recorders[part]()


if __name__ == "__main__":
    main()
