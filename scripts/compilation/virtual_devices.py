"""Devices that can be compiled for but not run on. Import it only under scripts/compile_check.py."""

import dataclasses
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

if os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
    sys.exit("run scripts/compile_check.py instead")

import jax
import numpy as np
from jax._src import gpu_info, tpu_info  # type: ignore[attr-defined]
from jax._src.lib import xla_client
from jax.experimental import topologies
from jax.extend.backend import get_compile_options
from jax.sharding import Mesh

from scripts.common.random_models import with_sharding
from scripts.compilation import hlo, launches
from specjax.models.parallel import AXIS, REPLICATED
from specjax_kernels import Backend
from specjax_kernels.gpu import GpuBackend
from specjax_kernels.tpu import TpuBackend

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
    "driver_version": '"13.0.0"',  # Without one, XLA keeps loops and library calls out of CUDA graphs.
    "cuda_compute_capability": "{ major: 9 }",
}


class Program(NamedTuple):
    """A compiled program, and the bytes of memory that it needs on one device and on the host."""

    text: str  # Its instructions are in the order in which they run.
    device: int
    host: int
    temporary: int
    thunks: str = ""  # on a GPU, for `launches.count_round`

    @classmethod
    def of(cls, text: str, memory: Any) -> "Program":
        def total(prefix: str) -> int:
            given, made, reused, temporary = (
                getattr(memory, f"{prefix}{kind}_size_in_bytes")
                for kind in ("argument", "output", "alias", "temp")
            )
            return given + made - reused + temporary

        return cls(text, total(""), total("host_"), memory.temp_size_in_bytes)


@dataclasses.dataclass(frozen=True)
class VirtualDevices:
    mesh: Mesh  # to lay shapes out on
    backend: Backend
    gpu: Any = None
    only_lowers: bool = False  # Lowering needs no libtpu. It checks the kernels' rules, but gives no sizes.

    @property
    def verdict(self) -> str:
        return "lowered, not compiled" if self.only_lowers else "ok"

    def figures(self, program: Program) -> dict[str, object]:
        """Returns the program's cells for the table of results."""
        if self.only_lowers:
            return {}
        return {
            "Kernels": hlo.count_calls(program.text),
            "Overlapped": hlo.count_overlapped_kernels(program.text),
            "Device GB": f"{program.device / 1e9:.2f}",
            "Host GB": f"{program.host / 1e9:.2f}",
            "Temporary MB": f"{program.temporary / 1e6:.0f}",
        }

    def compile(self, traced: jax.stages.Traced) -> Program:
        if self.only_lowers:
            return Program(traced.lower(lowering_platforms=("tpu",)).as_text(), 0, 0, 0)
        if self.gpu is None:
            compiled: Any = traced.lower().compile()
            return Program.of(compiled.as_text(), compiled.memory_analysis())
        module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
        options = get_compile_options(1, 1)
        with tempfile.TemporaryDirectory() as folder:
            options.executable_build_options.debug_options.xla_dump_to = folder
            compiled = self.gpu.client.compile(module, xla_client.DeviceList((self.gpu,)), options)
            thunks = launches.read_dump(Path(folder))
        program = Program.of(compiled.hlo_modules()[0].to_string(), compiled.get_compiled_memory_stats())
        return program._replace(thunks=thunks)

    def compile_on_each(self, function: Callable[..., Any], *shapes: Any) -> tuple[Program, dict[str, object]]:
        """Compiles a function that every device runs whole, and returns its figures too."""
        start, shapes = time.perf_counter(), with_sharding(shapes, jax.NamedSharding(self.mesh, REPLICATED))
        # XLA cannot partition a kernel by itself.
        on_each = jax.shard_map(
            function, mesh=self.mesh, in_specs=REPLICATED, out_specs=REPLICATED, check_vma=False
        )
        program = self.compile(jax.jit(on_each).trace(*shapes))
        return program, self.figures(program) | {"Seconds": f"{time.perf_counter() - start:.0f}"}


def virtual_devices(topology: str) -> VirtualDevices:
    """`topology` is "h100:1", a TPU's, or "lowered:1" for a v5e with no compiler."""
    chip, size = topology.split(":")
    if chip == "lowered":
        tpu_info.registry["cpu"] = lambda: tpu_info.get_tpu_info_for_chip(tpu_info.ChipVersion.TPU_V5E, 1)
        return VirtualDevices(Mesh(np.array(jax.devices("cpu")[:1]), (AXIS,)), TpuBackend(1), only_lowers=True)
    if chip != "h100":
        devices: Any = topologies.get_topology_desc(f"{chip}:2x2" if size == "1" else topology, "tpu").devices
        mesh = Mesh(np.array(devices[:1] if size == "1" else devices), (AXIS,))
        return VirtualDevices(mesh, TpuBackend(devices[0].num_cores))
    fields = " ".join(f"{key}: {value}" for key, value in H100.items())
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "NVIDIA H100"'
    config += " runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }"
    (gpu,) = topologies.get_topology_desc("gpu", "cuda", target_config=config, topology="1x1x1").devices
    # A virtual GPU forgets memory kinds, so shapes are laid out on the CPU, which then stands in for it.
    gpu_info.registry["cpu"] = lambda: gpu_info.get_gpu_info_from_version(gpu_info.GpuVersion.H100)
    return VirtualDevices(Mesh(np.array(jax.devices("cpu")[:1]), (AXIS,)), GpuBackend(), gpu)
