"""Whole generations through the accelerator kernels: natively where there is a device, else interpreted."""

import jax
import pytest

from specjax import Engine, Request, SpecjaxError
from specjax_kernels import select_backend, selection
from tests.expected import SMOLLM2
from tests.helpers import SMALL, counts, sparse_requests, sparse_settings

PLATFORM = jax.default_backend()
BACKENDS = ["gpu-interpreted", "tpu-interpreted"] if PLATFORM == "cpu" else [PLATFORM]
SETTINGS = {"dtype": "float32", "page_size": 16, "prefill_chunk": 16}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_tiny_model_gives_the_references_tokens(tiny_folder, backend):
    target, small = tiny_folder(head_dim=64), tiny_folder(head_dim=64, num_hidden_layers=1)
    requests = [Request(prompt_token_ids=list(range(3, length)), max_tokens=8) for length in (5, 33)]
    ours, reference = (
        Engine(target, draft_model=small, draft_length=2, backend=name, batch_size=2, **SETTINGS).generate(
            requests
        )
        for name in (backend, "reference")
    )
    assert [(each.token_ids, each.stats.accepted) for each in ours] == [
        (each.token_ids, each.stats.accepted) for each in reference
    ]
    assert 0 < sum(each.stats.accepted for each in ours) < sum(each.stats.drafted for each in ours)
    assert ours[0].stats.backend == backend


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_rounded_copy_drafts_as_on_the_reference(tiny_folder, backend):
    folder, request = tiny_folder(head_dim=64), Request(prompt_token_ids=range(3, 12), max_tokens=8)
    ours, reference = (
        counts(Engine(folder, method="self", draft_length=2, backend=name, **SETTINGS).generate([request]))
        for name in (backend, "reference")
    )
    assert ours == reference and ours[0][1] > 0


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", ["sparsespec-l", "aspire", "dustin"])
def test_sparse_methods_read_what_they_read_on_the_reference(tiny_folder, tmp_path, backend, method):
    folder, requests = tiny_folder(head_dim=64, max_position_embeddings=96), sparse_requests(4)
    settings = (
        SETTINGS | sparse_settings(tmp_path) | {"method": method, "draft_model": folder, "prefill_chunk": 80}
    )
    ours, reference = (
        counts(Engine(folder, backend=name, **settings).generate(requests)) for name in (backend, "reference")
    )
    assert ours == reference


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", ["hspec", "memory"])  # DFlash reads its pages as H-Spec does.
def test_trained_drafters_draft_as_on_the_reference(tiny_folder, tiny_drafter, backend, method):
    """Sampled tokens depend on every draft's distribution."""
    folder, request = (
        tiny_folder(head_dim=64),
        Request(prompt_token_ids=range(29), max_tokens=8, temperature=3.0, seed=1),
    )
    settings = SETTINGS | {
        "drafter": tiny_drafter(method, {"head_dim": 64}, window=20),
        "draft_length": 3,
        "prefill_chunk": 32,
    }
    ours, reference = (
        counts(Engine(folder, draft_model=folder, backend=name, **settings).generate([request]))
        for name in (backend, "reference")
    )
    assert ours == reference and ours[0][1] > 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_streamed_history_gives_the_references_tokens(tiny_folder, backend):
    folder, request = tiny_folder(head_dim=64), Request(prompt_token_ids=list(range(50)), max_tokens=8)
    streamed = {"offload": "always", "offload_chunk": 32}
    engine = Engine(folder, method="plain", backend=backend, **streamed, zero_copy="never", **SETTINGS)
    if backend == "tpu-interpreted":
        with pytest.raises(SpecjaxError, match="interpreter cannot run with host memory"):
            engine.warm_up()
        return
    ours, reference = (
        engine.generate(request),
        Engine(folder, method="plain", backend="reference", **SETTINGS).generate(request),
    )
    assert ours.token_ids == reference.token_ids
    assert ours.stats.host_bytes_read > 0
    if backend.startswith("gpu"):
        in_place = Engine(folder, method="plain", backend=backend, **streamed, zero_copy="always", **SETTINGS)
        assert in_place.setup.plan.decoder.store.zero_copy and not engine.setup.plan.decoder.store.zero_copy
        found = in_place.generate(request)
        assert (found.token_ids, found.stats.host_bytes_read) == (ours.token_ids, ours.stats.host_bytes_read)


@pytest.mark.real
@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_smollm2_gives_transformers_tokens(backend):
    chat = SMOLLM2[SMALL].chats["story"]
    engine = Engine(SMALL, method="ngram", backend=backend, dtype="float32", max_context=128)
    assert engine.generate(Request(messages=chat.messages, max_tokens=6)).token_ids == chat.greedy_ids[:6]


@pytest.mark.skipif(PLATFORM != "cpu", reason="needs a machine with no accelerator")
@pytest.mark.parametrize(
    ("backend", "cause"), [("gpu", "running on a cpu"), ("tpu-interpreted", "head size 16")]
)
def test_a_forced_backend_that_cannot_run_is_refused(tiny_folder, backend, cause):
    with pytest.raises(SpecjaxError, match=cause):
        Engine(tiny_folder(), backend=backend).warm_up()


def test_auto_falls_back_aloud_on_a_head_size_that_the_kernels_lack(monkeypatch, caplog):
    monkeypatch.setitem(selection.BACKENDS, PLATFORM, selection.BACKENDS["gpu-interpreted"])
    assert select_backend.__wrapped__("auto", (64, 128)).name == "gpu-interpreted"
    assert select_backend.__wrapped__("auto", (64, 96)).name == "reference"
    assert ["head size 96" in message for message in caplog.messages] == [True]
