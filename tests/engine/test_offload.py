"""Admission against a KV budget, with history in host memory."""

import itertools
from dataclasses import replace

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripts.common.random_models import BFLOAT16, MODELS
from specjax import Engine, EntropyLength, Params, SpecjaxError, StreamedKV, StreamedLength
from specjax.calibration.results import Calibration, write_calibration
from specjax.core.costs import Costs
from specjax.engine.plan import make_plan
from specjax.engine.presets import PRESETS
from specjax.engine.repeatability import drafts_vary
from specjax.engine.settings import Settings
from specjax.engine.sizing import MemoryBudget
from specjax.kv.capacity import OnDevice
from specjax.kv.sizes import bytes_per_token
from specjax.models.parallel import TensorParallel
from specjax.schedules.measured import LengthTuner
from tests.helpers import REPETITIVE, all_free, ids, outputs, run, tokens, traffic

TOKEN_BYTES = 512  # the tiny target's; its one-layer drafter takes half as much
SMALL_RINGS = {"dtype": "float32", "page_size": 2, "prefill_chunk": 6, "offload_chunk": 4, "offload_tail": 2}


@pytest.fixture(scope="module")
def plain(tiny_folder):
    return Engine(tiny_folder(), method="plain", dtype="float32", page_size=4, prefill_chunk=8)


@pytest.fixture(scope="module")
def tight(tiny_folder):
    """The device holds 40 tokens, and the host 24."""
    budgets = {"device_kv_bytes": 40 * TOKEN_BYTES, "host_kv_bytes": 24 * TOKEN_BYTES}
    folder = tiny_folder(max_position_embeddings=128)
    return Engine(folder, method="ngram", offload="auto", batch_size=2, **budgets, **SMALL_RINGS)


@pytest.fixture(scope="module")
def specstream(tiny_folder):
    small, always = tiny_folder(num_hidden_layers=1), {"offload": "always", "overlap": "always"}
    return Engine(tiny_folder(), draft_model=small, method="specstream", batch_size=3, **always, **SMALL_RINGS)


def test_specstream_gives_plains_tokens_at_every_width_and_frees_all(plain, specstream, compilations):
    specstream.warm_up()
    requests = traffic(30, seed=0)
    expected = tokens(plain.generate(requests))
    compilations.clear()
    completions = specstream.generate(requests)
    assert tokens(completions) == expected
    stats = [each.stats for each in completions]
    assert 0 < sum(each.accepted for each in stats) < sum(each.drafted for each in stats)
    assert 0 < sum(each.host_bytes_read for each in stats) < sum(each.kv_bytes_read for each in stats)
    assert all_free(specstream)
    assert not compilations


def test_a_seeded_request_repeats_whatever_width_it_gets(specstream, monkeypatch):
    seeded, results = ids([1, 2, 3], temperature=1.0, seed=42, max_tokens=40), []
    specstream.warm_up()
    for width in (1, 7):
        monkeypatch.setattr(LengthTuner, "_choose", lambda *_, width=width: width)
        own, other = specstream.generate([seeded, ids([4], max_tokens=60)])
        assert width - 1 < other.stats.drafted / other.stats.rounds <= width
        results.append(own.token_ids)
    assert results[0] == results[1]


@pytest.mark.parametrize(("method", "varies"), [("sparsespec-l", True), ("window", False)])
def test_seeded_requests_are_coupled_where_streaming_changes_the_drafts(tiny, method, varies):
    resident = PRESETS[method].build(Settings(draft_length=3), Calibration())
    assert not drafts_vary(resident, Params(tiny()))
    assert drafts_vary(replace(resident, store=StreamedKV()), Params(tiny())) == varies


def test_history_stays_resident_while_it_fits_and_a_larger_prompt_spills(plain, tight):
    requests = [ids((REPETITIVE * 5)[:length], max_tokens=8) for length in (32, 50)]
    fitting, larger = (tight.generate(request) for request in requests)
    assert tokens([fitting, larger]) == tokens(plain.generate(requests))
    assert fitting.stats.host_bytes_read == 0 < larger.stats.host_bytes_read


def test_requests_stream_rather_than_queue(plain, tight, monkeypatch):
    monkeypatch.setattr(tight.core, "prefill_first", True)  # Or the first could end within one burst.
    requests = [ids(REPETITIVE, max_tokens=16), ids(REPETITIVE[1:], max_tokens=13)]
    completions = tight.generate(requests)
    assert tokens(completions) == tokens(plain.generate(requests))
    assert completions[0].stats.host_bytes_read == 0 < completions[1].stats.host_bytes_read
    assert tight.generate(requests[1]).stats.host_bytes_read == 0


def test_too_little_host_memory_refuses_one_request_and_the_running_ones_go_on(plain, tight):
    request = ids(REPETITIVE, max_tokens=40)
    running = tight.stream(request)
    next(running)
    with pytest.raises(SpecjaxError, match=r"not enough host memory .* 100 tokens.* raise host_kv_bytes"):
        tight.generate(ids([1] * 90, max_tokens=10))
    assert list(running)[-1].completion.token_ids == plain.generate(request).token_ids
    assert all_free(tight)


def test_a_request_that_streams_for_the_sake_of_longer_ones_is_told_so():
    plan = make_plan(PRESETS["specstream"], Settings(**SMALL_RINGS), MemoryBudget(150, 1000, 2, 1), 100)
    assert (plan.capacity.pages, plan.capacity.drafter_pages) == (12, 50)
    assert [bool(plan.advice(limit)) for limit in (24, 25, 50, 51)] == [False, True, True, False]


def test_a_budget_that_cuts_a_request_short_leaves_its_dynamic_rope_alone(tiny, tiny_folder):
    scaled = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    engine = Engine(tiny_folder(**scaled), method="plain", dtype="float32", page_size=4, kv_tokens=80)
    (whole,) = outputs(run("plain", Params(tiny(**scaled)), [list(range(40))], 200))
    assert engine.generate(ids(list(range(40)), max_tokens=200)).token_ids == whole[:40]


def test_no_program_copies_the_history(tiny_folder):
    folder = tiny_folder(max_position_embeddings=32768)
    engine = Engine(
        folder, method="plain", offload="always", offload_chunk=256, offload_tail=4096, prefill_chunk=4
    )
    engine.warm_up()
    runner = engine.core.runner
    for program in (runner.burst_program, runner.prefill_program, runner.admit_program):
        assert program.memory_analysis().temp_size_in_bytes < runner.state.kv.pools[0].pages.nbytes


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_a_split_model_streams_its_own_shares(tiny_folder, plain):
    engine = Engine(tiny_folder(), method="plain", offload="always", tensor_parallel=2, **SMALL_RINGS)
    request = ids(list(range(30)), max_tokens=3)
    completion = engine.generate(request)
    assert completion.token_ids == plain.generate(request).token_ids
    assert completion.stats.host_bytes_read == (28 + 28) * TOKEN_BYTES


@pytest.mark.thorough
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_a_split_model_drafts_from_the_device(tiny_folder, tmp_path):
    """The history grows from 32 tokens to 64, and 48 of them fit the pinned pages."""
    folder, request = (
        tiny_folder(max_position_embeddings=128),
        ids([7 * at % 61 for at in range(90)], max_tokens=36),
    )
    write_calibration(
        tmp_path / "costs.json", Calibration(costs=Costs(per_pass=1.0, per_token=0.0, per_key=1.0))
    )
    settings = {"dtype": "float32", "page_size": 8, "offload_chunk": 32, "offload_tail": 2, "kv_budget": 48}
    settings |= {"offload": "always", "tensor_parallel": 2, "calibration": tmp_path / "costs.json"}
    engine = Engine(folder, method="sparsespec-l", **settings)
    first, again = (engine.generate(request) for _ in range(2))
    assert first.token_ids == Engine(folder, method="plain", dtype="float32").generate(request).token_ids
    assert engine.core.decoder.max_drafts == 32
    counts = [
        (each.rounds, each.drafted, each.accepted, each.host_bytes_read // TOKEN_BYTES)
        for each in (first.stats, again.stats)
    ]
    assert counts == [(27, 26, 8, 1184)] * 2  # The second request finds the first one's blocks in its pages.


def test_the_plan_holds_what_the_drafter_reads_and_shortens_the_context_to_fit():
    def planned(tokens, **settings):
        budget = MemoryBudget(tokens, 2**30, 1, on_device=OnDevice(top=256, top_share=0.1, block=8))
        return make_plan(PRESETS["sparsespec-l"], Settings(offload="auto", **settings), budget, 64000)

    roomy, tight, resident = planned(10000), planned(6272, offload_chunk=2048), planned(64000)
    assert roomy.allocator().reservations(64000)[0] == (50 + 24, 30, 512, 50)
    assert (tight.capacity.context, tight.capacity.pages) == (32000, 25 + 24)
    assert [type(each.decoder.schedule) for each in (roomy, resident)] == [StreamedLength, EntropyLength]


def admitted(method, offload, device_bytes, limit=32768):
    names = ["Qwen3-32B", "Qwen3-0.6B"][: 1 + PRESETS[method].needs.draft_model]
    budget = MemoryBudget(
        device_bytes, 2**42, *(bytes_per_token(TensorParallel(MODELS[name]), BFLOAT16) for name in names)
    )
    plan = make_plan(PRESETS[method], Settings(batch_size=256, offload=offload), budget, limit)
    held = plan.capacity.pages * budget.target_token + plan.capacity.drafter_pages * budget.drafter_token
    assert held * plan.capacity.page_size <= device_bytes
    allocator = plan.allocator()
    return next(row for row in itertools.count() if not allocator.take(row, limit, [limit] * (255 - row)))


@pytest.mark.parametrize(
    ("method", "gigabytes", "resident", "streamed"),
    [("specstream", 50, 4, 10), ("specstream", 75, 6, 16), ("ngram", 50, 5, 62), ("ngram", 69, 8, 85)],
)
def test_one_budget_admits_many_more_long_requests(method, gigabytes, resident, streamed):
    assert [admitted(method, each, gigabytes * 10**9) for each in ("never", "auto")] == [resident, streamed]


@given(
    device=st.integers(12, 600),
    host=st.integers(0, 600),
    drafter=st.sampled_from([0, 1, 3]),
    offload=st.sampled_from(["auto", "always", "never"]),
    limits=st.lists(st.integers(2, 100), min_size=1, max_size=4),
)
def test_what_is_not_refused_is_admitted_alone_within_the_budget(device, host, drafter, offload, limits):
    settings = Settings(batch_size=4, offload=offload, **SMALL_RINGS)
    plan = make_plan(PRESETS["ngram"], settings, MemoryBudget(device, host, 2, drafter), 100)
    capacity, allocator = plan.capacity, plan.allocator()
    assert (2 * capacity.pages + drafter * capacity.drafter_pages) * capacity.page_size <= device
    assert 2 * 4 * capacity.host_chunks <= host
    limit = min(limits[0], capacity.context)
    if allocator.take(0, limit, limits[1:]) is None:
        with pytest.raises(SpecjaxError, match="host memory"):
            plan.require_room(0, limit)
    else:
        plan.require_room(0, limit)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"offload": "yes"}, "choose from always, auto, never"),
        ({"offload": "always", "offload_chunk": 100}, "multiple of 256"),
        ({"device_kv_bytes": 10}, "holds no page"),
        ({"device_kv_bytes": 10**6, "kv_tokens": 64}, "only one"),
    ],
)
def test_a_bad_setting_names_its_cause(tiny_folder, settings, message):
    with pytest.raises(SpecjaxError, match=message):
        Engine(tiny_folder(), **settings).warm_up()
