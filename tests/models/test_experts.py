"""Qwen3-MoE. test_transformer.py holds its logits to Transformers'."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from scripts.common.random_models import MODELS
from specjax import Engine, SpecjaxError
from specjax.core.costs import Roofline, Work
from specjax.models.config import parse_config
from specjax.models.parallel import TensorParallel
from specjax.models.sizes import active_bytes, weight_bytes
from tests.expected import TINY
from tests.helpers import all_logits, ids
from tests.tiny import tiny_config

CASE, MIXED = TINY["qwen3_moe"], TINY["qwen3_moe-mixed"]


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "self", "draft_length": 3},
        *(
            pytest.param(each, marks=pytest.mark.thorough)
            for each in ({"method": "ngram", "ngram_min": 1}, {"method": "draft", "tensor_parallel": 5})
        ),
    ],
    ids=str,
)
def test_it_gives_transformers_tokens_with_drafts_rejected(tiny_folder, settings):
    small = tiny_folder(**CASE.checkpoint, num_hidden_layers=1)
    engine = Engine(tiny_folder(**CASE.checkpoint), draft_model=small, dtype="float32", **settings)
    done = engine.generate(ids(CASE.prompt_ids, max_tokens=len(CASE.greedy_ids)))
    assert done.token_ids == CASE.greedy_ids
    assert done.stats.accepted < done.stats.drafted


@pytest.mark.rounding
def test_a_tokens_logits_have_the_same_bits_in_a_pass_of_any_width(tiny):
    model, prompt = tiny(**MIXED.checkpoint), np.array([MIXED.prompt_ids])
    np.testing.assert_array_equal(all_logits(model, prompt, 1), all_logits(model, prompt, 5))


def test_traced_weights_fill_dense_and_sparse_layers(tiny_folder):
    folder = tiny_folder(**MIXED.checkpoint)
    load = jax.jit(lambda weights: specjax.load_model(folder, weights=weights))
    jax.tree.map(
        np.testing.assert_array_equal, load(load_file(folder / "model.safetensors")), specjax.load_model(folder)
    )


def test_a_wider_pass_is_priced_for_the_experts_that_it_touches():
    parallel, dtype = TensorParallel(MODELS["Qwen3-30B-A3B"]), jnp.dtype(jnp.bfloat16)
    whole, active = weight_bytes(parallel, dtype), active_bytes(parallel, dtype)
    assert (round(whole / 2e9, 1), round(active / 2e9, 1)) == (30.5, 3.3)  # as its name says
    reads = [Roofline.predicted(parallel, dtype, dtype).reads(Work(1.0, tokens)) for tokens in (1, 5, 1000)]
    per_expert = (whole - active) / 120 / active
    assert reads == pytest.approx([1, 1 + (35.3 - 8) * per_expert, whole / active], rel=1e-3)


def test_the_config_says_which_layers_have_experts():
    config = tiny_config("qwen3_moe", num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3])
    assert parse_config(config).experts.dense_layers == (0, 2, 3, 4)
    with pytest.raises(SpecjaxError, match="num_experts_per_tok"):
        parse_config(config | {"num_experts_per_tok": 9})
