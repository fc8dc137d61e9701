import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import specjax
from specjax import Engine, SpecjaxError


@pytest.fixture
def copy(tiny_drafter, tmp_path):
    return shutil.copytree(tiny_drafter("hspec", vocabulary=40), tmp_path / "drafter")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"specjax": {"version": 2}}, "version 1, not 2"),
        ({"specjax": {"model": "a/b", "fingerprint": "0" * 12}}, "trained on a/b.*the weights differ"),
        ({"speculators_model_type": "eagle3"}, "'eagle3' drafters are not supported"),
        ({"speculators_model_type": None}, "--draft-model"),
        ({"sample_from_anchor": True}, "sample_from_anchor"),
        ({"markov_head_type": "rnn"}, "markov_head_type"),
        ({"markov_head_type": ["rnn"]}, "markov_head_type"),
        ({"mask_token_id": None}, "mask_token_id"),
        ({"mask_token_id": 64}, "mask token"),
        ({"block_pattern": "mamba conv mlp"}, "pattern"),
        ({"attn_kv_layer_ids": [1]}, "a KV layer for each"),
        ({"attn_kv_layer_ids": [1, 2]}, "layers past the model's 2"),
        ({"mamba_d_state": 4}, "has shape"),
        ({"markov_rank": 0}, "markov_w1.*would not use"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(copy, tiny_folder, change, cause):
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | change))
    with pytest.raises(SpecjaxError, match=cause):
        specjax.load_drafter(copy, tiny_folder())


@pytest.mark.parametrize(
    ("name", "value"), [("fc.weight", None), ("d2t", None), ("d2t", np.full(40, 30)), ("d2t", -np.arange(40))]
)
def test_missing_or_impossible_tensors_are_refused(copy, tiny_folder, name, value):
    tensors = load_file(copy / "model.safetensors") | {name: value}
    save_file({key: each for key, each in tensors.items() if each is not None}, copy / "model.safetensors")
    with pytest.raises(SpecjaxError, match=f"lack.*{name}"):
        specjax.load_drafter(copy, tiny_folder())


@pytest.mark.parametrize(
    ("other", "cause"), [({"hidden_size": 32}, "hidden_size"), ({"seed": 1}, "head differs")]
)
def test_a_drafter_with_no_fingerprint_still_knows_another_model(copy, tiny_folder, other, cause):
    with pytest.raises(SpecjaxError, match=cause):
        Engine(tiny_folder(**other), drafter=copy).warm_up()


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [
        ("hspec", {"method": "dflash"}, "is for 'hspec'"),
        ("hspec", {"method": "ngram"}, "does not use --drafter"),
        ("hspec", {"draft_length": 4}, "holds 3 drafts"),
        ("memory", {}, "needs a draft model"),
        (None, {"method": "hspec"}, "specjax train hspec"),
    ],
)
def test_an_engine_refuses_what_does_not_go_together(tiny_folder, tiny_drafter, method, settings, cause):
    with pytest.raises(SpecjaxError, match=cause):
        Engine(tiny_folder(), drafter=method and tiny_drafter(method), **settings)


@pytest.mark.parametrize("drafter", [specjax.HybridDrafter(), specjax.BlockDrafter(), specjax.MemoryDrafter()])
def test_the_wrong_kind_of_weights_is_named(tiny, drafter):
    with pytest.raises(SpecjaxError, match="load_drafter"):
        specjax.generate(specjax.Decoder(drafter), specjax.Params(tiny(), tiny()), [[1]], max_tokens=4)
