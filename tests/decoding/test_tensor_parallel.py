"""A split model gives one device's results. The CPU platform stands in for eight devices."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import specjax
from specjax import Engine, Request
from specjax.models.parallel import REPLICATED, SHARDED, TensorParallel, make_mesh
from specjax.models.quantize import quantize_weight
from specjax.models.sizes import weight_bytes
from specjax.models.weights import Weights
from specjax_kernels import INT4, select_backend
from tests.helpers import all_logits, counts, outputs, run, sparse_requests, sparse_settings

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")]
AWKWARD = {
    "num_attention_heads": 15,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "hidden_size": 60,
    "vocab_size": 67,
}
ROWS = [
    {"prompt": "hello there", "max_tokens": 20},
    {"prompt": "a", "max_tokens": 9},
    {"prompt": "sampled", "max_tokens": 12, "temperature": 1.0, "seed": 5},
]


@pytest.mark.parametrize(
    ("devices", "config"),
    [
        (2, {"family": "qwen3", "tie_word_embeddings": True}),
        (8, {"family": "qwen2"}),  # Copies of each KV head, some with no query head.
        (2, AWKWARD | {"attention_bias": True, "mlp_bias": True}),  # Nothing divides evenly.
        (7, AWKWARD),  # Two copies of each KV head, and a device with none.
    ],
)
def test_logits_equal_one_devices(tiny, tiny_folder, devices, config):
    model = specjax.load_model(tiny_folder(**config), dtype="float32", tensor_parallel=devices)
    ids = np.arange(64).reshape(2, 32)
    np.testing.assert_allclose(all_logits(model, ids, 16), all_logits(tiny(**config), ids, 16), atol=1e-4)


def test_the_jitted_generate_gives_one_devices_tokens(tiny, tiny_folder):
    configs = ({}, {"num_hidden_layers": 1})
    parallel = [
        specjax.load_model(tiny_folder(**config), dtype="float32", tensor_parallel=4) for config in configs
    ]
    ours, solo = (
        run("draft", specjax.Params(*pair), [[9, 3]], 20) for pair in (parallel, [tiny(**c) for c in configs])
    )
    assert (outputs(ours), ours.accepted[0]) == (outputs(solo), solo.accepted[0])
    with pytest.raises(specjax.SpecjaxError, match="tensor_parallel"):
        run("draft", specjax.Params(parallel[0], tiny()), [[9, 3]], 20)


@pytest.mark.parametrize("backend", ["auto", "gpu-interpreted"])
def test_the_engine_gives_one_devices_tokens_with_a_drafter_of_fewer_heads(tiny_folder, backend):
    target, small = tiny_folder(num_key_value_heads=4), tiny_folder(num_hidden_layers=1)
    settings = {
        "draft_model": small,
        "method": "draft",
        "dtype": "float32",
        "batch_size": 2,
        "page_size": 16,
        "prefill_chunk": 8,
    }
    engines = Engine(target, tensor_parallel=4, backend=backend, **settings), Engine(target, **settings)
    ours, solo = (engine.generate([Request(**row) for row in ROWS]) for engine in engines)
    assert [(c.token_ids, c.stats.accepted) for c in ours] == [(c.token_ids, c.stats.accepted) for c in solo]
    assert sum(each.stats.accepted for each in ours) > 0
    for kv in (engines[0].core.runner.state.kv, engines[0].core.runner.state.drafter.kv):
        assert [shard.data.shape for shard in kv.pools[0].pages.addressable_shards] == [(8, 1, 16, 32)] * 4


@pytest.mark.parametrize("method", ["sparsespec-l", "aspire", "dustin"])
def test_sparse_methods_read_what_they_read_on_one_device(tiny_folder, tmp_path, method):
    folder = tiny_folder(max_position_embeddings=96)
    settings = sparse_settings(tmp_path) | {"method": method, "draft_model": folder, "dtype": "float32"}
    ours, solo = (
        Engine(folder, tensor_parallel=devices, **settings).generate(sparse_requests(20)) for devices in (2, 1)
    )
    assert counts(ours) == counts(solo)
    assert 0 < ours[0].stats.accepted < ours[0].stats.drafted


@pytest.mark.parametrize(
    ("method", "devices"),
    [("hspec", 7), ("dflash", 2), pytest.param("eagle3", 7, marks=pytest.mark.thorough), ("memory", 2)],
)
def test_trained_drafters_draft_as_on_one_device(tiny_folder, tiny_drafter, method, devices):
    folder, requests = tiny_folder(**AWKWARD), [Request(**ROWS[2] | {"temperature": 3.0, "max_tokens": 30})]
    settings = {
        "drafter": tiny_drafter(method, AWKWARD),
        "draft_model": folder,
        "dtype": "float32",
        "draft_length": 3,
    }
    (ours,), (solo,) = (
        Engine(folder, tensor_parallel=each, **settings).generate(requests) for each in (devices, 1)
    )
    assert (ours.token_ids, ours.stats.accepted) == (solo.token_ids, solo.stats.accepted)
    assert 0 < ours.stats.accepted < ours.stats.drafted


@pytest.mark.parametrize("name", ["gpu-interpreted", "tpu-interpreted"])
def test_each_device_rounds_and_multiplies_its_own_ragged_share(tiny, name):
    parallel, backend = TensorParallel(tiny().config, make_mesh(2)), select_backend(name)
    matrix = np.random.default_rng(0).integers(-7, 8, (2 * 37, 30)).astype(np.float32)
    matrix[:, 0] = -8  # Every scale is then 1.
    weight = quantize_weight(parallel, backend, INT4, matrix)
    product = parallel.per_device(
        lambda x, own: backend.matmul(x, own, np.ones(30, bool)).T, (REPLICATED, SHARDED), SHARDED
    )
    np.testing.assert_array_equal(jax.jit(product)(np.eye(30, dtype=np.float32), weight), matrix)


def test_weights_are_read_and_held_a_share_at_a_time(tiny_folder, monkeypatch):
    read, shares = Weights.read, []

    def recording(self, name, *slices):
        block = read(self, name, *slices)
        shares.append(block.size / read(self, name).size if block.ndim == 2 else 0)
        return block

    monkeypatch.setattr(Weights, "read", recording)
    # The CPU's kernels would pad such narrow shares, by an amount that depends on the processor.
    folder = tiny_folder(num_key_value_heads=4)
    model = specjax.load_model(folder, dtype="float32", tensor_parallel=4, backend="reference")
    assert max(shares) == 1 / 4
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(model))
    assert (
        held
        == weight_bytes(model.parallel, model.dtype)
        < 0.26 * weight_bytes(TensorParallel(model.config), model.dtype)
    )


def test_more_devices_than_there_are_is_refused():
    with pytest.raises(specjax.SpecjaxError, match="JAX sees 8"):
        make_mesh(9)


def test_two_processes_on_loopback_give_one_devices_tokens(tiny_folder, tmp_path):
    target, small = tiny_folder(), tiny_folder(num_hidden_layers=1)
    unseeded = {"prompt": "hosts must agree on its seed", "temperature": 1.0}
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, [*ROWS, unseeded])))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"-m specjax generate --input {tmp_path}/rows.jsonl --json --model {target} --draft-model {small}"
    command += " --dtype float32 --batch-size 2 --tensor-parallel 4"
    command += f" --set coordinator=127.0.0.1:{port} --set num_processes=2 --set process_id="
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    hosts = [
        subprocess.Popen(
            [sys.executable, *f"{command}{index}".split()], env=environment, stdout=subprocess.PIPE
        )
        for index in range(2)
    ]
    try:
        first, second = (host.communicate(timeout=180)[0] for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert ([host.returncode for host in hosts], second) == ([0, 0], b"")
    solo = Engine(target, method="plain", dtype="float32", batch_size=2).generate(
        [Request(**row) for row in ROWS]
    )
    assert [json.loads(line)["token_ids"] for line in first.splitlines()][:3] == [
        each.token_ids for each in solo
    ]
