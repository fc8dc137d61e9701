"""The memory plan on an accelerator, for models that are only configs. Nothing large is loaded or compiled."""

import json
from types import SimpleNamespace

import jax
import pytest

from scripts.common.random_models import MODELS
from specjax import Engine, SpecjaxError
from specjax.cli.environment import memory_fraction
from specjax.cli.options import DEFAULT_BATCH
from specjax.drafters import TwoLevelDrafter
from specjax.engine import engine as engines
from specjax.engine import reserve, setup, sizing
from specjax.engine.source import Source
from specjax.models.parallel import TensorParallel
from specjax.models.sizes import draft_weight_bytes, weight_bytes
from specjax.utils import free_memory
from specjax.utils.cards import Card
from specjax_kernels import INT4
from specjax_kernels.gpu import GpuBackend
from tests.helpers import SMALL_PAGES, ids
from tests.tiny import write_checkpoint

MIB, GIB = 2**20, 2**30
# The driver keeps about 600 MiB, which CUDA does not count in the total that JAX takes its fraction of.
H100 = Card("H100", "580", 81_559 * MIB, 80_959 * MIB)
H100_POOL = int(memory_fraction(H100) * H100.free)
CONTEXTS = {"Llama-3.1-8B": 131_072, "Qwen3-32B": 40_960, "Qwen3-8B": 40_960, "Qwen3-0.6B": 40_960}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    def source(name):
        folder, model = write_checkpoint(tmp_path_factory.mktemp("config")), MODELS[name]
        (folder / "model.safetensors").unlink()
        config = json.loads((folder / "config.json").read_text()) | {
            "model_type": "qwen3" if model.qk_norm else "llama",
            "vocab_size": model.vocab_size,
            "hidden_size": model.hidden_size,
            "intermediate_size": model.intermediate_size,
            "num_hidden_layers": model.num_layers,
            "num_attention_heads": model.num_heads,
            "num_key_value_heads": model.num_kv_heads,
            "head_dim": model.head_dim,
            "tie_word_embeddings": model.tied_head,
            "max_position_embeddings": CONTEXTS[name],
        }
        (folder / "config.json").write_text(json.dumps(config))
        return Source(folder)

    return {name: source(name) for name in CONTEXTS}


@pytest.fixture
def planned(sources, monkeypatch):
    """`planned(name, **settings)` is the setup of a server on an H100, whose host has 500 GiB free."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(setup, "common_backend", lambda *_: GpuBackend())
    monkeypatch.setattr(Source, "check_weights", lambda _: None)
    monkeypatch.setattr(sizing, "host_room", lambda: 500 * GIB)
    for name in (free_memory.PINNED_LIMIT, free_memory.PINNED_AT_ONCE):
        monkeypatch.delenv(name, raising=False)

    def plan(name, small=None, free=H100_POOL, **settings):
        for module in (sizing, free_memory):
            monkeypatch.setattr(module, "free_bytes", lambda devices: free)
        settings = {"batch_size": DEFAULT_BATCH, "dtype": "bfloat16"} | settings
        return Engine(sources[name], draft_model=sources.get(small), **settings).setup.plan

    return plan


def kv_tokens(plan):
    return plan.capacity.pages * plan.capacity.page_size


def test_an_h100_holds_380k_tokens_of_llama(planned):
    plan = planned("Llama-3.1-8B")
    assert (plan.capacity.context, plan.streams_history) == (131_072, False)
    assert kv_tokens(plan) >= 380_000
    weights = weight_bytes(TensorParallel(MODELS["Llama-3.1-8B"]), "bfloat16")
    assert weights + kv_tokens(plan) * plan.budget.target_token < H100_POOL - 1.5 * GIB


def test_an_h100_holds_qwen3_32b_with_its_whole_context(planned):
    plan = planned("Qwen3-32B")
    assert (plan.capacity.context, plan.streams_history) == (40_960, False)
    with pytest.raises(SpecjaxError, match="not enough memory for the weights"):
        planned("Qwen3-32B", free=int(0.75 * H100.free))


def test_the_reserve_follows_the_chunk_and_the_batch(planned):
    usual, long_chunks, wide = (
        kv_tokens(planned("Llama-3.1-8B", **each)) for each in ({}, {"prefill_chunk": 8192}, {"batch_size": 32})
    )
    assert 380_000 <= long_chunks < usual and wide < usual


def test_streamed_prefill_takes_the_widest_passes_that_leave_room_for_every_row(planned):
    def widest(**settings):
        return planned("Llama-3.1-8B", method="plain", offload="always", **settings).capacity.widest

    assert (widest(), widest(prefill_chunk=1000)) == (8192, 1000)
    assert [widest(batch_size=4, kv_tokens=4 * each) for each in (7000, 3200)] == [4096, 512]


def test_an_int8_pool_stays_within_the_kernels_offsets_on_a_larger_card(planned):
    plan = planned("Llama-3.1-8B", method="plain", kv_dtype="int8", batch_size=16, free=130 * GIB)
    assert kv_tokens(plan) * 8 * 2 * 128 == 2**31


def test_a_pass_that_cannot_fit_is_refused_unless_the_user_sizes_the_kv(planned):
    with pytest.raises(SpecjaxError, match=r"and a pass: .* lower batch_size, max_context or prefill_chunk"):
        planned("Qwen3-32B", method="plain", prefill_chunk=32_768)
    assert kv_tokens(planned("Qwen3-32B", method="plain", prefill_chunk=32_768, kv_tokens=4096)) == 4096


def test_drift_in_free_memory_rarely_changes_the_programs(planned):
    frees = range(H100_POOL, H100_POOL - 400 * MIB, -50 * MIB)
    assert len({planned("Llama-3.1-8B", method="plain", free=free).capacity for free in frees}) <= 2


@pytest.mark.parametrize(("gigabytes", "self_draft"), [(38, "never"), (50, "never"), (70, "always")])
def test_autos_sparse_drafts_never_cost_the_context(planned, gigabytes, self_draft):
    plan = planned("Llama-3.1-8B", batch_size=32, free=gigabytes * 10**9)
    assert (plan.capacity.context, plan.streams_history) == (131_072, False)
    assert plan.settings.self_draft == self_draft


def test_the_copy_is_made_only_if_its_drafters_fit_too(planned):
    options = {"small": "Qwen3-0.6B", "self_draft": "always", "int4": "drafter", "kv_tokens": 2**17}
    options |= {"draft_window": 2048}
    roomy = planned("Qwen3-8B", **options)
    assert isinstance(roomy.decoder.drafter.drafters[0], TwoLevelDrafter)
    copy = draft_weight_bytes(TensorParallel(MODELS["Qwen3-8B"]), INT4)
    scores = 36 * DEFAULT_BATCH * 8 * 40_960 // 8 * 4  # The two-level drafter keeps running scores of its own.
    tight = planned(
        "Qwen3-8B", free=H100_POOL - int((roomy.budget.spare - copy - scores / 2) / 0.99), **options
    )
    assert copy < tight.budget.spare < copy + scores
    assert tight.preset.copy is None and tight.capacity == roomy.capacity


@pytest.mark.parametrize(
    ("variables", "gibibytes"),
    [
        ({}, 60),
        ({free_memory.PINNED_LIMIT: "100"}, 96),
        ({free_memory.PINNED_LIMIT: "900"}, 224),
        ({free_memory.PINNED_LIMIT: "1.5"}, 60),
        ({free_memory.PINNED_AT_ONCE: "True"}, 12),
    ],
)
def test_history_keeps_within_xlas_limit_on_pinned_memory(planned, monkeypatch, variables, gibibytes):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert planned("Llama-3.1-8B", method="plain", offload="always").budget.host == gibibytes * GIB


def test_a_request_past_that_limit_is_told_of_it(planned, monkeypatch):
    monkeypatch.setenv(free_memory.PINNED_LIMIT, "8")
    with pytest.raises(SpecjaxError, match=f"shorten it, or raise {free_memory.PINNED_LIMIT}"):
        planned("Llama-3.1-8B", method="plain", offload="always").require_room(100_000, 1)


def test_a_program_needs_its_temporaries_and_the_outputs_that_reuse_no_argument(monkeypatch):
    def program(temp, output, alias):
        sizes = SimpleNamespace(temp_size_in_bytes=temp, output_size_in_bytes=output, alias_size_in_bytes=alias)
        return SimpleNamespace(memory_analysis=lambda: sizes)

    programs = [program(50, 1000, 990), program(55, 0, 0), SimpleNamespace(memory_analysis=lambda: None)]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for free, expected in ((59, (60, 59)), (60, None)):
        monkeypatch.setattr(reserve, "free_bytes", lambda devices, free=free: free)
        assert reserve.shortfall(programs, 1) == expected


PAGE = 4 * 512  # bytes, of the tiny model


@pytest.mark.thorough
def test_programs_that_outgrow_the_reserve_shrink_the_pool(tiny_folder, monkeypatch, capsys):
    def engine():
        return Engine(tiny_folder(), method="plain", batch_size=2, **SMALL_PAGES)

    requests, answers = [ids([9, 3], max_tokens=60), ids([5], max_tokens=60)], iter([(16 * PAGE, 0), None])
    expected, shrunk = engine().generate(requests), engine()
    monkeypatch.setattr(setup, "SMALL_ARRAYS", 0)
    monkeypatch.setattr(engines, "shortfall", lambda *_: next(answers))
    assert [each.token_ids for each in shrunk.generate(requests)] == [each.token_ids for each in expected]
    assert shrunk.core.capacity.pages == shrunk.setup.plan.capacity.pages == 16
    assert "compiling again" in capsys.readouterr().err


@pytest.mark.parametrize(("short", "settings"), [(17, {}), (1, {"kv_tokens": 128})])
def test_neither_the_context_nor_the_users_own_size_shrinks(tiny_folder, monkeypatch, short, settings):
    monkeypatch.setattr(setup, "SMALL_ARRAYS", 0)
    own = Engine(tiny_folder(), method="plain", batch_size=2, **SMALL_PAGES, **settings).setup
    with pytest.raises(SpecjaxError, match=f"beside the KV.* set device_kv_bytes={(32 - short) * PAGE},"):
        own.shrunk(own.load(), short * PAGE, 0)
