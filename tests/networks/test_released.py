"""Drafters in the layouts that others release give their makers' logits, and decode exactly."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import specjax
from specjax import BlockDrafter, Decoder, Engine, FixedLength, Params, SpecjaxError
from specjax.drafters import EagleDrafter
from specjax.engine.preset import WINDOW
from specjax.engine.setup import Setup
from specjax.models.transformer import Pass
from specjax.networks.folder import open_drafter
from specjax_kernels import Backend
from tests.decoding.test_sampling import EIGHT, SETTINGS, goodness_of_fit
from tests.expected import DRAFTERS
from tests.helpers import outputs, pad, prefill, run
from tests.networks.test_logits import TOKENS, SmallPages
from tests.tiny_released import ANCHORS, RECORDED, STEPS, write_released

THOROUGH = pytest.mark.thorough


@pytest.fixture
def released(tiny_folder, tmp_path):
    """`released(case)` writes a recorded drafter, with any changes. It returns the folder and the target's."""

    def write(case, **changes):
        layout, depth, options = RECORDED[case]
        target = tiny_folder(num_hidden_layers=depth)
        return write_released(tmp_path / "drafter", layout, target, **options | changes), target

    return write


def load(folder, target, **options):
    options |= {"dtype": "float32"}
    return Params(specjax.load_model(target, **options), specjax.load_drafter(folder, target, **options))


def round_logits(params, window=0):
    """Each anchor is a row that has just been prefilled, and whose drafts are the recorded tokens."""
    is_eagle, live = params.drafter.config.method == "eagle3", np.ones(len(ANCHORS), bool)
    drafter = (EagleDrafter if is_eagle else BlockDrafter)(window=window)
    decoder = Decoder(drafter, FixedLength(STEPS), verifier=SmallPages())
    state = prefill(decoder, params, *pad([TOKENS[:anchor] for anchor in ANCHORS], 24), max_tokens=8)
    state = dataclasses.replace(state, tokens=np.tile(np.pad(TOKENS, (0, 8)), (len(ANCHORS), 1)))

    @jax.jit
    def logits(params, state):
        if not is_eagle:
            return drafter.logits(params, state, live.astype(np.int32), STEPS)
        chain, steps = params.drafter.start(state.drafter.fused, STEPS), jnp.arange(STEPS)
        _, each = jax.lax.scan(
            lambda chain, step: drafter.advance(params, state, chain, step, live), chain, steps
        )
        return each[:, :, 0].swapaxes(0, 1)

    return logits(params, state)


@pytest.mark.parametrize(
    "case",
    [each if each in ("speculators", "z-lab") else pytest.param(each, marks=THOROUGH) for each in RECORDED],
)
def test_a_layout_gives_its_makers_logits(released, case):
    np.testing.assert_allclose(round_logits(load(*released(case))), DRAFTERS[case], atol=1e-4, rtol=0)


@THOROUGH
def test_a_run_time_window_is_the_sliding_window_of_speculators(released):
    case = "speculators, qwen3"
    params = load(*released(case, layer=RECORDED[case][2]["layer"] | {"sliding_window": 30}))
    np.testing.assert_allclose(round_logits(params, window=5), DRAFTERS[case], atol=1e-4, rtol=0)


@THOROUGH
def test_a_dflash_with_no_head_reads_the_targets_on_every_device(released):
    params = load(*released("z-lab, not causal"), tensor_parallel=3)
    np.testing.assert_allclose(round_logits(params), DRAFTERS["z-lab, not causal"], atol=1e-4, rtol=0)


@THOROUGH
def test_a_z_lab_dflash_decodes_as_plain_does(released):
    params, prompts = load(*released("z-lab, not causal")), [TOKENS[:length] for length in (1, 7, 20)]
    ours = run(Decoder(BlockDrafter(window=9)), params, prompts, 40)
    assert outputs(ours) == outputs(run("plain", Params(params.target), prompts, 40))
    assert 0 < ours.accepted.sum() < ours.drafted.sum()


@THOROUGH
@pytest.mark.parametrize(("layout", "drafter"), [("speculators", EagleDrafter()), ("z-lab", BlockDrafter())])
def test_sampling_keeps_the_targets_distribution(tiny_folder, tmp_path, layout, drafter):
    """The EAGLE-3 can draft only 5 of the 8 tokens."""
    params = load(write_released(tmp_path, layout, tiny_folder(**EIGHT)), tiny_folder(**EIGHT))
    p_value, rate = goodness_of_fit(Decoder(drafter, FixedLength(3)), params, SETTINGS["top-p"], 5, batch=500)
    assert p_value > 1e-3
    assert 0.02 < rate < 0.9


@pytest.mark.parametrize("case", ["original", "specforge", "speculators", "z-lab"])
def test_the_folder_alone_gives_auto_a_drafter_with_a_window(released, case):
    folder, target = released(case)
    drafter = Setup(target, drafter=folder, self_draft="never").plan.decoder.drafter
    assert drafter.drafters == ((BlockDrafter if case == "z-lab" else EagleDrafter)(window=WINDOW),)


@pytest.mark.parametrize(
    ("case", "change", "cause"),
    [
        ("original", {"parallel_drafting": True}, "parallel_drafting.*may change"),
        ("original", {"mlp_bias": True}, "mlp_bias"),
        ("original", {"hidden_act": "gelu"}, "hidden_act"),
        ("original", {"num_hidden_layers": 2}, "num_hidden_layers 2"),
        ("original", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("original", {"use_sliding_window": True}, "use_sliding_window"),
        ("original", {"architectures": ["PEagleDraftModel"]}, "PEagleDraftModel"),
        ("original", {"eagle_aux_hidden_state_layer_ids": [2, 5, 11]}, r"\[2, 5, 11\], and the model has 10"),
        ("original", {"eagle_aux_hidden_state_layer_ids": [2, 5]}, "fc.weight.*has shape"),
        ("original", {"vocab_size": 72}, "vocab_size is 72, not 64"),
        ("specforge", {"norm_output": False}, "norm_output false"),
        ("specforge", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state false"),
        ("specforge", {"eagle_config": {"use_mtp_layernorm": True}}, "eagle_config.use_mtp_layernorm"),
        ("specforge", {"target_hidden_size": None}, "hidden_size of 32, not 64"),
        ("specforge", {"has_embedding": False}, "lack embed_tokens"),
        ("speculators", {"layer": {"query_pre_attn_scalar": 8}}, "transformer_layer_config.query_pre_attn"),
        ("speculators", {"layer": {"model_type": "gemma3"}}, "model_type is 'gemma3'"),
        ("speculators", {"norm_output": "yes"}, "norm_output is 'yes'"),
        ("z-lab", {"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ("z-lab", {"dflash_config": {"mask_token_id": 5, "shift_label": True}}, "dflash_config.shift_label"),
        ("z-lab", {"dflash_config": {"target_layer_ids": [0, 1]}}, "mask_token_id"),
        ("z-lab", {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [0, 2]}}, "before the last"),
        ("z-lab, sliding", {"sliding_window": 4}, "the block's 5 or more"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(released, case, change, cause):
    with pytest.raises(SpecjaxError, match=cause):
        specjax.load_drafter(*released(case, **change))


def test_keys_that_are_off_or_only_bookkeeping_change_nothing(released):
    more = {"_name_or_path": "a/b", "torch_dtype": "float16", "pretraining_tp": 1, "bias": False, "new": None}
    assert open_drafter(released("original")[0]).config == open_drafter(released("original", **more)[0]).config


def test_without_a_head_an_eagle3_takes_the_targets_rows(released):
    folder, target = released("original")
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    network = specjax.load_drafter(folder, target, dtype="float32", backend="reference")
    rows = load_file(target / "model.safetensors")["lm_head.weight"][tensors["t2d"]]
    np.testing.assert_array_equal(network.lm_head.rows(Pass(Backend(), None), np.arange(40)), rows)


def test_a_pickle_is_refused_with_a_remedy(released):
    folder, target = released("original")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(SpecjaxError, match=r"only pickled weights.*convert them to safetensors"):
        Engine(target, drafter=folder).warm_up()


def test_a_whole_model_is_no_drafter(tiny_folder):
    with pytest.raises(SpecjaxError, match="--draft-model"):
        open_drafter(tiny_folder())
