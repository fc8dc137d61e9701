"""The interpreters take shapes and operations that the devices refuse. Lowering checks those with no device."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from specjax_kernels import INT4, INT8, Backend, Pool, Quantization, Rows, Scoring
from specjax_kernels.gpu import GpuBackend
from specjax_kernels.tpu import TpuBackend

on_each_chip = pytest.mark.parametrize(
    ("backend", "platform", "chip", "call"),
    [(GpuBackend(), "cuda", "NVIDIA H100", "triton"), (TpuBackend(), "tpu", "TPU v5 lite", "tpu_custom_call")],
    ids=["gpu", "tpu"],
)


def lowered(function, platform, chip, *arguments):
    device = AbstractDevice(device_kind=chip, num_cores=1, platform=platform)
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@on_each_chip
@pytest.mark.parametrize(
    ("dim", "sparse", "scoring"), [(128, False, Scoring(jnp.sum, 8)), (64, True, Scoring(jnp.max))]
)
def test_packed_int8_attention_with_a_window_and_scores_lowers(
    backend, platform, chip, call, dim, sparse, scoring
):
    def ints(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    def attend(q, pool, rows, selected):
        return backend.attend(q, pool, rows, selected=selected, window=1000, scores=scoring)

    q = jax.ShapeDtypeStruct((75, 6, dim), jnp.float32)
    pages, scales = (9, 2, 128, 2 * dim), (9, 2, 128, 2)
    pool = Pool(jax.ShapeDtypeStruct(pages, jnp.int8), jax.ShapeDtypeStruct(scales, jnp.float32))
    rows = Rows(ints(3, 40), ints(3), ints(3), ints(3), width=50, offsets=ints(3))
    assert call in lowered(attend, platform, chip, q, pool, rows, ints(3, 2, 300) if sparse else None)


@on_each_chip
def test_top_positions_lower_with_no_sort(backend, platform, chip, call):
    scores, per_row = jax.ShapeDtypeStruct((3, 5000), jnp.float32), jax.ShapeDtypeStruct((3,), jnp.int32)

    def sorts(backend):
        text = lowered(
            lambda *given: backend.top_positions(*given, 500), platform, chip, scores, *[per_row] * 2
        )
        return re.search(r"hlo\.(sort|top_?k)", text)

    assert sorts(Backend()) and not sorts(backend)


@on_each_chip
@pytest.mark.parametrize(
    ("kind", "rows", "columns", "depth"),
    [(INT4, 1, 960, 576), (INT8, 700, 37, 13), (Quantization(4, 96, zero_points=True), 40, 4096, 11008)],
)
def test_the_matmul_of_rounded_weights_lowers(backend, platform, chip, call, kind, rows, columns, depth):
    matrix = jax.ShapeDtypeStruct((columns, depth), jnp.bfloat16)
    weight = jax.eval_shape(lambda matrix: backend.quantize(matrix, kind), matrix)
    x, live = jax.ShapeDtypeStruct((rows, depth), jnp.float32), jax.ShapeDtypeStruct((rows,), bool)
    assert call in lowered(backend.matmul, platform, chip, x, weight, live)


def test_only_the_gpu_backends_folder_imports_pallas_triton():
    """JAX has deprecated it. The import linter cannot tell one part of JAX from another."""
    root, imports = Path(__file__).parents[2], re.compile(r"^\s*(from|import) .*triton", re.MULTILINE)
    sources = (path for each in ("specjax", "pallas_kernels", "train") for path in (root / each).rglob("*.py"))
    folders = {path.parent for path in sources if imports.search(path.read_text())}
    assert folders == {root / "pallas_kernels/specjax_kernels/gpu"}
