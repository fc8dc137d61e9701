import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from specjax.models.checkpoint import open_checkpoint
from specjax.models.weights import tensor_shapes
from specjax.utils.errors import SpecjaxError
from tests.expected import TINY
from tests.tiny import write_checkpoint

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


def open_weights(folder):
    return open_checkpoint(folder).open_weights()


def stored(folder):
    return load_file(folder / "model.safetensors")


def change_tensors(folder, changes):
    """Replace or add tensors; None removes one."""
    tensors = {name: tensor for name, tensor in (stored(folder) | changes).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path)


@pytest.mark.parametrize("case", TINY)
def test_every_layout_that_transformers_loads_is_accepted(tmp_path, case):
    arguments = TINY[case].checkpoint
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, **arguments))
    weights = checkpoint.open_weights()
    for name, shape in tensor_shapes(checkpoint.config).items():
        tensor = weights.read(name)
        assert (tensor.shape, tensor.dtype.name) == (shape, arguments.get("dtype", "float32"))


def test_shards_read_from_many_threads_equal_the_single_file(folder):
    weights, expected = open_weights(write_checkpoint(folder / "sharded", shards=3)), stored(folder)
    names = list(expected) * 4
    with ThreadPoolExecutor(4) as pool:
        for name, tensor in zip(names, pool.map(weights.read, names), strict=True):
            np.testing.assert_array_equal(tensor, expected[name])


@pytest.mark.parametrize(
    "block", [np.s_[3:9, :], np.s_[:, 16:48], np.s_[60:99, -8:], np.s_[64:70, :], np.s_[::2, 1:50:7]]
)
def test_a_block_is_sliced_as_numpy_slices(folder, block):
    np.testing.assert_array_equal(open_weights(folder).read(HEAD, *block), stored(folder)[HEAD][block])


@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="needs the list of mapped files")
def test_a_tensor_outlives_the_mapping_of_its_file(folder):
    weights = open_weights(folder)
    tensor = weights.read(HEAD)
    assert not [region for region in psutil.Process().memory_maps() if str(folder) in region.path]
    np.testing.assert_array_equal(tensor, stored(folder)[HEAD])


def test_opening_a_checkpoint_needs_no_weights(folder):
    (folder / "model.safetensors").unlink()
    checkpoint = open_checkpoint(str(folder))
    assert (checkpoint.name, checkpoint.folder, checkpoint.config.num_layers) == (str(folder), folder, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({HEAD: None}, "lack lm_head.weight; set tie_word_embeddings"),
        ({NORM: None, EMBEDDING: None}, "lack model.embed_tokens.weight and 1 more"),
        ({NORM: np.ones(32, np.float32)}, r"model.norm.weight .* shape \(32,\), not \(64,\)"),
        ({NORM: np.ones(64, np.int8)}, "dtype I8"),
        ({"model.layers.0.mlp.up_proj.bias": np.ones(128, np.float32)}, "up_proj.bias, which .* not use"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(folder, changes, message):
    change_tensors(folder, changes)
    with pytest.raises(SpecjaxError, match=message):
        open_weights(folder)


def test_stored_rope_frequencies_are_tolerated(folder):
    change_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)})
    open_weights(folder)


@pytest.mark.parametrize("keep_embedding", [True, False])
def test_a_tied_matrix_may_be_stored_as_the_head(tmp_path, keep_embedding):
    embedding = stored(write_checkpoint(tmp_path, tie_word_embeddings=True))[EMBEDDING]
    change_tensors(tmp_path, {HEAD: embedding, EMBEDDING: embedding if keep_embedding else None})
    np.testing.assert_array_equal(open_weights(tmp_path).read(EMBEDDING), embedding)


@pytest.mark.parametrize("kept_bytes", [0, 4, 100, -1])
def test_a_truncated_file_is_named(folder, kept_bytes):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(SpecjaxError, match=r"model\.safetensors is truncated"):
        open_weights(folder)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", LFS_POINTER, "git lfs pull"),
        ("config.json", LFS_POINTER, "git lfs pull"),
        ("config.json", b'{"model_type": "llama",}', "config.json is not valid JSON"),
        ("config.json", b"[]", "config.json does not hold a JSON object"),
        ("config.json", b'{"name": "caf\xe9"}', "config.json is not UTF-8"),
        ("config.json", b'{"model_type": "gpt2"}', "config.json of .*: model_type 'gpt2'"),
        ("generation_config.json", b"", "generation_config.json is not valid JSON"),
    ],
)
def test_a_broken_file_is_named(folder, file, content, message):
    (folder / file).write_bytes(content)
    with pytest.raises(SpecjaxError, match=message):
        open_weights(folder)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model-00002-of-00003.safetensors", "lacks the shard model-00002-of-00003"),
        ("model.safetensors.index.json", "shards but no model.safetensors.index.json"),
        ("config.json", "has no config.json"),
    ],
)
def test_a_missing_file_is_named(tmp_path, file, message):
    (write_checkpoint(tmp_path, shards=3) / file).unlink()
    with pytest.raises(SpecjaxError, match=message):
        open_weights(tmp_path)


def test_an_index_may_not_point_outside_its_folder(folder):
    sharded = write_checkpoint(folder / "sharded", shards=2)
    index = {"weight_map": {HEAD: "../model.safetensors"}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(SpecjaxError, match="files beside it"):
        open_weights(sharded)


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(SpecjaxError, match="only pickled weights"):
        open_weights(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_reads_the_same(folder, encoding):
    expected, path = open_checkpoint(folder).config, folder / "config.json"
    path.write_text(path.read_text() + "\n\n", encoding=encoding, newline="\r\n")
    assert open_checkpoint(folder).config == expected


def test_the_generation_config_adds_end_of_sequence_ids(tmp_path):
    (write_checkpoint(tmp_path, eos_token_id=63) / "generation_config.json").write_text('{"eos_token_id": 5}')
    assert open_checkpoint(tmp_path).config.eos_ids == (5, 63)


@pytest.mark.real
def test_smollm2_opens():
    checkpoint = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = checkpoint.config
    assert (config.context_length, config.rope.theta, config.eos_ids) == (8192, 100000, (2,))
    assert checkpoint.open_weights().read(EMBEDDING, slice(4)).dtype.name == "bfloat16"
