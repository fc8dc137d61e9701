"""The papers' experiments, and the script that runs them."""

import csv
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

from specjax.engine.sizing import KV_SHARE, steady
from tests.evaluation.small_papers import CONTEXT, EXPERIMENTS, ROOT, TASKS, write_project

SCRIPT = ROOT / "scripts/eval_papers.sh"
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


@pytest.fixture
def commands(tmp_path):
    """Runs the script on eight GPUs, with a `specjax` that only prints its GPUs and its arguments."""
    (tmp_path / "specjax").write_text('#!/bin/bash\nIFS="|"; echo "$CUDA_VISIBLE_DEVICES|$*"\n')
    (tmp_path / "specjax").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}

    def run(*arguments):
        done = subprocess.run([SCRIPT, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
        return done.returncode, sorted(line.split("|") for line in done.stdout.splitlines()), done.stderr

    return run


def test_with_no_name_the_script_runs_every_file_and_passes_options_on(commands):
    options = ["--method", "draft draft_length=3", "--limit=2", "--set", "stop=*"]
    status, ran, _ = commands("data", "out", *options)
    assert status == 0 and all(each[-len(options) :] == options for each in ran)
    assert {ROOT / each[3] for each in ran} == set(ROOT.glob("configs/eval/*"))


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("", ["0,1,2,3", "4,5,6,7"]),
        ("--tensor-parallel 3", ["0,1,2", "3,4,5"]),
        ("--set tensor_parallel=5", ["0,1,2,3,4"]),
        ("--tensor-parallel=6 --set=tensor-parallel=1", ["0,1,2,3,4,5"]),
    ],
)
def test_a_shard_has_the_gpus_that_the_options_ask_for(commands, options, gpus):
    _, ran, _ = commands("data", "out", "dustin", *options.split())
    shards = [(each[0], each[each.index("--shard") + 1]) for each in ran]
    assert shards == [(own, f"{index}/{len(gpus)}") for index, own in enumerate(gpus)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("data --limit 2", "Usage"),
        ("data out hspec aspir", "no configs/eval/aspir.yaml"),
        ("data out --shard=0/2", "sets --shard itself"),
        ("data out --tensor-parallel 0", "whole number"),
    ],
)
def test_a_mistake_stops_the_script_before_any_experiment(commands, arguments, cause):
    status, ran, error = commands(*arguments.split())
    assert (status, ran) == (2, []) and cause in error


@pytest.fixture(scope="module")
def small_runs(tmp_path_factory):
    """Runs every experiment in small. Those that split a model do so over two devices, beside the others."""
    folder = write_project(tmp_path_factory.mktemp("papers"))
    options = f"--batch-size 2 --context {CONTEXT} --limit 4 --max-tokens 24 --set offload_chunk=256".split()

    def run(devices):
        names = [
            name for name, each in EXPERIMENTS.items() if min(each.get("tensor_parallel", 1), 2) == devices
        ]
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(devices))),
            "SPECJAX_THREADS": "1",  # Processes share the cores here, and idle threads spin.
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": str(devices),
        }
        command = [SCRIPT, "data", "out", *names, *options, "--tensor-parallel", str(devices)]
        return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)

    with ThreadPoolExecutor() as pool:
        for done in pool.map(run, (1, 2)):
            assert done.returncode == 0, done.stdout + done.stderr
    return folder / "out"


def table(folder, name):
    assert (folder / f"tables/{name}.tex").is_file()
    with (folder / f"tables/{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.thorough
@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("configs/eval/*"))])
def test_an_experiment_runs_in_small_and_gives_its_tables(small_runs, name):
    config, out = EXPERIMENTS[name], small_runs / name
    summary = [json.loads(line) for line in (out / "summary.jsonl").read_text().splitlines()]
    cells = {(data, method) for data in config["data"] for method in ["plain", *config["methods"]]}
    assert {(row["data"], row["method"]) for row in summary} == cells
    for row in summary:
        assert row["lossless"] != row["method"].startswith("dustin")
        assert row["agreement"] == 1 or not row["lossless"]
        assert bool(row["acceptance_by_position"]) == (row["method"] != "plain")
        assert (row["host_bytes_per_token"] > 0) == ("offload" in row["method"] and bool(row["context"]))

    speedups = {line["data"]: list(line.values())[6:] for line in table(out, "speedup") if not line["task"]}
    for data in config["data"]:
        assert list(map(float, speedups[data])) == [row["speedup"] for row in summary if row["data"] == data]
    if "baseline" in config:
        for line in table(out, "speedup_over_baseline"):
            baseline = line["figure"].removeprefix("Decode speed-up over ")
            assert baseline.startswith(config["baseline"]) and float(line[baseline]) == 1
            assert all(float(figure) > 0 for figure in list(line.values())[6:])
    if scored := {row["data"] for row in summary if row["score"] is not None}:
        assert {line["data"] for line in table(out, "score")} >= scored


@pytest.mark.thorough
def test_the_small_experiments_are_split_by_task(small_runs):
    assert [line["task"] for line in table(small_runs / "dustin-quality", "score")] == [*TASKS, ""]
    ratios = table(small_runs / "hspec", "speedup_over_baseline")
    assert {line["task"] for line in ratios} == {"mt_bench", "translation", ""}
