"""Attention that reads history where it lies gives what staged reads give."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import Decoder, Params, SpecjaxError, StreamedKV
from specjax.diagnostics import zero_copy as trial
from specjax.engine.settings import Settings
from specjax.kv.history import History
from specjax.kv.readers import ZeroCopy
from specjax_kernels import Backend, Pool, Rows, Scoring
from specjax_kernels.gpu import GpuBackend
from specjax_kernels.tpu import TpuBackend
from tests.helpers import pad, prefill


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("backend", "kv_dtype", "devices"), [("auto", "auto", 2), ("gpu-interpreted", "int8", 1)]
)
def test_a_round_gives_the_staged_tokens_and_top_blocks(tiny_folder, backend, kv_dtype, devices):
    """A full restore is the staged read that weighs the blocks as one launch does."""
    folder, lengths = tiny_folder(max_position_embeddings=512), (330, 230, 30)
    prompts = pad([np.random.default_rng(0).integers(62, size=length) for length in lengths])
    options = {"kv_dtype": kv_dtype, "tensor_parallel": min(devices, jax.device_count())}
    ours, reference = (
        Params(specjax.load_model(folder, dtype="float32", backend=each, **options))
        for each in (backend, "reference")
    )
    staged = Decoder(specjax.TopTokenDrafter(64, 0.0), store=StreamedKV(128, 0, restore=True))
    state = prefill(staged, reference, *prompts, max_tokens=8)

    @jax.jit
    def verified(store, state):
        state = dataclasses.replace(state, kv=dataclasses.replace(state.kv, store=store))
        drafts = specjax.Proposal(jnp.ones((3, 4), int), jnp.full(3, 4))
        return specjax.verify(dataclasses.replace(staged, store=store), ours, state, drafts)

    (expected, usual), (found, info) = (
        verified(store, state) for store in (staged.store, StreamedKV(128, 0, zero_copy=True))
    )
    np.testing.assert_array_equal(info.tokens, usual.tokens)
    np.testing.assert_allclose(found.drafter, expected.drafter, atol=1e-5)
    assert (found.kv.top.ids == expected.kv.top.ids).all() and (found.kv.top.ids != state.kv.top.ids).any()
    pinned = np.asarray(state.page_tables.target.pages)[:2, 0]
    for each, other in zip(jax.tree.leaves(found.kv.pools), jax.tree.leaves(expected.kv.pools), strict=True):
        np.testing.assert_array_equal(np.asarray(each)[pinned], np.asarray(other)[pinned])
    # Four of each half chunk's eight blocks are on offer, and cross again.
    np.testing.assert_array_equal(info.host_bytes_read, 1.5 * usual.host_bytes_read)
    assert (info.host_bytes_read > 0).tolist() == [True, True, False]


def shapes(width, dtype, values):
    """Returns Qwen3-8B's history, of so many values, and one row."""
    half, per_row = (8, 8, 128, 256), jax.ShapeDtypeStruct((1,), jnp.int32)
    shape = values // math.prod(half), *half
    scales = jax.ShapeDtypeStruct((*shape[:-1], 2), jnp.float32) if dtype == "int8" else None
    rows = Rows(jax.ShapeDtypeStruct((1, 256), jnp.int32), per_row, per_row, per_row, width)
    return History(Pool(jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)), scales), 1), rows


def test_a_pass_stays_staged_if_a_key_would_cross_twice_or_an_offset_wrap():
    def suits(width=8, dtype="bfloat16", values=2**30, scoring=None, backend=None):
        history, rows = shapes(width, dtype, values)
        return ZeroCopy(backend or GpuBackend(), history, None, rows).suits(32, scoring, width)

    assert suits(32) and not suits(33) and not suits(17, backend=GpuBackend(roomy=False))
    assert suits(32, scoring=Scoring(jnp.sum, 8)) and not suits(32, scoring=Scoring(jnp.sum, 1))
    assert [suits(dtype="int8", values=gib << 30) for gib in (2, 3, 4, 5)] == [True, False, False, True]
    assert suits(values=3 << 30) and not suits(values=2**40) and not suits(backend=TpuBackend())


def test_the_kernel_refuses_a_pool_in_which_its_offsets_would_wrap():
    history, rows = shapes(1, "int8", 3 << 30)
    q = jax.ShapeDtypeStruct((1, 32, 128), jnp.float32)
    with pytest.raises(ValueError, match="cannot address 3,221,225,472 values of int8"):
        jax.eval_shape(lambda q, history, rows: GpuBackend().attend(q, history.pool, rows), q, history, rows)


def test_a_full_restore_is_no_zero_copy():
    for make in (
        lambda: StreamedKV(restore=True, zero_copy=True),
        lambda: Settings(full_restore=True, zero_copy="always"),
    ):
        with pytest.raises(SpecjaxError, match="choose one"):
            make()


def test_the_trial_wants_right_results_and_no_less_speed():
    assert trial.Outcome(1e-3, 50.0, 50.0).fault is None
    assert trial.Outcome(1e-3, 49.0, 50.0).fault == "slower, at 49.0 GB/s against 50.0 staged"
    assert all("wrong" in trial.Outcome(error, 60.0, 50.0).fault for error in (0.1, math.nan))


@pytest.mark.thorough
def test_the_trial_notices_a_read_of_the_wrong_layer(monkeypatch):
    assert trial.compare(Backend(), 512, 256, 2).error < trial.TOLERANCE / 4

    def read(kind, backend, history, *rest, real=trial.read):
        if kind is ZeroCopy:
            stale = jax.tree.map(lambda leaf: np.concatenate([np.asarray(leaf)[:4]] * history.layers), history)
            history = jax.device_put(stale, history.halves.pages.sharding)
        return real(kind, backend, history, *rest)

    monkeypatch.setattr(trial, "read", read)
    assert trial.compare(Backend(), 512, 256, 2).error > 10 * trial.TOLERANCE
