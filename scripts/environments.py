"""Sets up side environments with the newest supported JAX. It uses only the standard library.

`python scripts/environments.py` sets up the one for tests, and prints its interpreter.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NEWEST_JAX = "0.12.1"
TESTS = ("pytest", "pytest-xdist", "hypothesis", "scipy")
# The CUDA plugin without NVIDIA's libraries can still compile; nvcc's package brings ptxas.
GPU_COMPILER = (f"jax-cuda13-plugin=={NEWEST_JAX}", "nvidia-cuda-nvcc>=13,<14")


def newer_python() -> str:
    """Finds Python 3.12 if there is one, since that is the oldest on which the newest JAX runs."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    candidates = [shutil.which("python3.12"), *sorted(pyenv.glob("3.12*/bin/python")), sys.executable]
    candidates += [shutil.which(f"python3.{minor}") for minor in (13, 14)]
    for python in filter(None, candidates):
        test = [str(python), "-c", "import sys; assert sys.version_info >= (3, 12)"]
        if subprocess.run(test, capture_output=True, check=False).returncode == 0:
            return str(python)
    sys.exit(f"jax {NEWEST_JAX} needs Python 3.12 or later; put python3.12 on the PATH")


def prepare(name: str, packages: tuple[str, ...]) -> Path:
    """Returns the interpreter of `.venv-<name>`, which holds the project and `packages`."""
    folder, wanted = (
        ROOT / f".venv-{name}",
        repr((NEWEST_JAX, packages, (ROOT / "pyproject.toml").read_text())),
    )
    python, record = folder / "bin" / "python", folder / "installed.txt"
    if not (record.exists() and record.read_text() == wanted):
        print(f"Setting up {folder.name}", file=sys.stderr)
        subprocess.run([newer_python(), "-m", "venv", folder], check=True)
        install = [
            "-m",
            "pip",
            "install",
            "-q",
            "--no-compile",
            "-e",
            str(ROOT),
            f"jax=={NEWEST_JAX}",
            *packages,
        ]
        subprocess.run([python, *install], check=True, stdout=sys.stderr)
        record.write_text(wanted)
    return python


def add_tpu_compiler(python: Path) -> bool:
    """Whether libtpu could be installed. It has no build for some systems, and some mirrors leave it out."""
    return (
        subprocess.run(
            [python, "-m", "pip", "install", "-q", f"jax[tpu]=={NEWEST_JAX}"], stdout=sys.stderr
        ).returncode
        == 0
    )


if __name__ == "__main__":
    print(prepare("newest", TESTS))
