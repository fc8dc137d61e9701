import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import specjax
from specjax import Engine, SpecjaxError
from specjax.models.checkpoint import open_checkpoint
from tests.helpers import WITH_RELEASED


@pytest.fixture
def copy(tiny_drafter, tmp_path):
    return shutil.copytree(tiny_drafter("hspec", vocabulary=40), tmp_path / "drafter")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"specjax": {"version": 2}}, "version 1, not 2"),
        ({"speculators_model_type": "dspark"}, "'dspark' drafters are not supported"),
        ({"speculators_model_type": None}, "--draft-model"),
        ({"sample_from_anchor": True}, "sample_from_anchor"),
        ({"sliding_window_prefix": 4}, "sliding_window_prefix"),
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


def test_a_model_of_other_shapes_is_refused(copy, tiny_folder):
    with pytest.raises(SpecjaxError, match="its hidden_size is 64, not 32"):
        Engine(tiny_folder(hidden_size=32), drafter=copy)


@pytest.mark.parametrize("has_fingerprint", [True, False])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_fine_tuned_model_gets_one_line_of_notice(copy, tiny_folder, capsys, has_fingerprint, seed):
    if has_fingerprint:
        ours = {"specjax": {"model": "a/b", "fingerprint": open_checkpoint(tiny_folder()).fingerprint()}}
        (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | ours))
    assert specjax.load_drafter(copy, tiny_folder(seed=seed), backend="reference").config.method == "hspec"
    assert ["weights differ" in line for line in capsys.readouterr().err.splitlines()] == [True] * seed


@pytest.mark.parametrize(
    ("method", "settings", "cause"),
    [
        ("hspec", {"method": "dflash"}, "is for 'hspec'"),
        ("hspec", {"method": "ngram"}, "does not use --drafter"),
        ("hspec", {"draft_length": 4}, "holds 3 drafts"),
        ("memory", {}, "needs a draft model"),
        (None, {"method": "hspec"}, "specjax train hspec"),
        (None, {"method": "eagle3"}, "name a released EAGLE-3"),
    ],
)
def test_an_engine_refuses_what_does_not_go_together(tiny_folder, tiny_drafter, method, settings, cause):
    with pytest.raises(SpecjaxError, match=cause):
        Engine(tiny_folder(), drafter=method and tiny_drafter(method), **settings)


@pytest.mark.parametrize("drafter", WITH_RELEASED.values())
def test_the_wrong_kind_of_weights_is_named(tiny, drafter):
    with pytest.raises(SpecjaxError, match="load_drafter"):
        specjax.generate(specjax.Decoder(drafter), specjax.Params(tiny(), tiny()), [[1]], max_tokens=4)
