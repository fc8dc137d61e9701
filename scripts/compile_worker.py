"""Compiles one case. Run it through scripts/compile_check.py, which makes libtpu safe to load."""

import contextlib
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

if os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
    sys.exit("run scripts/compile_check.py instead")

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from scripts.compile_cases import BATCH, CASES, CONTEXT, Case
from scripts.shapes import MODELS, abstract_model, cut
from specjax.engine.runner import lower_program
from specjax.kv.paged import Capacity, bytes_per_token
from specjax.models.split import AXIS, OWN, SHARED, Split
from specjax.presets import PRESETS
from specjax.prompts import empty_state
from specjax.settings import Settings
from specjax.state import Params, State
from specjax_kernels import PAGE_SIZE, Backend
from specjax_kernels.gpu import GpuBackend
from specjax_kernels.tpu import TpuBackend

FEW_LAYERS = 2
MOST_TEMPORARY = 0.1  # of the whole model's KV pool
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 10**9,
    "memory_bandwidth": 3 * 10**12,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}


@contextlib.contextmanager
def imagined(topology: str) -> Iterator[tuple[Mesh, Backend]]:
    """Devices that can be compiled for but not run on."""
    chip, size = topology.split(":")
    if chip != "h100":
        devices: Any = topologies.get_topology_desc(f"{chip}:2x2" if size == "1" else topology, "tpu").devices
        yield (
            Mesh(np.array(devices[:1] if size == "1" else devices), (AXIS,)),
            TpuBackend(devices[0].num_cores),
        )
        return
    fields = " ".join(f"{key}: {value}" for key, value in H100.items())
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "NVIDIA H100"'
    config += " runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }"
    devices = topologies.get_topology_desc("gpu", "cuda", target_config=config, topology=f"1x1x{size}").devices
    card = AbstractDevice(device_kind="NVIDIA H100", num_cores=1, platform="cuda")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=card)):
        yield Mesh(np.array(devices), (AXIS,)), GpuBackend()


def is_pool(leaf: Any) -> bool:
    return leaf.ndim == 4


def abstract_state(decoder: Any, params: Params, mesh: Mesh) -> State:
    capacity = Capacity(BATCH, CONTEXT, BATCH * CONTEXT // PAGE_SIZE, PAGE_SIZE)

    def laid_out(leaf: Any) -> jax.ShapeDtypeStruct:
        sharding = jax.NamedSharding(mesh, OWN if is_pool(leaf) else SHARED)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(laid_out, jax.eval_shape(empty_state, decoder, params, capacity))


def copies_a_pool(text: str, state: State, devices: int) -> bool:
    """One layer's pool is a few percent of them all, so a copy of it could hide under the limit."""
    sizes = {leaf.size // devices for leaf in jax.tree.leaves(state) if is_pool(leaf)}
    copied = re.findall(r"= \(?bf16\[([\d,]+)\]\S* (?:copy|transpose|reshape)\(", text)
    return any(math.prod(map(int, shape.split(","))) in sizes for shape in copied)


def check(name: str, case: Case, layers: int | None, mesh: Mesh, backend: Backend) -> Iterator[bool]:
    """Prints a row for each method's decode step, and for the prefill of the method with two models."""
    split_mesh, pair = mesh if mesh.size > 1 else None, (case.target, case.drafter)
    models = {each: abstract_model(Split(cut(each, layers), split_mesh), backend, mesh) for each in pair}
    for preset in PRESETS.values():
        used = pair[: 1 + preset.uses_draft_model]
        decoder, params = preset.build(Settings()), Params(*(models[each] for each in used))
        state = abstract_state(decoder, params, mesh)
        pool = (
            BATCH
            * CONTEXT
            * sum(bytes_per_token(Split(MODELS[m], split_mesh), params.target.dtype) for m in used)
        )
        wanted = {"burst": preset.name, **({"prefill": "prefill"} if preset.uses_draft_model else {})}
        for program, label in wanted.items():
            start = time.perf_counter()
            compiled: Any = lower_program(program, decoder, params, state, backend.prefill_chunk).compile()
            memory, text = compiled.memory_analysis(), compiled.as_text()
            temporary = memory.temp_size_in_bytes
            device = (
                memory.argument_size_in_bytes
                + memory.output_size_in_bytes
                - memory.alias_size_in_bytes
                + temporary
            )
            host = memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes
            kernels = sum("custom-call(" in line and "specjax_attention" in line for line in text.splitlines())
            # Prefill never needs the output of the drafter's last layer.
            expected = sum(models[each].config.num_layers for each in used) - (program == "prefill")
            faults = {
                "does not fit": device > case.memory,
                "kernels missing": kernels < expected,
                "too much temporary": temporary > MOST_TEMPORARY * pool,
                "copies a pool": copies_a_pool(text, state, mesh.size),
            }
            sizes = f"{device / 1e9:.2f} | {host / 1e9:.2f} | {temporary / 1e6:.0f} | {temporary / pool:.2%}"
            result = ", ".join(fault for fault, found in faults.items() if found) or "ok"
            print(
                f"| {name} | {label} | {kernels} | {sizes} | {time.perf_counter() - start:.0f} | {result} |",
                flush=True,
            )
            yield result == "ok"


if __name__ == "__main__":
    chosen = sys.argv[1]
    with imagined(CASES[chosen].topology) as hardware:
        results = list(check(chosen, CASES[chosen], None if "--full" in sys.argv else FEW_LAYERS, *hardware))
    sys.exit(not all(results))
