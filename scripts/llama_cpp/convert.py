"""Writes a SmolLM2 checkpoint as 16-bit GGUF, so that both engines run the same weights."""

import json
from pathlib import Path

import gguf
import numpy as np

from specjax.models.checkpoint import Checkpoint, open_checkpoint
from specjax.models.weights import tensor_shapes
from specjax.text.tokenizer import load_tokenizer
from specjax_kernels.host import cache_folder


def gguf_file(model: str) -> Path:
    path = cache_folder() / "gguf" / f"{model.strip('/').replace('/', '--')}.gguf"
    if not path.exists():
        load_tokenizer(model)  # Fetches tokenizer.json.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        write(open_checkpoint(model), partial)
        partial.replace(path)
    return path


def write(checkpoint: Checkpoint, path: Path) -> None:
    weights = checkpoint.open_weights()
    config = weights.config
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    sizes = {
        "block_count": config.num_layers,
        "context_length": config.context_length,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_heads,
        "attention.head_count_kv": config.num_kv_heads,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_float32("llama.rope.freq_base", config.rope.theta)
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config.norm_eps)
    describe_tokenizer(writer, checkpoint)

    # llama.cpp rotates neighbouring channels, where the checkpoint rotates channel i with i + dim / 2.
    order = np.arange(config.head_dim).reshape(2, -1).T.ravel()
    their_names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_layers)
    for name, shape in tensor_shapes(config).items():
        tensor = weights.read(name).astype(np.float16 if len(shape) == 2 else np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.reshape(-1, config.head_dim, shape[1]).take(order, axis=1).reshape(shape)
        writer.add_tensor(f"{their_names[name.removesuffix('.weight')]}.weight", tensor)
    for finish in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        finish()
    writer.close()


def describe_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    definition = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())
    text_of = {index: text for text, index in definition["model"]["vocab"].items()}
    types = [gguf.TokenType.NORMAL] * len(text_of)
    for token in definition["added_tokens"]:
        types[token["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([text_of[index] for index in range(len(text_of))])
    writer.add_token_types(types)
    gguf.SpecialVocab(checkpoint.folder, load_merges=True).add_to_gguf(writer, quiet=True)
