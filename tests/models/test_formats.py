"""Quantized checkpoints, as their own libraries wrote them for scripts/record_quantized.py."""

import json
import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from scripts.common.random_models import MODELS
from specjax import Engine, SpecjaxError
from specjax.models.checkpoint import open_checkpoint
from specjax.models.config import parse_config
from specjax.models.digest import loaded_digest
from specjax.models.layouts import stored_name
from specjax.models.parallel import TensorParallel
from specjax.models.sizes import weight_bytes
from specjax.models.weights import read_block, read_headers
from specjax_kernels import Quantized
from tests.helpers import all_logits, ids
from tests.tiny import tiny_config, write_checkpoint

RECORDED = Path(__file__).parent.parent / "expected" / "quantized"
CASES = json.loads((RECORDED / "cases.json").read_text())["cases"]
QUICK = "fp8-experts", "fp8-ragged-blocks", "w4a16", "awq", "gptq"


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def write_tensors(path, tensors):
    """Takes each tensor's dtype and values by name. The safetensors library takes no FP8 from NumPy."""
    entries, data = {}, b""
    for name, (dtype, values) in tensors.items():
        entries[name] = {
            "dtype": dtype,
            "shape": values.shape,
            "data_offsets": [len(data), len(data) + values.nbytes],
        }
        data += values.tobytes()
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def read_tensors(path):
    return {name: (each.dtype, read_block(each)) for name, each in read_headers([path]).items()}


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """Puts a case's recorded tensors in the place of the matrices that they stand for."""
    root = tmp_path_factory.mktemp("quantized")

    def folder(name):
        if not (path := root / name).exists():
            case = CASES[name]
            weights = write_checkpoint(path, **case["checkpoint"]) / "model.safetensors"
            recorded = read_tensors(RECORDED / f"{name}.safetensors")
            replaced = {key.rpartition(".")[0] + ".weight" for key in recorded}
            write_tensors(
                weights, {k: v for k, v in read_tensors(weights).items() if k not in replaced} | recorded
            )
            config = json.loads((path / "config.json").read_text())
            (path / "config.json").write_text(
                json.dumps(config | {"quantization_config": case["quantization_config"]})
            )
        return path

    return folder


def check_logits(folder, name, **options):
    model = specjax.load_model(folder, dtype="float32", **options)
    with np.load(RECORDED / "logits.npz") as logits:
        np.testing.assert_allclose(
            all_logits(model, np.array([CASES[name]["prompt_ids"]]))[0], logits[name], atol=1e-4, rtol=0
        )
    return model


@pytest.mark.parametrize("name", [name if name in QUICK else thorough(name) for name in CASES])
def test_it_stays_packed_and_gives_the_dequantized_logits(quantized, name):
    model = check_logits(quantized(name), name)
    assert isinstance(model.layers[0].down.weight, Quantized)
    assert model.weight_dtype.name == ("fp8" if name.startswith("fp8") else "int4")


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["reference", "gpu-interpreted"])
@pytest.mark.parametrize("name", ["fp8-experts", "awq-experts"])
def test_other_backends_give_them_too(quantized, name, backend):
    check_logits(quantized(name), name, backend=backend)


@pytest.mark.parametrize(
    ("name", "method", "devices"),
    [
        ("fp8-experts", "self", 1),
        ("w4a16", "draft", 1),
        *(thorough(name, "ngram", 1) for name in ("fp8-experts", "fp8-channel", "w4a16", "awq", "gptq")),
        *(thorough(name, "draft", 1) for name in ("fp8-experts", "fp8-channel", "awq", "gptq")),
        thorough("fp8-channel", "self", 2),
        thorough("awq-experts", "draft", 2),
        thorough("gptq-channel-zeros", "auto", 2),
    ],
)
def test_it_gives_the_dequantized_tokens_with_drafts_rejected(quantized, name, method, devices):
    case, options = CASES[name], {"ngram": {"ngram_min": 1}, "self": {"draft_length": 3}}.get(method, {})
    small = quantized("gptq" if name != "gptq" else "awq") if method == "draft" else None
    engine = Engine(
        quantized(name), draft_model=small, method=method, dtype="float32", tensor_parallel=devices, **options
    )
    done = engine.generate(ids(case["prompt_ids"], max_tokens=len(case["greedy_ids"])))
    assert done.token_ids == case["greedy_ids"]
    assert method == "auto" or done.stats.accepted < done.stats.drafted
    assert done.stats.lossless


@pytest.mark.parametrize("name", CASES)
def test_a_block_of_a_matrix_is_read_as_it_lies_in_the_whole(quantized, tiny_folder, name):
    ours, plain = (
        open_checkpoint(each) for each in (quantized(name), tiny_folder(**CASES[name]["checkpoint"]))
    )
    key = "model.layers.1.self_attn.o_proj.weight"
    whole, exact = ours.open_weights().read(key), plain.open_weights().read(key).astype(np.float32)
    assert 0.01 < np.linalg.norm(whole - exact) / np.linalg.norm(exact) < 0.15
    np.testing.assert_array_equal(ours.open_weights().read(key, slice(3, 53)), whole[3:53])
    assert ours.fingerprint() != plain.fingerprint()
    assert ours.digest() != plain.digest()


def test_an_ignored_layer_stays_as_stored_and_the_plan_knows_the_size(quantized, tiny_folder):
    model, plain = specjax.load_model(quantized("w4a16")), specjax.load_model(tiny_folder(dtype="bfloat16"))
    for part in (lambda m: m.layers[1].down, lambda m: m.embedding, lambda m: m.head):
        jax.tree.map(np.testing.assert_array_equal, part(model), part(plain))
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    assert weight_bytes(model.parallel, model.weight_dtype) == pytest.approx(held, rel=0.02)
    assert loaded_digest(model) != loaded_digest(plain)


def test_a_real_models_size_is_known_from_its_config():
    section = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    form, config = parse_config(tiny_config(quantization_config=section)).format, MODELS["Qwen3-30B-A3B"]
    parallel = TensorParallel(type(config)(**vars(config) | {"format": form}))
    assert weight_bytes(parallel, jnp.bfloat16) == pytest.approx(
        29.9e9 * (1 + 4 / 128) + 0.635e9 * 2, rel=0.002
    )


def test_rounding_keeps_four_bit_matrices_and_takes_the_rest(quantized):
    exact, rounded = (specjax.load_model(quantized("w4a16"), int8=each) for each in (False, True))
    jax.tree.map(np.testing.assert_array_equal, exact.layers[0], rounded.layers[0])
    assert rounded.head.weight.quantization.name == rounded.layers[1].down.weight.quantization.name == "int8"


def test_plain_arrays_take_the_place_of_quantized_weights(quantized, tiny_folder):
    model = specjax.load_model(quantized("w4a16"), weights=load_file(tiny_folder() / "model.safetensors"))
    assert model.weight_dtype == jnp.float32


def test_what_cannot_work_is_refused_before_any_weights_are_read(quantized, tmp_path):
    folder = shutil.copytree(
        quantized("awq"), tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors")
    )
    with pytest.raises(SpecjaxError, match="already in 4 bits"):
        Engine(folder, method="self").generate("a")
    with pytest.raises(SpecjaxError, match="inside a group of 32"):
        specjax.load_model(folder, tensor_parallel=4)
    with pytest.raises(SpecjaxError, match="already in int4"):
        specjax.with_draft_weights(specjax.load_model(quantized("awq")))


def with_weights(**changes):
    section = CASES["w4a16"]["quantization_config"]
    group = section["config_groups"]["group_0"]
    return section | {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


AWQ, GPTQ = (CASES[name]["quantization_config"] for name in ("awq", "gptq"))


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": ["awq"]}, "quant_method"),
        ("awq", "an object"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        (AWQ | {"version": "GEMV"}, "gemv"),
        (AWQ | {"version": "marlin"}, "marlin"),
        (AWQ | {"group_size": 16}, "group_size 16"),
        (GPTQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"desc_act": True}, "activation order"),
        (GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "low-rank adapter"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 8}}}, "dynamic"),
        (with_weights(num_bits=8), "num_bits 8"),
        (with_weights(actorder="group"), "activation order"),
        (with_weights() | {"format": "int-quantized"}, "int-quantized"),
        (with_weights() | {"kv_cache_scheme": {"num_bits": 8}}, "KV cache"),
        (with_weights() | {"transform_config": {"config_groups": {}}}, "rotated"),
        (with_weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_a_variant_is_refused_by_name(section, named):
    with pytest.raises(SpecjaxError, match=named):
        parse_config(tiny_config(quantization_config=section))


@pytest.mark.parametrize(
    ("name", "last", "change", "message"),
    [
        ("gptq", "g_idx", np.flip, "activation order"),
        ("gptq", "qzeros", np.zeros_like, "symmetric"),
        ("gptq", "bias", np.ones_like, "would not use"),
        ("awq", "scales", lambda each: each[:1], "of shape"),
        ("fp8-channel", "weight", lambda each: each | 0x7F, "NaN"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(quantized, tmp_path, name, last, change, message):
    folder = shutil.copytree(quantized(name), tmp_path / "copy")
    tensors, key = read_tensors(folder / "model.safetensors"), f"model.layers.0.mlp.up_proj.{last}"
    write_tensors(folder / "model.safetensors", tensors | {key: (tensors[key][0], change(tensors[key][1]))})
    with pytest.raises(SpecjaxError, match=message):
        specjax.load_model(folder)


def test_projections_that_run_as_one_matrix_must_be_alike(quantized, tiny_folder, tmp_path):
    folder, module = shutil.copytree(quantized("w4a16"), tmp_path / "copy"), "model.layers.0.self_attn.k_proj"
    ours, plain = (read_tensors(each / "model.safetensors") for each in (folder, tiny_folder(dtype="bfloat16")))
    others = {name: each for name, each in ours.items() if not name.startswith(module)}
    write_tensors(folder / "model.safetensors", others | {f"{module}.weight": plain[f"{module}.weight"]})
    with pytest.raises(SpecjaxError, match=r"k_proj\.weight is not"):
        specjax.load_model(folder)


@pytest.mark.parametrize(("name", "axis"), [("w4a16", 0), ("fp8-channel", 0), ("awq", 1), ("gptq", 1)])
def test_a_fused_tensor_gives_the_rows_of_its_parts(quantized, tmp_path, name, axis):
    """InternLM2 stores each KV head's two queries, then its key, then its value."""
    config = tiny_config("internlm2", bias=False, tie_word_embeddings=name == "gptq")
    config["quantization_config"], tensors = CASES[name]["quantization_config"], {}
    source = read_tensors(quantized(name) / "model.safetensors")
    for key, (dtype, values) in source.items():
        if key.endswith(("bias", "g_idx", "weight_shape")):
            continue
        if re.search("[qkv]_proj", key):
            parts = (np.split(source[re.sub("[qkv]_proj", f"{each}_proj", key)][1], 2, axis) for each in "qkv")
            values = np.concatenate([part for head in zip(*parts, strict=True) for part in head], axis)
        tensors[stored_name(parse_config(config), key)] = dtype, values
    write_tensors(tmp_path / "model.safetensors", tensors)
    (tmp_path / "config.json").write_text(json.dumps(config))
    fused, apart = (open_checkpoint(each).open_weights() for each in (tmp_path, quantized(name)))
    for key in (f"model.layers.1.self_attn.{each}_proj.weight" for each in "qkv"):
        np.testing.assert_array_equal(fused.read(key, slice(5, 60)), apart.read(key, slice(5, 60)))


def test_the_second_version_of_gptq_stores_its_zeros_as_they_are(quantized, tmp_path):
    folder = shutil.copytree(first := quantized("gptq-channel-zeros"), tmp_path / "copy")
    tensors, config = (
        read_tensors(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    zeros = {key: (dtype, values + 0x11111111) for key, (dtype, values) in tensors.items() if "qzeros" in key}
    write_tensors(folder / "model.safetensors", tensors | zeros)
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    (folder / "config.json").write_text(json.dumps(config))
    key = "model.layers.0.mlp.down_proj.weight"
    np.testing.assert_array_equal(*(open_checkpoint(each).open_weights().read(key) for each in (folder, first)))


def test_an_engine_refuses_new_arrays(quantized, tiny_folder):
    with pytest.raises(SpecjaxError, match="quantized checkpoint"):
        Engine(quantized("w4a16"), method="plain").update_weights(
            load_file(tiny_folder() / "model.safetensors")
        )
