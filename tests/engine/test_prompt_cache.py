"""Prompts that are kept on disk between runs."""

import dataclasses
import itertools
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import specjax
from specjax import Engine, SpecjaxError
from specjax.engine import runner
from specjax.engine.core_request import CoreRequest
from specjax.engine.prompt_cache import BlockKeys
from specjax.kv import disk
from specjax.models import digest
from specjax.models.quantize import with_draft_weights
from specjax.serving.access import Access
from specjax.serving.endpoint import Endpoint
from specjax.serving.protocol import cache_scope
from specjax_kernels import INT8
from tests.engine.test_prefixes import BOOK, CONFIG, SETTINGS, outcome
from tests.helpers import all_free, ids, sparse_settings

QUESTION = ids(BOOK, max_tokens=30)
STREAMED = {"offload": "always", "offload_chunk": 64, "offload_tail": 8}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("prompts")


@pytest.fixture(autouse=True)
def no_entries(root):
    for each in root.iterdir():
        shutil.rmtree(each)


@pytest.fixture(scope="module")
def make(tiny_folder, root):
    shared = SETTINGS | {"draft_model": tiny_folder(num_hidden_layers=1, **CONFIG)}
    shared |= {"prompt_cache": root, "prefix_cache": False}
    return lambda **more: Engine(tiny_folder(**CONFIG), **shared | more)


@pytest.fixture(scope="module")
def pair(make):
    return make(method="draft", draft_window=0, batch_size=3, kv_tokens=1024)


@pytest.fixture(scope="module")
def plain(make):
    return make(method="plain", page_size=128, batch_size=2)


def entries(root):
    return sorted(root.glob("*/*.kv"))


def cached(engine, *prompts, **options):
    return [engine.generate(ids(each, max_tokens=1, **options)).stats.cached_tokens for each in prompts]


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *each: calls.append(each) or original(*each))
    return calls


def test_a_second_run_prefills_only_the_end_and_drafts_alike(pair, root, monkeypatch, compilations):
    pair.warm_up()
    compilations.clear()
    cold = pair.generate(QUESTION)
    pair.core.sleep()
    written = [each.stat().st_ino for each in entries(root)]
    chunks, catch_ups = spy(monkeypatch, pair.core.runner, "prefill"), []
    monkeypatch.setattr(pair.core.prompt_cache, "_catch_up_program", lambda *each: catch_ups.append(each))
    warm = pair.generate(QUESTION)
    assert outcome(warm) == outcome(cold)
    assert 0 < cold.stats.accepted < cold.stats.drafted
    assert (cold.stats.cached_tokens, warm.stats.cached_tokens, len(chunks)) == (0, 512, 2)
    assert (catch_ups, compilations) == ([], [])
    assert len(written) == 4  # two blocks of each model
    assert written == [each.stat().st_ino for each in entries(root)]


def test_a_block_is_reused_only_after_the_same_tokens_in_the_same_scope(pair):
    cached(pair, BOOK)
    assert cached(pair, BOOK[:300], BOOK[:512], BOOK[:255], [*BOOK[:511], 61, 0]) == [256, 511, 0, 256]
    assert cached(pair, [61, *BOOK[1:]], BOOK[256:]) == [0, 0]
    assert cached(pair, BOOK, BOOK, cache_salt="mine") == [0, 512]


def test_a_draft_model_that_has_no_entries_reads_the_prompt_alone(pair, root, monkeypatch):
    cold = pair.generate(QUESTION)
    for each in sorted(entries(root), key=lambda each: each.stat().st_size)[:2]:
        each.unlink()
    pair.core.sleep()
    chunks = spy(monkeypatch, pair.core.runner, "prefill")
    warm = pair.generate(QUESTION)
    assert (outcome(warm), warm.stats.cached_tokens, len(chunks)) == (outcome(cold), 512, 2)
    assert len(entries(root)) == 4


def test_damaged_entries_are_computed_and_stored_again(pair, root):
    cold = pair.generate(QUESTION)
    whole = {each: each.read_bytes() for each in entries(root)}
    for each, data in whole.items():
        each.write_bytes(data[:-100] + bytes(100))
    again = pair.generate(QUESTION)
    assert (outcome(again), again.stats.cached_tokens) == (outcome(cold), 0)
    assert whole == {each: each.read_bytes() for each in entries(root)}


def test_new_weights_find_nothing_and_the_old_ones_find_theirs_again(pair):
    old = pair.core.params
    cached(pair, BOOK)
    layers = old.target.layers
    changed = replace(layers[0], mlp_norm=layers[0].mlp_norm.at[-1].add(1.0))
    pair.core.set_params(replace(old, target=replace(old.target, layers=(changed, *layers[1:]))))
    found = cached(pair, BOOK)
    pair.core.set_params(old)
    assert found + cached(pair, BOOK) == [0, 512]


def test_a_request_that_fails_leaves_no_entry(pair, root):
    old = pair.core.params
    pair.core.set_params(replace(old, target=replace(old.target, norm=old.target.norm * jnp.nan)))
    with pytest.raises(SpecjaxError, match="finite"):
        pair.generate(QUESTION)
    pair.core.set_params(old)
    assert entries(root) == []


def test_rows_decode_while_another_loads_and_it_may_be_preempted_there(pair, monkeypatch):
    monkeypatch.setattr(runner, "BURST_SECONDS", 0)
    cold, core = pair.generate(QUESTION), pair.core
    updates = pair.stream([ids(BOOK[:9], max_tokens=60, ignore_eos=True), QUESTION])
    next(updates)
    while len(core.running) < 2:
        pair.frontend.step()
    short, long = core.running
    before = len(short.output)
    for _ in range(2):
        pair.frontend.step()
    assert len(short.output) > before
    assert long.unread == len(BOOK)
    core.preempt(long)
    (warm,) = (each.completion for each in updates if each.completion and each.index)
    assert (outcome(warm), all_free(pair)) == (outcome(cold), True)


def test_a_folder_that_cannot_be_written_loses_no_request(pair, root, monkeypatch):
    cold, folder = pair.generate(QUESTION), pair.core.prompt_cache.folder
    shutil.rmtree(folder.path)
    monkeypatch.setattr(folder, "_failed_at", None)
    monkeypatch.setattr(disk, "LEAST_FREE_BYTES", 2**62)
    assert [outcome(pair.generate(QUESTION)) for _ in range(2)] == [outcome(cold)] * 2
    assert entries(root) == []


def test_everything_that_changes_the_kv_changes_the_keys(tiny, tiny_folder):
    model, request = tiny(), CoreRequest(BOOK, 700)
    rope = dataclasses.replace(model.config.rope, theta=5.0)
    others = [
        replace(model, parallel=replace(model.parallel, config=replace(model.config, rope=rope))),
        replace(model, kv_dtype=jnp.dtype("int8")),
        replace(model, dtype=jnp.dtype("bfloat16")),
        replace(model, backend=tiny("reference").backend.for_drafts()),
        replace(model, layers=with_draft_weights(model, INT8).draft_weights.layers),
    ]
    keys = [BlockKeys(each).of(request)[0] for each in (model, *others)]
    assert len(set(keys)) == len(keys)
    same = specjax.load_model(tiny_folder(), dtype="float32"), with_draft_weights(model, INT8)
    assert [BlockKeys(each).of(request)[0] for each in same] == [keys[0]] * 2


def test_dynamic_rope_keys_a_stretched_prompt_by_its_length(tiny):
    keys = BlockKeys(tiny(max_position_embeddings=64, rope_scaling={"rope_type": "dynamic", "factor": 16.0}))
    assert keys.of(CoreRequest(BOOK[:300], 700))[0] != keys.of(CoreRequest(BOOK[:301], 700))[0]


def test_loaded_weights_are_hashed_once(tiny, monkeypatch):
    first, hashed = digest.loaded_digest(tiny()), spy(monkeypatch, digest, "_hash_values")
    assert (digest.loaded_digest(replace(tiny())), hashed) == (first, [])
    assert digest.loaded_digest(jax.device_get(tiny())) == first
    assert len(hashed) == len(jax.tree.leaves(tiny()))


@pytest.mark.parametrize(("name", "cause"), [("", "path"), ("file/below", "is a file"), ("~no one/x", "home")])
def test_a_path_that_can_be_no_folder_is_refused(make, tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(SpecjaxError, match=f"prompt_cache .*{cause}"):
        make(prompt_cache=name)


def test_a_callers_scope_follows_its_key_and_not_the_keys_place():
    def scope(keys, own):
        return cache_scope({}, Access(Endpoint(), True, keys).caller({"authorization": f"Bearer {own}"}))

    assert scope(["a", "b"], "b") == scope(["b"], "b") != scope(["a", "b"], "a")


def test_several_hosts_are_refused(make, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(SpecjaxError, match="one host"):
        make().warm_up()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("method", "more", "from_plain"),
    [
        ("aspire", {"page_size": 16}, 512),
        ("dustin", {}, 512),
        ("specstream", STREAMED | {"draft_window": 96}, 512),
        ("sparsespec-l", STREAMED, 512),
        ("hspec", STREAMED | {"draft_window": 96}, 512),
        ("memory", {}, 512),
        ("dflash", {}, 0),
        ("eagle3", {}, 0),
    ],
)
def test_every_method_shares_entries_with_plain(
    make, plain, root, tiny_drafter, tmp_path, method, more, from_plain
):
    if method in ("hspec", "dflash", "eagle3", "memory"):
        trained_on = CONFIG | ({"num_hidden_layers": 1} if method == "memory" else {})
        more = more | {"drafter": tiny_drafter(method, trained_on)}
    engine = make(method=method, **sparse_settings(tmp_path) | more)
    cold = engine.generate(QUESTION)
    engine.core.sleep()
    warm, plain_warm = engine.generate(QUESTION), plain.generate(QUESTION)
    shutil.rmtree(plain.core.prompt_cache.folder.path)
    plain_cold = plain.generate(QUESTION)
    engine.core.sleep()
    after_plain = engine.generate(QUESTION)
    assert outcome(cold) == outcome(warm) == outcome(after_plain)
    assert plain_cold.token_ids == plain_warm.token_ids
    runs = cold, warm, plain_warm, plain_cold, after_plain
    assert [each.stats.cached_tokens for each in runs] == [0, 512, 512, 0, from_plain]
    assert (warm.stats.host_bytes_read > 0) == ("offload" in more)


@pytest.mark.thorough
def test_the_folder_goes_on_from_shared_pages_and_keeps_what_they_hold(make, pair, root):
    engine = make(method="draft", draft_window=0, batch_size=3, kv_tokens=1024, prefix_cache=True)
    cold = pair.generate(QUESTION)
    cached(engine, BOOK[:101])
    warm = engine.generate(QUESTION)
    shutil.rmtree(engine.core.prompt_cache.folder.path)
    assert (warm.stats.cached_tokens, cached(engine, BOOK)) == (512, [596])
    again = pair.generate(QUESTION)
    assert (outcome(warm), outcome(again), again.stats.cached_tokens) == (outcome(cold), outcome(cold), 512)


@pytest.mark.thorough
def test_a_lazy_draft_model_stores_what_it_reads_while_decoding(make, pair, root):
    lazy = specjax.Decoder(specjax.ModelDrafter(lazy=True), specjax.FixedLength(3))
    make(decoder=lazy, draft_length=None).generate(QUESTION)
    stored = {each: each.read_bytes() for each in entries(root)}
    shutil.rmtree(pair.core.prompt_cache.folder.path, ignore_errors=True)
    pair.generate(QUESTION)
    assert stored == {each: each.read_bytes() for each in entries(root)}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "more", [{"tensor_parallel": 2, **STREAMED}, {"dtype": "bfloat16", "kv_dtype": "int8", "page_size": 24}]
)
def test_blocks_survive_other_layouts(make, more):
    engine = make(method="plain", batch_size=16, **more)
    cold = engine.generate(QUESTION)
    engine.core.sleep()
    warm = engine.generate(QUESTION)
    assert (warm.token_ids, warm.stats.cached_tokens) == (cold.token_ids, 512)
    copier, state = engine.core.prompt_cache._copiers["target"], engine.core.runner.state
    for program in (copier.read_program, copier.write_program):  # Neither copies a pool.
        assert program.memory_analysis().temp_size_in_bytes < state.kv.pools[0].pages.nbytes / 4


@pytest.mark.thorough
def test_the_commands_share_a_folder(cli, tiny_folder, root, tmp_path):
    text = "".join(itertools.islice(itertools.cycle("the quick brown fox "), 300))
    common = "--model", tiny_folder(**CONFIG), "--prompt-cache", root, "--method", "plain", "--max-tokens", 4
    (first,) = cli("generate", text, *common, "--json").rows
    (tmp_path / "rows.jsonl").write_text(f'{{"prompt": "{text}"}}\n')
    bench = cli("bench", "--input", tmp_path / "rows.jsonl", "--repeats", 1, *common, "--json")
    assert (first["stats"]["cached_tokens"], bench.rows[0]["cached_tokens"]) == (0, 256)
    shutil.rmtree(next(root.iterdir()))
    twice = "--method", "plain ngram_min=3"
    rows = cli("bench", "--input", tmp_path / "rows.jsonl", "--repeats", 1, *common, *twice, "--json").rows
    assert [(row["cached_tokens"], row["total_speedup"]) for row in rows] == [(0, 1.0), (256, None)]
