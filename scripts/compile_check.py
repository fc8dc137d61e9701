"""Compiles every method's decode step, and the training steps, for an H100 and for TPUs, with no device.

It checks that they fit. It needs only the standard library, and keeps libtpu in an environment of its own.
"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from scripts.common.tables import print_header
from scripts.compilation.cases import CASES, ONLY_IN_FULL, TRAINING, needs_libtpu
from scripts.compilation.results import HEADINGS
from scripts.environments import GPU_COMPILER, ROOT, add_tpu_compiler, prepare

# Without these, libtpu asks a cloud metadata server about its host as soon as it loads.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "JAX_PLATFORMS": "cpu",
    "TPU_LOG_DIR": "disabled",
}
# What the command sets once `specjax doctor` has tried them on a card.
LOOPS_IN_GRAPHS = {"XLA_FLAGS": "--xla_gpu_enable_command_buffer=+WHILE --xla_gpu_graph_min_graph_size=2"}


def without_network() -> list[str]:
    """Returns a prefix that runs a command in an empty network namespace, where the system allows one."""
    for prefix in (["unshare", "-n"], ["unshare", "--map-root-user", "-n"]):
        if shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    print("No network namespace is allowed here; libtpu's metadata query is still off.", file=sys.stderr)
    return []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="whole models, rather than two layers of each")
    parser.add_argument("--case", nargs="+", choices=[*CASES, *TRAINING])
    arguments = parser.parse_args()
    names = arguments.case or [
        name for name in (*CASES, *TRAINING) if arguments.full or name not in ONLY_IN_FULL
    ]
    python, left_out = prepare("compile", GPU_COMPILER), list[str]()
    if any(map(needs_libtpu, names)) and not add_tpu_compiler(python):
        if arguments.case or arguments.full:
            sys.exit("libtpu could not be installed, so nothing can be compiled for a TPU; choose other cases")
        left_out = list(filter(needs_libtpu, names))
    command = [*without_network(), str(python), "-m"]

    def fails(name: str) -> bool:
        """Runs a case in a process of its own, since a compiler may abort on what it cannot handle."""
        worker = [
            *command,
            f"scripts.compilation.{'training' if name in TRAINING else 'decoding'}",
            name,
            *["--full"] * arguments.full,
        ]
        environment = os.environ | OFFLINE | (LOOPS_IN_GRAPHS if "h100" in name else {})
        return subprocess.run(worker, cwd=ROOT, env=environment).returncode != 0

    print_header(*HEADINGS)
    # libtpu allows one process at a time, so only one GPU case runs beside the others.
    with ThreadPoolExecutor(1) as gpu, ThreadPoolExecutor(1) as tpu:
        runs = {
            name: (gpu if name in CASES and "h100" in name else tpu).submit(fails, name)
            for name in names
            if name not in left_out
        }
    if left_out:
        print(f"\nNOT COMPILED, since libtpu could not be installed: {', '.join(left_out)}.")
    failed = [name for name, run in runs.items() if run.result()]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
