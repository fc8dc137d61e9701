"""The papers' experiments, and the script that runs them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from specjax.engine.sizing import KV_SHARE, steady

ROOT = Path(__file__).parents[2]
JAX_SHARE = 0.75  # of a card, by default
# Tests in the background inherit an ignored SIGINT, which a shell then cannot trap.
WITH_SIGINT = (
    sys.executable,
    "-c",
    "import os, signal, sys; signal.signal(2, signal.SIG_DFL); os.execvp('bash', sys.argv[1:])",
)


@pytest.mark.parametrize(
    ("name", "card", "weights", "token"),  # bytes on each device
    [
        ("aspire", 94e9, 16.4e9, 147_456),
        ("aspire-long", 94e9, 16.4e9, 147_456),
        ("sparsespec-l", 80e9, 16.1e9, 131_072),
        ("dustin", 141e9, 37.4e9, 81_920 + 6_144),
        ("dustin-quality", 141e9, 37.4e9, 81_920 + 6_144),
    ],
)
def test_an_experiments_largest_cell_fits_its_card(name, card, weights, token):
    config = yaml.safe_load((ROOT / f"configs/eval/{name}.yaml").read_text())
    tokens = max(config["batch_sizes"]) * (max(config["contexts"]) + config.get("max_tokens", 512))
    assert tokens <= steady(int(KV_SHARE * (JAX_SHARE * card - weights) / token))


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=lambda each: each.name)
def test_stopping_the_script_stops_its_shards(tmp_path, sent):
    (tmp_path / "specjax").write_text("#!/bin/sh\necho $$\nexec sleep 60\n")
    (tmp_path / "specjax").chmod(0o755)
    with subprocess.Popen(
        [*WITH_SIGINT, "bash", "scripts/eval_papers.sh", "data", tmp_path, "aspire"],
        cwd=ROOT,
        env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1"},
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as script:
        shards = [int(script.stdout.readline()) for _ in range(2)]
        (os.killpg if sent == signal.SIGINT else os.kill)(script.pid, sent)  # Ctrl-C goes to the whole group.
        script.wait()
    running = list(filter(psutil.pid_exists, shards))
    for shard in running:
        os.kill(shard, signal.SIGKILL)
    assert (script.returncode, running) == (128 + sent, [])
