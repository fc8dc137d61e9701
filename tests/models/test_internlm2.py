"""InternLM2's layout against the same weights in Llama's."""

import jax
import numpy as np
import pytest

import specjax
from specjax.models import weights
from specjax.models.weights import tensor_shapes
from tests.expected import TINY
from tests.helpers import all_logits
from tests.models.test_checkpoint import change_tensors, open_weights
from tests.tiny import write_checkpoint

WQKV = "model.layers.1.attention.wqkv.weight"
THREE_GROUPS = {"hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3}


@pytest.mark.parametrize("name", ["llama-sharded", "llama-tied"])
def test_logits_match_those_of_transformers_llama(tiny, name):
    case = TINY[name]
    logits = all_logits(tiny(family="internlm2", **case.checkpoint), np.array([case.prompt_ids]))
    np.testing.assert_allclose(logits[0], case.logits, atol=2e-4)


@pytest.mark.parametrize("devices", [1, 2, 7])  # With 7, groups are split and some device has no head.
@pytest.mark.parametrize("heads", [THREE_GROUPS, {"num_key_value_heads": 1}, {"num_key_value_heads": 4}])
def test_every_device_holds_the_arrays_of_the_llama_model(tiny_folder, heads, devices):
    folders = tiny_folder(family="internlm2", bias=True, **heads), tiny_folder(attention_bias=True, **heads)
    ours, llama = (jax.tree.leaves(specjax.load_model(each, tensor_parallel=devices)) for each in folders)
    for our_array, llama_array in zip(ours, llama, strict=True):
        np.testing.assert_array_equal(our_array, llama_array, strict=True)


def test_a_split_model_with_biases_and_dynamic_rope_gives_llamas_logits(tiny, tiny_folder):
    config = THREE_GROUPS | TINY["dynamic-rope_scaling"].checkpoint
    folder, ids = tiny_folder(family="internlm2", bias=True, **config), np.arange(64).reshape(2, 32)
    ours = all_logits(specjax.load_model(folder, dtype="float32", tensor_parallel=2), ids)
    np.testing.assert_allclose(ours, all_logits(tiny(attention_bias=True, **config), ids), atol=1e-4)


@pytest.mark.parametrize("block", [np.s_[:, :], np.s_[5:40, 3:9], np.s_[40:999:7, -8:], np.s_[200:210, :]])
def test_a_block_reads_no_more_of_the_file_than_it_holds(tiny_folder, monkeypatch, block):
    ours = open_weights(tiny_folder(family="internlm2", **THREE_GROUPS))
    llama, read_block, blocks = open_weights(tiny_folder(**THREE_GROUPS)), weights.read_block, []
    monkeypatch.setattr(weights, "read_block", lambda *args: blocks.append(read_block(*args)) or blocks[-1])
    for name in tensor_shapes(llama.config):
        expected = llama.read(name, *block)
        blocks.clear()
        np.testing.assert_array_equal(ours.read(name, *block), expected, strict=True)
        assert sum(each.size for each in blocks) == expected.size


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ({}, {WQKV: None}, f"lack {WQKV};"),
        ({}, {WQKV: np.ones((64, 64), np.float32)}, rf"{WQKV} .* not \(128, 64\)"),
        ({}, {"output.weight": None}, "lack output.weight; set tie_word_embeddings"),
        ({}, {"model.layers.0.attention.wqkv.bias": np.ones(128, np.float32)}, "wqkv.bias, which .* not use"),
        ({"tie_word_embeddings": True}, {"output.weight": np.ones((32, 64), np.float32)}, "^output.weight in"),
    ],
)
def test_errors_use_the_checkpoints_own_names(tmp_path, config, changes, message):
    change_tensors(write_checkpoint(tmp_path, family="internlm2", **config), changes)
    with pytest.raises(specjax.SpecjaxError, match=message):
        open_weights(tmp_path)
