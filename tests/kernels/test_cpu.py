"""What only the C++ kernels promise: how they are built, and results that do not depend on the batch."""

import dataclasses
import functools
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax_kernels import select_backend
from specjax_kernels.cpu import build
from specjax_kernels.host import thread_count
from tests.helpers import all_logits
from tests.kernels.oracle import Shape, make_problem

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU platform")


@pytest.mark.rounding
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_logits_are_the_same_bits_at_any_width_and_batch(tiny_folder, family):
    folder = tiny_folder(family=family, hidden_size=960, head_dim=64, max_position_embeddings=2048)
    model = specjax.load_model(folder, dtype="bfloat16")
    ids = np.random.default_rng(0).integers(0, 64, (3, 600))
    one_by_one = all_logits(model, ids[:1], chunk=1)
    for batch, chunk in [(1, 5), (3, 4), (3, 200)]:
        np.testing.assert_array_equal(all_logits(model, ids[:batch], chunk=chunk)[:1], one_by_one)


@pytest.mark.parametrize(("dtype", "window"), [("bfloat16", None), ("float32", 600), ("int8", 70)])
def test_a_querys_attention_is_the_same_bits_alone_in_a_chunk_and_packed(dtype, window):
    backend, shape = select_backend("cpu"), Shape(80, 2, 3, 64, page_size=16, context=1280, dtype=dtype)
    attend = jax.jit(functools.partial(backend.attend, window=window))
    problem = make_problem(shape, lengths=[1150, 3, 700], counts=[80, 1, 5], seed=0)
    q, pool, rows = problem.arguments(backend.pool_dtype(jnp.dtype(dtype)))
    together = jax.device_get(attend(q, pool, rows))

    packed = problem.pack(90)
    from_packed = attend(*packed.arguments(pool.pages.dtype))
    np.testing.assert_array_equal(from_packed.out, packed.flat(rows.unpack(together.out), 0))
    for query in range(80):
        end = problem.rows.starts[:1] + query + 1
        one = {"table": problem.rows.table[:1], "lengths": end, "starts": end - 1, "counts": np.int32([1])}
        alone = attend(problem.q[0, query : query + 1], pool, dataclasses.replace(rows, **one, width=1))
        np.testing.assert_array_equal(alone.out, together.out[query : query + 1])
        np.testing.assert_array_equal(alone.logsumexp, together.logsumexp[query : query + 1])


def test_the_kernels_run_under_vmap():
    backend = select_backend("cpu")
    q, pool, rows = make_problem(Shape(2, 1, 2, 16, 4, 8, "float32"), [7], [2], seed=0).arguments(jnp.float32)
    both = jax.vmap(lambda q: backend.attend(q, pool, rows).out)(jnp.stack([q, -q]))
    np.testing.assert_array_equal(both[1], backend.attend(-q, pool, rows).out)


def test_calls_from_many_threads_do_not_mix():
    backend = select_backend("cpu")
    weight, matmul = backend.pack(np.ones((4096, 64), np.float32)), jax.jit(backend.matmul)

    def all_right(value):
        x, live = np.full((1, 64), value, np.float32), np.ones(1, bool)
        return all((np.asarray(matmul(x, weight, live)) == 64 * value).all() for _ in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(all_right, range(8)))


def test_a_wrong_shape_is_refused_before_it_reaches_the_kernel():
    backend = select_backend("cpu")
    with pytest.raises(TypeError, match="depth of 8"):
        backend.matmul(jnp.ones((2, 4)), backend.pack(np.ones((16, 8), np.float32)), jnp.ones(2, bool))


def test_two_processes_starting_together_compile_once(tmp_path):
    compiler = tmp_path / "counting-compiler"
    compiler.write_text(f'#!/bin/sh\necho run >> {tmp_path}/runs\nexec {build.find_compiler()[0]} "$@" -O0\n')
    compiler.chmod(0o755)
    environment = os.environ | {"SPECJAX_CACHE": str(tmp_path), "CXX": str(compiler)}
    command = [sys.executable, "-c", "import specjax_kernels; specjax_kernels.select_backend('cpu')"]
    processes = [subprocess.Popen(command, env=environment) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert (tmp_path / "runs").read_text() == "run\n"
    assert len(list((tmp_path / "kernels").glob("*.so"))) == 1


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "no C++ compiler"), ("false", "failed")])
def test_without_a_working_compiler_auto_says_so_once(tmp_path, monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("SPECJAX_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(build, "register", build.register.__wrapped__)
    select_backend.cache_clear()
    try:
        with caplog.at_level(logging.WARNING):
            assert [select_backend("auto").name for _ in range(2)] == ["reference"] * 2
        assert [cause in message for message in caplog.messages] == [True]
        with pytest.raises(ValueError, match="cpu kernels are not available"):
            select_backend("cpu")
    finally:
        select_backend.cache_clear()


def test_the_thread_count_can_be_set(monkeypatch):
    monkeypatch.setenv("SPECJAX_THREADS", "3")
    assert thread_count() == 3
    monkeypatch.setenv("SPECJAX_THREADS", "all")
    with pytest.raises(ValueError, match="SPECJAX_THREADS"):
        thread_count()


@pytest.mark.thorough
def test_the_portable_form_multiplies_rounded_weights_too(tmp_path):
    compiler = tmp_path / "portable-compiler"
    compiler.write_text(
        f'#!/bin/sh\nexec {build.find_compiler()[0]} "$@" -O0 -U__AVX2__ -U__AVX512F__ -U__AVX512BW__\n'
    )
    compiler.chmod(0o755)
    environment = os.environ | {"SPECJAX_CACHE": str(tmp_path), "CXX": str(compiler)}
    tests = [Path(__file__).with_name("test_quantized.py"), "-k", "integer_dot and 6-200"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *tests], env=environment, capture_output=True, check=False
    )
    assert b"3 passed" in result.stdout
