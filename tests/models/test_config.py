import pytest

from specjax.models.config import parse_config
from specjax.models.rope import DynamicScaling, LinearScaling, Rope
from specjax.utils.errors import SpecjaxError
from tests.tiny import INTERNLM2_KEYS, tiny_config

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1, "high_freq_factor": 4, ORIGINAL: 8192}


def parse(family="llama", **overrides):
    return parse_config(tiny_config(family, **overrides), None)


@pytest.mark.parametrize(
    ("family", "overrides", "features"),
    [
        ("llama", {}, set()),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"qkv_bias", "output_bias", "mlp_bias"}),
        ("llama", {"tie_word_embeddings": True}, {"tied_head"}),
        ("qwen2", {}, {"qkv_bias"}),
        ("qwen3", {}, {"qk_norm"}),
        ("qwen3", {"attention_bias": True}, {"qk_norm", "qkv_bias", "output_bias"}),
        ("smollm3", {"attention_bias": True, "mlp_bias": True}, {"qkv_bias", "output_bias", "mlp_bias"}),
        ("internlm2", {}, set()),
        ("internlm2", {"bias": True}, {"qkv_bias", "output_bias"}),
    ],
)
def test_family_and_flags_decide_the_features(family, overrides, features):
    assert {name for name, value in vars(parse(family, **overrides)).items() if value is True} == features


@pytest.mark.parametrize(
    ("family", "expected"),
    [("llama", (64, 16, 2048, (2,))), ("qwen2", (32, 16, 32768, ())), ("qwen3", (32, 128, 32768, ()))],
)
def test_absent_keys_take_the_defaults_of_the_family(family, expected):
    sizes = {"vocab_size": 9, "hidden_size": 1024, "intermediate_size": 8, "num_hidden_layers": 1}
    config = parse_config({"model_type": family, "num_attention_heads": 64, **sizes}, None)
    assert (config.num_kv_heads, config.head_dim, config.context_length, config.eos_ids) == expected
    assert (config.norm_eps, config.rope, config.tied_head) == (1e-6, Rope(theta=10000.0), False)


def test_smollm3_has_defaults_of_its_own():
    sizes = {"vocab_size": 128256, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 9}
    config = parse_config({"model_type": "smollm3", "num_attention_heads": 8, **sizes})
    assert (config.num_kv_heads, config.context_length, config.eos_ids) == (4, 32768, (128001,))
    assert (config.rope, config.tied_head, config.no_rope_layers) == (Rope(2e6), True, (3, 7))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"no_rope_layer_interval": 2}, (1,)),
        ({"no_rope_layer_interval": 2, "no_rope_layers": [0, 1, 0]}, (0,)),
        ({"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 0}, ()),
        ({"family": "llama", "no_rope_layers": [0, 0]}, ()),
    ],
)
def test_only_smollm3_skips_rope_and_its_list_wins_over_its_interval(overrides, expected):
    assert parse(**{"family": "smollm3"} | overrides).no_rope_layers == expected


def test_qwen2_5_1m_is_an_ordinary_qwen2_within_its_trained_length():
    chunks = {"chunk_size": 262144, "local_size": 8192, ORIGINAL: 262144}
    model = parse("qwen2", max_position_embeddings=1010000, dual_chunk_attention_config=chunks)
    assert model == parse("qwen2", max_position_embeddings=262144)


def test_the_config_of_internlm2_5_chat_is_read():
    config = {
        **INTERNLM2_KEYS,
        "model_type": "internlm2",
        "vocab_size": 92544,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "max_position_embeddings": 32768,
        "rope_scaling": {"factor": 2.0, "type": "dynamic"},
        "rope_theta": 1000000,
        "eos_token_id": 2,
        "pretraining_tp": 1,
    }
    model = parse_config(config, {"eos_token_id": [2, 92542]})
    assert (model.rope, model.head_dim, model.eos_ids) == (
        Rope(1e6, DynamicScaling(2.0, 32768)),
        128,
        (2, 92542),
    )
    del config["bias"]
    assert (model.qkv_bias, parse_config(config).qkv_bias) == (False, True)


def test_a_fine_tune_may_name_the_code_of_the_internlm2_that_it_came_from():
    code = "internlm/internlm2_5-7b-chat--modeling_internlm2.InternLM2ForCausalLM"
    assert parse("internlm2", auto_map={"AutoModelForCausalLM": code}) == parse("internlm2")


def test_equal_configs_hash_alike():
    assert len({parse(rope_scaling=LLAMA3), parse(rope_parameters=LLAMA3), parse()}) == 2


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "expected"),
    [(None, None, ()), (0, None, (0,)), (5, [9, 5], (5, 9)), ([7, 3], 4, (3, 4, 7)), (-1, 64, ())],
)
def test_end_of_sequence_ids_come_from_both_files(in_config, in_generation_config, expected):
    config = parse_config(tiny_config(eos_token_id=in_config), {"eos_token_id": in_generation_config})
    assert config.eos_ids == expected


def test_llamas_default_end_of_sequence_id_yields_to_a_stated_one():
    config = tiny_config()
    del config["eos_token_id"]
    assert parse_config(config, {"eos_token_id": 7}).eos_ids == (7,)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 2.0}},
        {"rope_scaling": None, "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 500}},
        {
            "rope_parameters": {"rope_type": "default", "rope_theta": 500},
            "rope_scaling": {"rope_type": "linear", "factor": 2},
        },
    ],
)
def test_every_rope_spelling_keeps_theta_and_scaling(spelling):
    assert parse(**spelling).rope == Rope(500.0, LinearScaling(2.0, 64))


@pytest.mark.parametrize(
    ("max_positions", "scaling", "expected"),
    [
        (32768, {"type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 131072),
        (40960, {"type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 131072),
        (131072, {"type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 131072),
        (4096, {"type": "linear", "factor": 4.0}, 16384),
        (131072, LLAMA3, 131072),
        (32768, {"type": "dynamic", "factor": 2.0}, 262144),
        (4096, {"type": "dynamic", "factor": 16.0}, 65536),
    ],
)
def test_context_length_includes_the_extension(max_positions, scaling, expected):
    assert parse(max_position_embeddings=max_positions, rope_scaling=scaling).context_length == expected


@pytest.mark.parametrize(
    "overrides",
    [
        {"sliding_window": 16, "use_sliding_window": False, "max_window_layers": 0},
        {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 2},
        {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 0},
        {"layer_types": ["full_attention"] * 2, "sliding_window": None},
        {"rope_interleaved": False, "partial_rotary_factor": 1.0, "quantization_config": None},
        {"architectures": ["Qwen2ForCausalLM"], "attention_dropout": 0.1, "use_cache": False},
    ],
)
def test_settings_without_effect_are_accepted(overrides):
    assert parse("qwen2", **overrides) == parse("qwen2")


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"model_type": "gemma2"}, "model_type 'gemma2'"),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}, "auto_map"),
        ({"auto_map": INTERNLM2_KEYS["auto_map"]}, "auto_map"),
        ({"family": "internlm2", "auto_map": {"AutoModelForCausalLM": "modeling.Model"}}, "auto_map"),
        ({"family": "internlm2", "architectures": ["InternLM2ForRewardModel"]}, "InternLM2ForRewardModel"),
        ({"family": "smollm3", "architectures": ["SmolLM3Model"]}, "use a SmolLM3ForCausalLM"),
        *(
            ({"family": "smollm3", "no_rope_layers": bad}, "no_rope_layers")
            for bad in ([], [1], [1, 3], "10", 4)
        ),
        ({"family": "smollm3", "no_rope_layer_interval": 0}, "no_rope_layer_interval"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope", "factor": 2}}, "'longrope'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2, "alpha": 1000}}, "alpha"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "mrope_section": [1]}}, "mrope_section"),
        ({"rope_scaling": {"factor": 2}}, "factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": {"type": "linear", "factor": 0.5}}, "factor"),
        ({"rope_scaling": {**LLAMA3, "low_freq_factor": 8}}, "high_freq_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "head_dim"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(overrides, named):
    with pytest.raises(SpecjaxError, match=named):
        parse(**overrides)
