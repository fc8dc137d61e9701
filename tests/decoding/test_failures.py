"""Logits that give no distribution end their own row, and no other."""

import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import specjax
from specjax import Decoder, Params
from tests.helpers import ScriptDrafter, outputs, pad, prefill, run, step

SCRIPT = Decoder(ScriptDrafter())
PROMPTS, LENGTH = [[9, 3], [3, 1, 4], [20, 21]], 12
EMBEDDING = "model.embed_tokens.weight"


def damaged(source, folder, name, where, value=np.nan, **options):
    """The model in `source`, with `value` in a part of one tensor."""
    file = shutil.copytree(source, folder / "damaged") / "model.safetensors"
    tensors = load_file(file)
    tensors[name][where] = value
    save_file(tensors, file)
    return specjax.load_model(file.parent, **{"dtype": "float32"} | options)


def script(answers):
    return pad([prompt + answer for prompt, answer in zip(PROMPTS, answers, strict=True)], 32)[0]


def healthy(model, **sampling):
    return outputs(run(SCRIPT, Params(model, script([[]] * 3)), PROMPTS, LENGTH, **sampling))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "coupled": True}], ids=["greedy", "sampled"])
def test_a_row_ends_at_its_first_bad_logits_and_the_others_go_on(tiny, tiny_folder, tmp_path, sampling):
    expected = healthy(tiny(), **sampling)
    others = set().union(*expected[1:], *PROMPTS)
    end = next(at for at in range(2, LENGTH) if expected[0][at] not in {*others, *expected[0][:at]})
    model = damaged(tiny_folder(), tmp_path, EMBEDDING, expected[0][end])
    for drafts in (expected, [[]] * 3):
        result = run(SCRIPT, Params(model, script(drafts)), PROMPTS, LENGTH, **sampling)
        assert outputs(result) == [expected[0][: end + 1], *expected[1:]]
        assert result.failed.tolist() == [True, False, False]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "coupled": True}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("backend", ["auto", pytest.param("reference", marks=pytest.mark.thorough)])
def test_nan_in_a_rejected_draft_is_no_failure(tiny, tiny_folder, tmp_path, backend, sampling):
    expected = healthy(tiny(backend), **sampling)
    unsaid = min(set(range(64)).difference(*expected, *PROMPTS))
    drafts = script(expected)
    drafts[:, ::3] = unsaid
    model = damaged(tiny_folder(), tmp_path, EMBEDDING, unsaid, backend=backend)
    result = run(SCRIPT, Params(model, drafts), PROMPTS, LENGTH, **sampling)
    assert outputs(result) == expected
    assert result.accepted.all() and not result.failed.any()


@pytest.mark.parametrize(
    ("name", "where", "value"),
    [
        ("lm_head.weight", 40, np.nan),
        ("lm_head.weight", (40, 0), np.inf),
        ("model.layers.1.self_attn.v_proj.weight", (3, 0), np.nan),
        ("model.layers.0.self_attn.k_proj.weight", (3, 0), np.inf),
    ],
)
def test_one_bad_weight_emits_nothing_more(tiny_folder, tmp_path, name, where, value):
    params = Params(damaged(tiny_folder(), tmp_path, name, where, value), script([[]] * 3))
    result = run(SCRIPT, params, PROMPTS, LENGTH)
    assert (result.lengths < LENGTH).all() and result.failed.all()
    assert not (result.tokens == 40).any()


def test_one_nan_is_found_in_a_vocabulary_large_enough_to_be_vectorised(tiny_folder, tmp_path):
    model = damaged(tiny_folder(vocab_size=32768, num_hidden_layers=1), tmp_path, "lm_head.weight", 1000)
    with pytest.raises(specjax.SpecjaxError, match="logits are NaN or infinite"):
        specjax.generate(Decoder(), Params(model), np.array([[9, 3]]), max_tokens=2)


@pytest.mark.thorough
def test_a_round_reports_the_rows_that_it_ended(tiny, tiny_folder, tmp_path):
    first = healthy(tiny())[0][0]
    params = Params(damaged(tiny_folder(), tmp_path, EMBEDDING, np.array([first, 20])))
    state = prefill(Decoder(), params, *pad(PROMPTS), max_tokens=LENGTH)
    assert (state.failed.tolist(), state.active.tolist()) == ([False, False, True], [True, True, False])
    state, info = jax.device_get(step(Decoder(), params, state))
    assert (info.failed.tolist(), info.emitted.tolist()) == ([True, False, False], [0, 1, 0])
    assert (state.failed.tolist(), state.active.tolist()) == ([True, False, True], [False, True, False])
