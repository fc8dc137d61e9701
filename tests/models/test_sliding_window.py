"""Mistral's sliding window: the layers that have it, the pages that it frees and the methods it rules out."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Decoder, Engine, Params, SpecjaxError
from specjax.engine.core_request import CoreRequest
from specjax.engine.prefixes import Prefixes
from specjax.engine.scheduler import Scheduler
from specjax.engine.setup import Setup
from specjax.kv.allocator import Allocator
from specjax.kv.capacity import Capacity
from specjax.kv.paged import PagedKV
from specjax.kv.tables import PageTable
from specjax.models.config import SlidingWindow, parse_config
from specjax.models.token_batch import TokenBatch
from specjax.models.transformer import unembed
from specjax_kernels import NO_PAGE
from specjax_train.blocks import BlockTask
from specjax_train.memory import MemoryTask
from specjax_train.recipes import DFlashRecipe, HSpecRecipe, MemoryRecipe
from tests.expected import LONG_TEXTS, TINY
from tests.helpers import SMALL_PAGES, all_free, ids, outputs, run, tokens
from tests.tiny import tiny_config, write_checkpoint

CASE, TEXTS = TINY["mistral"], LONG_TEXTS["mistral"]
MISTRAL, SMALL = CASE.checkpoint, CASE.checkpoint | {"num_hidden_layers": 1}
HELD = 20  # pages of 4, for the window of 11 and the longest round of 65, wherever they begin
ALTERNATING = ["sliding_attention", "full_attention"]
ON = {"use_sliding_window": True, "sliding_window": 16}


@pytest.mark.parametrize(
    ("family", "keys", "window"),
    [
        ("mistral", {"max_position_embeddings": 8192}, SlidingWindow(4096, (0, 1))),
        ("mistral", {"max_position_embeddings": 8192, "sliding_window": None}, None),
        ("mistral", {"sliding_window": 64}, None),
        ("mistral", {"sliding_window": 16, "layer_types": ALTERNATING}, SlidingWindow(16, (0,))),
        (
            "ministral",
            {"sliding_window": 16, "architectures": ["MistralForCausalLM"]},
            SlidingWindow(16, (0, 1)),
        ),
        ("phi3", {}, None),
        ("qwen3", {**ON, "max_window_layers": 1}, SlidingWindow(16, (1,))),
        ("qwen3_moe", ON, SlidingWindow(16, (0, 1))),
        ("smollm3", {**ON, "no_rope_layers": [1, 0]}, SlidingWindow(16, (1,))),
    ],
)
def test_each_family_says_which_layers_have_the_window(family, keys, window):
    assert parse_config(tiny_config(family, **keys)).window == window


@pytest.mark.parametrize(
    ("family", "keys", "named"),
    [
        ("mistral", {"sliding_window": [None, 16]}, "sliding_window"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mistral", {"sliding_window": None, "layer_types": ALTERNATING}, "null or off"),
        ("ministral", {"layer_types": ALTERNATING[:1]}, "a list of 2"),
        ("ministral", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("phi3", {"sliding_window": 16, "layer_types": ALTERNATING}, "layer_types"),
    ],
)
def test_a_window_that_is_not_understood_is_refused(family, keys, named):
    with pytest.raises(SpecjaxError, match=named):
        parse_config(tiny_config(family, **keys))


@pytest.mark.parametrize("shards", [1, 2])
def test_mistrals_own_copy_of_the_weights_is_not_read(tmp_path, shards):
    folder = write_checkpoint(tmp_path, **MISTRAL, shards=shards)
    (folder / "consolidated.safetensors").write_bytes(b"in another layout")
    assert specjax.load_model(folder).config.shared_window == 11


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_a_pass_reads_no_page_behind_the_window(tiny, backend):
    model, prompt = tiny(backend, **MISTRAL), jnp.array([CASE.prompt_ids])

    @jax.jit
    def last_logits(model):
        table, (zero, cut, rest) = jnp.arange(10)[None], jnp.array([[0], [34], [6]])
        first = TokenBatch.of(prompt[:, :34], zero, cut, cut)
        kv, _ = PagedKV.allocate(model, 10, 4).extend(model, PageTable.of(table), first)
        kv = jax.tree.map(lambda pages: pages.at[:6].set(jnp.nan), kv)  # Position 34 sees from 24 on.
        inputs = TokenBatch.of(prompt[:, 34:], cut, rest, cut)
        _, outputs = kv.extend(model, PageTable.of(table.at[:, :6].set(NO_PAGE)), inputs)
        return unembed(model, outputs.hidden, inputs.live)

    np.testing.assert_allclose(last_logits(model), CASE.logits[34:], atol=1e-4)


def requests(texts=TEXTS):
    return [ids(each["prompt_ids"], max_tokens=len(each["greedy_ids"])) for each in texts]


@pytest.fixture(scope="module")
def make(tiny_folder):
    def engine(method, **more):
        small = tiny_folder(**SMALL) if method in ("draft", "auto") else None
        return Engine(
            tiny_folder(**MISTRAL), draft_model=small, method=method, batch_size=3, **SMALL_PAGES | more
        )

    return engine


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("draft", {"draft_window": 0, "draft_length": 3}),
        ("self", {}),
        pytest.param("draft", {"draft_window": 64, "draft_length": 3}, marks=pytest.mark.thorough),
        pytest.param("auto", {}, marks=pytest.mark.thorough),
    ],
)
def test_long_texts_equal_transformers_in_a_windows_worth_of_pages(make, method, settings):
    engine = make(method, **settings)
    assert (engine.core.capacity.pages, engine.core.capacity.context) == (3 * HELD, 256)
    done = engine.generate(requests())
    assert tokens(done) == [each["greedy_ids"] for each in TEXTS]
    assert not any(each.stats.preemptions for each in done) and all_free(engine)
    if method != "auto":
        assert 0 < sum(each.stats.accepted for each in done) < sum(each.stats.drafted for each in done)


def test_a_pool_of_one_window_serves_shared_prefixes_and_preempted_requests(make):
    engine, expected = make("ngram", kv_tokens=4 * (HELD + 12)), [each["greedy_ids"] for each in TEXTS]
    assert engine.core.capacity.context == 256
    assert engine.generate(requests()[2]).token_ids == expected[2]
    done = engine.generate(requests([*TEXTS, TEXTS[1], TEXTS[1]]))
    assert tokens(done) == [*expected, expected[1], expected[1]] and all_free(engine)
    assert done[0].stats.cached_tokens > 0 < sum(each.stats.preemptions for each in done)
    assert 0 < sum(each.stats.accepted for each in done) < sum(each.stats.drafted for each in done)


def test_a_prompt_far_past_the_window_leaves_its_beginning_for_the_next(make):
    engine = make("ngram", kv_tokens=4 * (HELD + 12))
    first, second = (engine.generate(ids([5 * at % 59 for at in range(150)], max_tokens=9)) for _ in range(2))
    assert (second.token_ids, first.stats.cached_tokens) == (first.token_ids, 0)
    assert second.stats.cached_tokens > 0


def test_a_prompt_waits_for_a_page_if_those_that_it_frees_are_shared():
    decoder, capacity = Decoder(), Capacity(2, 64, page_size=4, widest=4, pages=6, window=8)
    scheduler = Scheduler(allocator := Allocator(decoder.store, capacity), Prefixes(decoder, capacity, []))
    first, second = CoreRequest([1] * 9, 12), CoreRequest([1] * 40, 64)
    scheduler.waiting |= dict.fromkeys([first, second])
    scheduler.admit().unread = 0
    scheduler.publish(first, [9, 0])
    assert scheduler.admit().unread == 32
    second.unread -= 8
    assert scheduler.make_room_for_prompts() and allocator.taken[0] == 6
    second.unread -= 4
    assert not scheduler.make_room_for_prompts()
    scheduler.release(first)
    assert scheduler.make_room_for_prompts() and allocator.taken[0] == 4
    assert (allocator.row_tables(1).target.pages[0, :8] != NO_PAGE).tolist() == [0, 0, 1, 1, 1, 1, 0, 0]
    assert allocator.row_tables(1).room == 24


def test_windows_on_some_layers_equal_transformers_and_free_nothing(tiny, tiny_folder):
    case = TINY["ministral"]
    result = run("draft", Params(tiny(**case.checkpoint), tiny(**SMALL)), [case.prompt_ids], 20)
    assert outputs(result) == [case.greedy_ids] and 0 < result.accepted[0] < result.drafted[0]
    assert Setup(tiny_folder(**case.checkpoint)).plan.capacity.window == 0


def test_auto_neither_streams_nor_drafts_sparsely(tiny_folder):
    long = {"max_position_embeddings": 2**17, "sliding_window": 16, "layer_types": ALTERNATING}
    roomy, tight = (
        Setup(tiny_folder(family="ministral", **long), kv_tokens=each).plan for each in (2**17, 2**14)
    )
    assert roomy.decoder.needs.full_attention is None
    assert not tight.streams_history and tight.capacity.context == 2**14


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": method} for method in ("window", "sparsespec-l", "aspire")),
        {"method": "ngram", "verifier": "dustin"},
        {"self_draft": "always"},
        {"offload": "auto"},
        {"prompt_cache": "prompts"},
    ],
    ids=str,
)
def test_an_engine_refuses_what_cannot_keep_to_the_window(tiny_folder, tmp_path, monkeypatch, settings):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SpecjaxError, match="sliding window"):
        Setup(tiny_folder(**MISTRAL), **settings)


def test_dustin_refuses_a_draft_model_with_a_window(tiny_folder):
    with pytest.raises(SpecjaxError, match="this one has a sliding window"):
        Setup(tiny_folder(), draft_model=tiny_folder(**SMALL), method="dustin")


@pytest.mark.parametrize(
    "decoder",
    [Decoder(specjax.WindowDrafter()), Decoder(specjax.HybridDrafter()), Decoder(store=specjax.StreamedKV())],
)
def test_generate_refuses_what_cannot_keep_to_the_window(tiny, decoder):
    with pytest.raises(SpecjaxError, match="sliding window, since"):
        run(decoder, Params(tiny(**MISTRAL)), [[1, 2]], 4)


def test_only_a_drafter_with_kv_of_its_own_can_be_trained():
    model = parse_config(tiny_config(**MISTRAL))
    assert BlockTask.of(DFlashRecipe(model="m"), model).config == (
        BlockTask.of(DFlashRecipe(model="m"), replace(model, window=None)).config
    )
    for task, recipe in [(BlockTask, HSpecRecipe(model="m")), (MemoryTask, MemoryRecipe(model="m"))]:
        with pytest.raises(SpecjaxError, match="sliding window"):
            task.of(recipe, model)
