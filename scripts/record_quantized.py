"""Writes tiny checkpoints with each format's own library, and records what Transformers makes of them.

    pip install -e '.[record]' && pip install --no-deps autoawq auto-gptq
    python scripts/record_quantized.py
    python scripts/record_quantized.py --w4a16 HuggingFaceTB/SmolLM2-1.7B-Instruct FOLDER

The reference is Transformers in float32, on the weights as that library reads them back. All rounding is to
the nearest level. AutoAWQ and AutoGPTQ pin old dependencies, and only their packing is used.
Nothing here imports specjax.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import runpy
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

TESTS = Path(__file__).resolve().parent.parent / "tests"
FOLDER = TESTS / "expected" / "quantized"
PROMPT, NEW_TOKENS = 24, 20
LIBRARIES = "transformers", "compressed-tensors", "autoawq", "auto-gptq"

Tensors = dict[str, torch.Tensor]
# From a plain checkpoint to the quantized tensors, the weights that they stand for, and the config's section.
Writer = Callable[[Path], tuple[Tensors, Tensors, dict[str, Any]]]


def compress(model: Any, ignore: list[str], **weights: Any) -> Any:
    """Quantizes a model in place with compressed-tensors, and returns the compressor."""
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignore]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            args, matrix = module.quantization_scheme.weights, module.weight.data
            rows, columns = args.block_structure or (
                len(matrix) if args.strategy == "tensor" else 1,
                args.group_size or matrix.shape[1],
            )
            whole = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % columns, 0, -len(matrix) % rows))
            blocks = whole.reshape(len(whole) // rows, rows, -1, columns)
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
            module.weight_scale.data.copy_(scale.reshape(module.weight_scale.shape))
            if not args.symmetric:
                module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def compressed_tensors(*ignore: str, **weights: Any) -> Writer:
    def write(plain: Path) -> tuple[Tensors, Tensors, dict[str, Any]]:
        model = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.bfloat16)
        compressor = compress(model, [*ignore], **weights)
        stored = {name: each.clone() for name, each in model.state_dict().items()}
        compressor.update_config(plain)
        for name, parameter in model.named_parameters():
            if name.endswith("weight_scale"):  # It would otherwise round the products to bfloat16.
                parameter.data = parameter.data.float()
        compressor.decompress_model(model)
        section = json.loads((plain / "config.json").read_text())["quantization_config"]
        return (
            stored,
            {name: each for name, each in model.state_dict().items() if name.endswith(".weight")},
            section,
        )

    return write


def by_matrix(section: dict[str, Any], pack: Callable[[torch.Tensor], tuple[Tensors, torch.Tensor]]) -> Writer:
    def write(plain: Path) -> tuple[Tensors, Tensors, dict[str, Any]]:
        stored, weights = load_file(plain / "model.safetensors"), {}
        for name in [name for name in stored if name.endswith("_proj.weight")]:
            own, weights[name] = pack(stored.pop(name))
            stored |= {name.removesuffix("weight") + last: each for last, each in own.items()}
        return stored, weights, section

    return write


def fp8(block: tuple[int, int]) -> Writer:
    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = types.SimpleNamespace(quantization_config=config)

    def pack(matrix: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        levels, scales = Fp8Quantize(quantizer).convert({"own.weight": matrix}).values()
        weights = Fp8Dequantize(quantizer)._dequantize_one(levels, scales, output_dtype=torch.float32)
        return {"weight": levels, "weight_scale_inv": scales}, weights

    return by_matrix(config.to_dict(), pack)


def on_a_grid(matrix: torch.Tensor, group: int, symmetric: bool) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """Returns a rounded layer with its scales and zeros, which is what AWQ's and GPTQ's packers take."""
    groups = matrix.float().reshape(len(matrix), -1, group)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / 15).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else (-low / scales).round().clamp(1, 15)
    layer = torch.nn.Linear(matrix.shape[1], len(matrix), bias=False)
    layer.weight.data = ((((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales).reshape(
        matrix.shape
    )
    return layer, scales[..., 0], zeros[..., 0]


def submodule(name: str) -> Any:
    """Imports a module without its package's `__init__`, which needs an older Transformers."""
    if (package := name.split(".")[0]) not in sys.modules:
        spec = importlib.util.find_spec(package)
        assert spec is not None, f"{package} is not installed"
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def awq(group: int) -> Writer:
    def pack(matrix: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        layer, scales, zeros = on_a_grid(matrix, group, symmetric=False)
        gemm = submodule("awq.modules.linear.gemm")
        own = gemm.WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.T, zeros=zeros.T)
        return own.state_dict(), gemm.dequantize_gemm(own.qweight, own.qzeros, own.scales.float(), 4, group).T

    section = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return by_matrix(section, pack)


def gptq(group: int, sym: bool) -> Writer:
    def pack(matrix: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
        outputs, inputs = matrix.shape
        layer, scales, zeros = on_a_grid(matrix, inputs if group == -1 else group, sym)
        own = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear(
            4, group, inputs, outputs, True
        )
        own.pack(layer, scales, zeros, None)
        own.autogptq_cuda_available = False
        return own.state_dict() | {"scales": own.scales.half()}, own(torch.eye(inputs)).T

    return by_matrix(
        {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": sym, "desc_act": False}, pack
    )


INT4, FP8 = {"type": "int", "num_bits": 4}, {"type": "float", "num_bits": 8}
BFLOAT16, FLOAT16 = {"dtype": "bfloat16"}, {"dtype": "float16"}
MOE = {"family": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 64}
# The keyword arguments of `write_checkpoint`, and what quantizes the result.
CASES: dict[str, tuple[dict[str, Any], Writer]] = {
    "fp8-experts": (MOE | BFLOAT16, fp8((32, 32))),
    "fp8-channel": (BFLOAT16, compressed_tensors(**FP8, strategy="channel")),
    "fp8-tensor": (BFLOAT16, compressed_tensors(**FP8, strategy="tensor")),
    "fp8-ragged-blocks": (BFLOAT16, compressed_tensors(**FP8, strategy="block", block_structure=[48, 96])),
    "w4a16": (BFLOAT16, compressed_tensors("re:.*1.mlp.down_proj", **INT4, strategy="group", group_size=32)),
    "w4a16-channel-zeros": (BFLOAT16, compressed_tensors(**INT4, strategy="channel", symmetric=False)),
    "awq": ({"family": "qwen2"} | FLOAT16, awq(32)),
    "awq-experts": (MOE | FLOAT16, awq(64)),
    "gptq": ({"tie_word_embeddings": True} | FLOAT16, gptq(32, sym=True)),
    "gptq-channel-zeros": (FLOAT16, gptq(-1, sym=False)),
}


def record(checkpoint: dict[str, Any], write: Writer, name: str) -> tuple[dict[str, Any], np.ndarray]:
    with tempfile.TemporaryDirectory() as temporary:
        plain = runpy.run_path(str(TESTS / "tiny.py"))["write_checkpoint"](temporary, **checkpoint)
        config, tensors = (plain / "config.json").read_text(), load_file(plain / "model.safetensors")
        stored, weights, section = write(plain)
        # Only what differs is kept, since the tests can write the rest again.
        changed = {
            key: each.contiguous() for key, each in stored.items() if key not in tensors or each.itemsize == 1
        }
        save_file(changed, FOLDER / f"{name}.safetensors")
        (plain / "config.json").write_text(config)
        exact = {key: each.float().contiguous() for key, each in (tensors | weights).items()}
        save_file(exact, plain / "model.safetensors", {"format": "pt"})
        model = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    ids = torch.tensor(np.random.RandomState(0).randint(model.config.vocab_size, size=(1, PROMPT)))
    for _ in range(NEW_TOKENS):
        logits = model(ids).logits[0]
        ids = torch.cat([ids, logits[-1].argmax()[None, None]], dim=1)
    best = logits[PROMPT - 1 :].topk(2).values
    case = {
        "checkpoint": checkpoint,
        "quantization_config": section,
        "prompt_ids": ids[0, :PROMPT].tolist(),
        "greedy_ids": ids[0, PROMPT:].tolist(),
        "smallest_lead": float((best[:, 0] - best[:, 1]).min()),
    }
    return case, logits[:PROMPT].numpy()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--w4a16", nargs=2, metavar=("MODEL", "FOLDER"), help="quantize a real model instead")
    if real := parser.parse_args().w4a16:
        model = AutoModelForCausalLM.from_pretrained(real[0], dtype=torch.bfloat16)
        compressor = compress(model, [], **INT4, strategy="group", group_size=128)
        model.save_pretrained(real[1])
        compressor.update_config(real[1])
        AutoTokenizer.from_pretrained(real[0]).save_pretrained(real[1])
        return
    FOLDER.mkdir(exist_ok=True)
    recorded = {name: record(*case, name) for name, case in CASES.items()}
    versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
    cases = ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, (case, _) in recorded.items())
    (FOLDER / "cases.json").write_text(f'{{"versions": {json.dumps(versions)}, "cases": {{\n{cases}\n}}}}\n')
    np.savez(
        FOLDER / "logits.npz", allow_pickle=False, **{name: logits for name, (_, logits) in recorded.items()}
    )


if __name__ == "__main__":
    main()
