"""Real weights, against what Transformers gave."""

import argparse
import inspect

import jax
import numpy as np
import pytest

from specjax import Decoder, Engine, Params, Request, StreamedKV
from specjax.calibration.cache import SHIPPED
from specjax.calibration.results import read_calibration
from specjax.engine.settings import Settings
from specjax.engine.source import Source
from specjax_kernels import select_backend
from tests.expected import SMOLLM2
from tests.helpers import MEDIUM, SMALL, all_logits, next_logits, pad

pytestmark = pytest.mark.real
CHATS = list(SMOLLM2[MEDIUM].chats.values())
REQUESTS = [Request(messages=chat.messages, max_tokens=32) for chat in CHATS]


@pytest.fixture(scope="module")
def sources():
    return {name: Source(name) for name in (SMALL, MEDIUM)}


def engine(sources, method, **settings):
    return Engine(sources[MEDIUM], draft_model=sources[SMALL], method=method, max_context=512, **settings)


@pytest.mark.parametrize("name", [SMALL, MEDIUM])
def test_logits_match_transformers(sources, name):
    case, model = SMOLLM2[name], sources[name].load(Settings(dtype="float32"), select_backend())
    logits = np.asarray(all_logits(model, np.array([case.prompt_ids]))[0])
    np.testing.assert_allclose(np.take_along_axis(logits, case.top_ids, 1), case.top_logits, atol=1e-3)
    np.testing.assert_array_equal(logits.argmax(-1), case.top_ids[:, 0])


@pytest.mark.parametrize(
    ("method", "accepted"), [("plain", [0] * 4), ("ngram", [1, 1, 23, 3]), ("draft", [5, 21, 24, 22])]
)
def test_greedy_output_equals_transformers_alone_and_in_a_ragged_batch(sources, method, accepted):
    decoder = engine(sources, method, dtype="float32", batch_size=3, prefill_chunk=64, draft_length=4)
    decoder.core.prefill_first = True  # A token from a pass of prefill has no drafts.
    for completions in (decoder.generate(REQUESTS), [decoder.generate(request) for request in REQUESTS]):
        assert [each.token_ids for each in completions] == [chat.greedy_ids for chat in CHATS]
        assert [each.text for each in completions] == [chat.text for chat in CHATS]
        assert [each.stats.prompt_tokens for each in completions] == [len(chat.prompt_ids) for chat in CHATS]
        assert [each.stats.accepted for each in completions] == accepted


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU kernels round alike at every width")
def test_speculation_equals_plain_in_bfloat16(sources):
    plain = engine(sources, "plain").generate(REQUESTS, max_tokens=64)
    for method in ("ngram", "draft"):
        completions = engine(sources, method, batch_size=4).generate(REQUESTS, max_tokens=64)
        assert [each.token_ids for each in completions] == [each.token_ids for each in plain]
        assert sum(each.stats.accepted for each in completions) > 20


def test_a_stop_string_early_in_a_long_accepted_run_is_found(sources):
    twins = Engine(sources[SMALL], draft_model=sources[SMALL], draft_length=8, max_context=512)
    prompt = Request(" ".join(["red green blue black white pink"] * 5), raw=True, max_tokens=20)
    for stop, text in [(" blue", " red green"), ("een bl", " red gr")]:
        updates = list(twins.stream(prompt, stop=stop))
        completion = updates[-1].completion
        assert "".join(update.text for update in updates) == completion.text == text
        assert (len(completion.token_ids), completion.finish_reason) == (3, "stop")
        assert (completion.stats.rounds, completion.stats.drafted, completion.stats.accepted) == (1, 8, 1)


def test_the_shipped_calibrations_are_found(sources):
    small, medium = (sources[name].checkpoint.fingerprint() for name in (SMALL, MEDIUM))
    assert read_calibration(SHIPPED / f"refresh_layer-{small}.json").refresh_layer == 21
    pair = read_calibration(SHIPPED / f"retrieval-{medium}-{small}.json")
    assert (pair.target, pair.draft, len(pair.retrieval.draft_heads)) == (medium, small, 12)


@pytest.mark.thorough
def test_streamed_history_gives_the_bits_of_resident_kv_in_bfloat16(sources):
    params = Params(sources[SMALL].load(Settings(dtype="bfloat16"), select_backend("cpu")))
    prompts = pad([sources[SMALL].tokenizer.encode(inspect.getsource(argparse))[:700]])
    resident, streamed = (
        next_logits(each, params, *prompts) for each in (Decoder(), Decoder(store=StreamedKV(128, 8)))
    )
    np.testing.assert_array_equal(streamed, resident)


@pytest.mark.slow
def test_streamed_history_gives_plains_tokens_at_4k(sources):
    text = sources[MEDIUM].tokenizer.encode(inspect.getsource(argparse))
    requests = [Request(prompt_token_ids=text[:length], max_tokens=64) for length in (4140, 1070, 40)]
    settings = {"draft_model": sources[SMALL], "dtype": "float32", "batch_size": 2}
    plain = Engine(sources[MEDIUM], method="plain", **settings).generate(requests)
    settings |= {"method": "specstream", "offload": "always", "offload_chunk": 256, "prefill_chunk": 256}
    for overlap in ("never", "always"):
        completions = Engine(sources[MEDIUM], overlap=overlap, **settings).generate(requests)
        assert [each.token_ids for each in completions] == [each.token_ids for each in plain]
        stats = completions[0].stats
        assert 0 < stats.accepted < stats.drafted
        assert 15 < stats.host_bytes_read / stats.rounds / (256 * 32 * 5 * 128 * 4) < 16  # chunks a round
