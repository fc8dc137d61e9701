"""SmolLM3's layers without RoPE where drafters meet them, and its real files against what Transformers gave."""

from dataclasses import replace
from datetime import date
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.models.config import parse_config
from specjax.networks.layout import describe_drafter, parse_drafter
from specjax.text import template
from specjax.text.tokenizer import load_tokenizer
from specjax_train.blocks import block_config
from specjax_train.recipes import HSpecRecipe
from tests.expected import SMOLLM3
from tests.helpers import all_logits
from tests.tiny import tiny_config

NAME = "HuggingFaceTB/SmolLM3-3B"
SIXTEEN_LAYERS = tiny_config("smollm3", num_hidden_layers=16)


def test_hspec_is_trained_to_read_only_rotated_keys():
    model = parse_config(SIXTEEN_LAYERS)
    assert block_config(HSpecRecipe(model=NAME), replace(model, no_rope_layers=())).kv_layers == (7, 10, 14)
    assert block_config(HSpecRecipe(model=NAME), model).kv_layers == (6, 10, 14)
    with pytest.raises(specjax.SpecjaxError, match=r"layer 3 of .* has no RoPE"):
        block_config(HSpecRecipe(model=NAME, kv_layers=[1, 3, 5]), model)


def test_a_stored_drafter_keeps_smollm3s_default_theta():
    config = block_config(HSpecRecipe(model=NAME), parse_config(SIXTEEN_LAYERS))
    assert parse_drafter(describe_drafter(config, NAME, "", SIXTEEN_LAYERS)).layers.rope.theta == 2e6


@pytest.mark.real
@pytest.mark.thorough
def test_the_real_tokenizer_and_template_give_transformers_ids(monkeypatch):
    case, tokenizer = SMOLLM3["text"], load_tokenizer(NAME)
    monkeypatch.setattr(template, "datetime", SimpleNamespace(now=lambda: date.fromisoformat(case["day"])))
    for chat in case["chats"].values():
        assert tokenizer.encode_chat(chat["messages"]) == chat["ids"]
    assert {text: tokenizer.encode(text) for text in case["raw"]} == case["raw"]


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU kernels keep activations in float32")
def test_the_real_weights_give_transformers_logits_and_tokens():
    """The weights are bfloat16, so with float32 KV the model is exact in half the memory."""
    case, model = SMOLLM3["model"], specjax.load_model(NAME, backend="cpu")
    prompt, answer = case["prompt_ids"], case["greedy_ids"]
    for kv_dtype, tolerance in [(jnp.float32, 1e-3), (jnp.bfloat16, 0.2)]:
        logits = all_logits(replace(model, kv_dtype=jnp.dtype(kv_dtype)), np.array([prompt + answer]))
        logits = np.asarray(logits)[0]
        top = np.take_along_axis(logits[: len(prompt)], np.array(case["top_ids"]), 1)
        np.testing.assert_allclose(top, case["top_logits"], atol=tolerance)
        assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == answer
